"""The cost model against the clock. Its constants are in ``dmapdist/fit/choice/cost_constants.py``."""

from functools import partial

import numpy as np

import dmapdist
from benchmarks.harness import report, sphere, timed
from dmapdist.fit.choice.automatic import choose_operator
from dmapdist.fit.choice.plan import first_plan
from dmapdist.fit.opening import open_fitting, resolve_input
from dmapdist.fit.settings import Settings

# (features, settings), for a sphere that is turned into so many features
CASES = (
    (3, {"method": "grid", "epsilon": 0.02}),
    (3, {"method": "blocks", "epsilon": 0.005}),
    (20, {"method": "blocks", "epsilon": 0.005}),
    (20, {"method": "landmarks", "epsilon": 0.05}),
    (20, {"kernel": "adaptive"}),
    (3, {"kernel": "variable"}),
)


def compare(count: int) -> None:
    for features, given in CASES:
        axes = np.linalg.qr(np.random.default_rng(0).normal(size=(features, 3)))[0]
        source, resources = sphere(count) @ axes.T, dmapdist.Resources()
        points, settings, _ = resolve_input(source, None, Settings(**given), None, resources)
        with open_fitting(points, settings, None, resources) as fitting:
            cost = first_plan(fitting, choose_operator(fitting)).chosen
        measured, result = timed(partial(dmapdist.diffusion_map, source, **given), 2)
        report(
            samples=count, features=features, kernel=result.attrs["kernel"], planned=cost.method,
            used=result.attrs["method"], predicted=cost.seconds, measured=measured, ratio=measured / cost.seconds,
        )  # fmt: skip


def bench_small() -> None:
    """predicted and measured seconds of each method, on 20,000 samples; the better of two runs"""
    compare(20_000)


def bench_large() -> None:
    """the same on 200,000 samples"""
    compare(200_000)
