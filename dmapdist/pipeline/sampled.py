"""Steps shared by the methods whose vectors have a row per sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.operators.partitioned import Partitioned, Parts
from dmapdist.operators.shuffle import Layout, Mailboxes, fetch_rows, post_rows
from dmapdist.pipeline.job import Fit, Job, Rows, signs_from_probes
from dmapdist.pipeline.strays import Holders, Strays
from dmapdist.pipeline.survey import normalised
from dmapdist.progress import stage
from dmapdist.solvers.accuracy import lanczos_targets, sinkhorn_target
from dmapdist.solvers.lanczos import Eigenproblem, Modes, lowest_modes
from dmapdist.solvers.markov import Markov, make_markov
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import Observer, Product


class Columns(NamedTuple):
    """A partition's u and φ, defined at samples without weight too."""

    scaling: Array
    eigenvector: Array


def operator_weights(job: Job, layout: Layout, strays: Strays) -> Parts:
    """Weights that sum to 1 without the strays. Every round of solves begins here."""
    job.checkpoints.begin_round(job, layout, strays)
    kept = layout.space.map(_without, layout.weights, layout.rows, strays.rows)
    total = sum(layout.space.collect(np.sum, kept)) if len(strays.rows) else job.survey.total_weight
    return layout.space.map(normalised, kept, total)


def solve_scaling(job: Job, space: Partitioned, kernel: Product, weights: Parts, start: Parts | None) -> Markov:
    settings, layout = job.settings, job.checkpoints.layout
    if job.warm_start and layout and not job.checkpoints.resumed_from:
        start = job.warm_start.scaling(layout, job.scratch, job.pieces, kernel, weights) or start
    name = "sinkhorn" if settings.alpha is None else "normalise"
    with _observed(job, name) as observe:
        scaling = normalise(
            space,
            kernel,
            weights,
            settings.alpha,
            target=sinkhorn_target(settings.tol),
            max_products=settings.max_products,
            start=job.checkpoints.take_start(name) or start,
            observe=observe,
        )
    return make_markov(space, kernel, weights, scaling)


def solve_modes(
    job: Job, problem: Eigenproblem, dtype: type[np.floating], start: Parts | None, basis_blocks: int
) -> Modes:
    settings = job.settings
    if job.warm_start:
        start = job.warm_start.modes(problem, start) or start
    with _observed(job, "lanczos") as observe:
        return lowest_modes(
            problem,
            settings.n_modes,
            lambda gaps: lanczos_targets(gaps, settings.tol, dtype),
            max_products=settings.max_products,
            seed=settings.seed,
            start=job.checkpoints.take_start("lanczos") or start,
            basis_blocks=basis_blocks,
            observe=observe,
        )


def find_holders(layout: Layout, markov: Markov, modes: Modes, size: int) -> Holders:
    parts = layout.space.collect(_holders, modes.vectors, len(modes.gaps), layout.rows, markov.weights, size)
    return Holders(*map(np.concatenate, zip(*parts, strict=True)))


def finish_fit(
    job: Job,
    epsilon: float,
    layout: Layout,
    markov: Markov,
    modes: Modes,
    columns: Parts,
    strays: Strays,
    histories: tuple[list[float], list[float]],
    attributes: dict[str, Any],
) -> Fit:
    """Fix scales and signs, and send the rows back towards the input's order."""
    space, n_modes, probes = layout.space, len(modes.gaps), job.survey.probes().rows
    strays.report()
    parts = space.collect(_norms_and_probes, columns, markov.stationary, layout.rows, probes)
    squared_norms, at_probes = (np.sum(part, axis=0) for part in zip(*parts, strict=True))
    factors = signs_from_probes(at_probes) / np.sqrt(squared_norms)
    scalars = [("row", "i8"), ("weight", "f8"), ("scaling", "f8"), ("stationary", "f8"), ("isolated", "?")]
    boxes = Mailboxes(job.scratch, "rows", np.dtype([*scalars, ("eigenvector", "f8", (n_modes,))], align=True))
    records = space.map(
        _records, boxes.dtype, layout.rows, markov.weights, markov.stationary, columns, factors, strays.rows
    )
    arguments = [(boxes, ranges) for ranges in post_rows(layout, boxes, records, job.pieces)]
    attributes = {**attributes, **strays.attributes()}
    return Fit(epsilon, modes.gaps, modes.residuals, *histories, _rows_in_order, arguments, attributes)


@contextmanager
def _observed(job: Job, name: str) -> Iterator[Observer]:
    """A solver's stage, whose steps are reported and offered as checkpoints."""
    with stage(name) as progress, job.checkpoints.solving(name) as offer:

        def observe(products: int, residual: float, target: float, iterate: Callable[[], Parts]) -> None:
            offer(iterate, residual < 3 * target)
            progress.converge(products, residual, target)

        yield observe


def _without(weights: Array, rows: Array, strays: Array) -> Array:
    return np.where(np.isin(rows, strays)[:, None], 0.0, weights) if len(strays) else weights


def _holders(vectors: Array, n_modes: int, rows: Array, weights: Array, size: int) -> Holders:
    shares = np.square(vectors[:, :n_modes].T, order="C")
    # Only these can be among a few samples that hold half of a mode, give or take 1% of it.
    candidates = np.flatnonzero(shares.max(axis=0) >= 0.01 / size)
    top = candidates[np.argsort(-shares[:, candidates], axis=1)[:, :size]]
    return Holders(np.take_along_axis(shares, top, axis=1).T, rows[top.T], weights[top.T, 0])


def _norms_and_probes(columns: Columns, stationary: Array, rows: Array, probes: Array) -> tuple[Array, Array]:
    vectors = columns.eigenvector
    at_probes = np.zeros((len(probes), vectors.shape[1]))
    here = np.flatnonzero(np.isin(rows, probes))
    order = np.argsort(probes)
    at_probes[order[np.searchsorted(probes, rows[here], sorter=order)]] = vectors[here]
    return np.einsum("i,ij,ij->j", stationary[:, 0], vectors, vectors), at_probes


def _records(
    dtype: np.dtype, rows: Array, weights: Array, stationary: Array, columns: Columns, factors: Array, strays: Array
) -> Array:
    records = np.zeros(len(rows), dtype)
    records["row"], records["isolated"] = rows, np.isin(rows, strays)
    records["weight"], records["stationary"], records["scaling"] = weights[:, 0], stationary[:, 0], columns.scaling
    np.multiply(columns.eigenvector, factors, out=records["eigenvector"])
    return records


def _rows_in_order(piece: slice, _values: Array, _weights: Array, boxes: Mailboxes, ranges: Array) -> tuple[Rows, None]:
    records = fetch_rows(boxes, ranges, piece)
    return {name: np.ascontiguousarray(records[name]) for name in records.dtype.names or () if name != "row"}, None
