"""The solves of the methods whose vectors have a row per sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.fitting import Fitting
from dmapdist.fit.strays import Holders, Strays
from dmapdist.fit.survey import normalised
from dmapdist.native.periodic import wrap
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.shuffle import Arrange, Layout, plan_splits, sort_samples
from dmapdist.solvers.accuracy import lanczos_targets, sinkhorn_target
from dmapdist.solvers.lanczos import Eigenproblem, Modes, lowest_modes
from dmapdist.solvers.markov import Markov, make_markov
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import Observer, Product


def sort_input(fitting: Fitting, cost: Cost, arrange: Arrange | None = None) -> Layout:
    sample = fitting.survey.sample
    splits = plan_splits(wrap(sample.points, fitting.period), sample.counts, cost.partitions)
    return sort_samples(fitting.runner, fitting.scratch, fitting.points, fitting.period, splits, arrange)


def operator_weights(fitting: Fitting, layout: Layout, strays: Strays) -> Parts:
    """Weights that sum to 1 without the strays. Every round of solves begins here."""
    fitting.checkpoints.begin_round(fitting, layout, strays)
    kept = layout.space.map(_without, layout.weights, layout.rows, strays.rows)
    total = sum(layout.space.collect(np.sum, kept)) if len(strays.rows) else fitting.survey.total_weight
    return layout.space.map(normalised, kept, total)


def solve_scaling(fitting: Fitting, space: Partitioned, kernel: Product, weights: Parts, start: Parts | None) -> Markov:
    settings, layout = fitting.settings, fitting.checkpoints.layout
    if fitting.warm_start and layout and not fitting.checkpoints.resumed_from:
        start = fitting.warm_start.scaling(layout, fitting.scratch, fitting.pieces, kernel, weights) or start
    name = "sinkhorn" if settings.alpha is None else "normalise"
    with _observed(fitting, name) as observe:
        scaling = normalise(
            space,
            kernel,
            weights,
            settings.alpha,
            target=sinkhorn_target(settings.tol),
            max_products=settings.max_products,
            start=fitting.checkpoints.take_start(name) or start,
            observe=observe,
        )
    return make_markov(space, kernel, weights, scaling)


def solve_modes(
    fitting: Fitting, cost: Cost, problem: Eigenproblem, dtype: type[np.floating], start: Parts | None
) -> Modes:
    settings = fitting.settings
    if dtype == np.float64:
        cost.require_float64(fitting.runner)
    if fitting.warm_start:
        start = fitting.warm_start.modes(problem, start) or start
    with _observed(fitting, "lanczos") as observe:
        return lowest_modes(
            problem,
            settings.n_modes,
            lambda gaps: lanczos_targets(gaps, settings.tol, dtype),
            max_products=settings.max_products,
            seed=settings.seed,
            start=fitting.checkpoints.take_start("lanczos") or start,
            basis_blocks=cost.basis_blocks,
            observe=observe,
        )


def find_holders(layout: Layout, markov: Markov, modes: Modes, size: int) -> Holders:
    parts = layout.space.collect(_holders, modes.vectors, len(modes.gaps), layout.rows, markov.weights, size)
    return Holders(*map(np.concatenate, zip(*parts, strict=True)))


@contextmanager
def _observed(fitting: Fitting, name: str) -> Iterator[Observer]:
    """A solver's stage, whose steps are reported and offered as checkpoints."""
    with stage(name) as progress, fitting.checkpoints.solving(name) as offer:

        def observe(products: int, residual: float, target: float, iterate: Callable[[], Parts]) -> None:
            offer(iterate, residual < 3 * target)
            progress.converge(products, residual, target)

        yield observe


def _without(weights: Array, rows: Array, strays: Array) -> Array:
    return np.where(np.isin(rows, strays)[:, None], 0.0, weights) if len(strays) else weights


def _holders(vectors: Array, n_modes: int, rows: Array, weights: Array, size: int) -> Holders:
    # Only these can be among a few samples that hold half of a mode, give or take 1% of it.
    candidates = np.unique(np.flatnonzero(np.abs(vectors) >= np.sqrt(0.01 / size)) // vectors.shape[1])
    values = vectors[candidates, :n_modes]
    order = np.argsort(-np.abs(values), axis=0)[:size]
    values = np.take_along_axis(values, order, axis=0)
    return Holders(values * np.abs(values), rows[candidates[order]], weights[candidates[order], 0])
