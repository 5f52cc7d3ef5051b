"""Every kernel and method, and every kind of analysis, outlives a worker that is killed while it holds data."""

from itertools import count

import numpy as np
import pytest
from contract import CASES, POINTS, SINK, SOURCE, fit
from distributed import Client
from faults import at_step, kill_one

import dmapdist
from dmapdist.jobs.cluster import local_cluster
from dmapdist.reopened.session import Session

ANALYSES = {
    "committor": lambda result, **where: dmapdist.committor(result, SOURCE, SINK, **where),
    "passage_time": lambda result, **where: dmapdist.passage_time(result, SINK, **where),
    "evolve": lambda result, **where: dmapdist.evolve(result, POINTS, 1.0, **where),
    "transform": lambda result, **where: dmapdist.transform(result, POINTS[:300], **where).eigenvector,
}


@pytest.fixture
def own_cluster():
    """A new one for each test: Dask may close a nanny whose worker is killed twice within seconds."""
    with local_cluster(2, "2GB") as cluster, Client(cluster, set_as_default=False) as client:
        yield client
        # Closing a nanny in the middle of its restart can hang.
        client.wait_for_workers(2, timeout=60)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("toy", "radial", "blocks")])
def test_a_fit(victims, case):
    step = "sinkhorn: done" if case == "grid" else "lanczos: product 2"  # The grid solves within one task.
    with at_step(step, lambda: kill_one(victims)) as lines:
        result = fit(case, client=victims)
    assert any(line.startswith(step) for line in lines)
    np.testing.assert_allclose(result.rate, fit(case).rate, atol=2e-4 * float(result.rate.max()))


@pytest.mark.parametrize(
    ("name", "case", "max_workers"),
    [("committor", "adaptive", None), ("passage_time", "grid", 1), ("evolve", "variable", 2), ("transform", "grid", 1)],
)
def test_an_analysis(victims, monkeypatch, name, case, max_workers):
    result = fit(case)
    work = ANALYSES[name]
    expected, calls, new_array = work(result), count(), Session.new_array

    def after_a_kill(*arguments, **named):
        if not next(calls):
            kill_one(victims)
        return new_array(*arguments, **named)

    monkeypatch.setattr(Session, "new_array", after_a_kill)
    found = work(result, client=victims, resources=dmapdist.Resources(max_workers=max_workers))
    assert next(calls)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-4)
