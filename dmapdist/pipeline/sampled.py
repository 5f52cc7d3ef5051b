"""Steps shared by the methods whose vectors have a row per sample."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.kernels.tiling import wrap
from dmapdist.operators.partitioned import Partitioned, Parts
from dmapdist.operators.reordering import load_rows
from dmapdist.operators.shuffle import Arrange, Layout, Mailboxes, fetch_rows, plan_splits, post_rows, sort_samples
from dmapdist.pipeline.costs import Cost
from dmapdist.pipeline.error_bars import ErrorBars, block_starts, summarise
from dmapdist.pipeline.job import Evidence, Fit, Job, Rows, signs_from_probes
from dmapdist.pipeline.strays import Holders, Strays
from dmapdist.pipeline.survey import given_weights, normalised
from dmapdist.progress import stage
from dmapdist.solvers.accuracy import lanczos_targets, sinkhorn_target
from dmapdist.solvers.influence import influence, terms_from
from dmapdist.solvers.lanczos import Eigenproblem, Modes, lowest_modes
from dmapdist.solvers.markov import Markov, interpolate, make_markov
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import Observer, Product, combine


class Columns(NamedTuple):
    """A partition's u and φ, defined at samples without weight too."""

    scaling: Array
    eigenvector: Array


def sort_job(job: Job, cost: Cost, arrange: Arrange | None = None) -> Layout:
    sample = job.survey.sample
    splits = plan_splits(wrap(sample.points, job.period), sample.counts, cost.partitions)
    return sort_samples(job.runner, job.scratch, job.points, job.period, splits, arrange)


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


def make_columns(
    job: Job, layout: Layout, markov: Markov, modes: Modes, repair: Callable[..., Parts] | None = None
) -> Parts:
    """u and φ = Pφ/μ at every sample. That last step smooths away most of the residual.

    ``repair`` takes a product's mass, values and sums, and gives shifts and sums that hold at far samples too.
    """
    space, eigenvalues, weights, u = layout.space, 1 - modes.gaps, markov.weights, markov.scaling.u
    columns = space.map(_smoothed, u, modes.vectors, modes.images, markov.stationary, eigenvalues)
    light = 1e-6 / job.survey.count
    if min(space.collect(np.min, weights)) > light:
        return _standardised(job, layout, markov, columns)
    # Samples of little or no weight are all but absent from the symmetric form, so interpolate them.
    mass = space.map(np.multiply, weights, u)
    values = space.map(_interpolands, u, modes.vectors, markov.stationary, len(eigenvalues))
    sums = markov.kernel(space.map(_with_mass, mass, values))
    sums = repair(mass, values, sums) if repair else space.map(_unshifted, sums)
    columns = space.map(_interpolated, columns, sums, weights, light, eigenvalues, job.settings.alpha)
    return _standardised(job, layout, markov, columns)


def _standardised(job: Job, layout: Layout, markov: Markov, columns: Parts) -> Parts:
    """With unit norms and settled signs."""
    parts = layout.space.collect(_norms_and_probes, columns, markov.stationary, layout.rows, job.survey.probes().rows)
    squared_norms, at_probes = (np.sum(part, axis=0) for part in zip(*parts, strict=True))
    return layout.space.map(_rescaled, columns, signs_from_probes(at_probes) / np.sqrt(squared_norms))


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
    extras: Parts | None = None,
    with_error_bars: bool = False,
) -> Fit:
    """Send the rows back towards the input's order."""
    space = layout.space
    strays.report()
    error_bars = None
    if with_error_bars:
        extras = _terms(job, layout, markov, space.map(getattr, columns, "eigenvector"))
        error_bars = ErrorBars(job.labelled, epsilon, modes.gaps, modes.next_gap)
    records = space.map(_records, layout.rows, markov.weights, markov.stationary, columns, strays.rows, extras or {})
    boxes = Mailboxes(job.scratch, "rows", space.collect(getattr, records, "dtype")[0])
    ranges = post_rows(layout, boxes, records, job.pieces)
    arguments = [
        (boxes, spans, block_starts(job.labelled, piece)) for spans, piece in zip(ranges, job.pieces, strict=True)
    ]
    attributes = {**attributes, **strays.attributes()}
    empty_rows = _as_rows(np.empty(0, boxes.dtype))
    return Fit(
        epsilon,
        modes.gaps,
        modes.residuals,
        *histories,
        _rows_in_order,
        arguments,
        empty_rows,
        attributes,
        error_bars=error_bars,
    )


def _terms(job: Job, layout: Layout, markov: Markov, vectors: Parts) -> Parts:
    """The error bars' terms, which travel back to the input's order with the rows."""
    space, given = layout.space, None
    with stage("error bars"):
        if earlier := job.untargeted:
            readers: list[Any] = [
                partial(given_weights, earlier.points, earlier.survey.total_weight, piece) for piece in job.pieces
            ]
            given = load_rows(layout, job.scratch, job.pieces, readers, np.dtype((np.float64, (1,))))
        columns = influence(space, markov.kernel, markov.weights, markov.scaling.u, markov.scaling.v, vectors, given)
        return space.map(_as_extras, space.map(terms_from, columns, markov.weights, given))


def _rescaled(columns: Columns, factors: Array) -> Columns:
    return columns._replace(eigenvector=columns.eigenvector * factors)


def _as_extras(terms: Array) -> Rows:
    return {"terms": terms.astype(np.float32)}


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
    # Only these can be among a few samples that hold half of a mode, give or take 1% of it.
    candidates = np.unique(np.flatnonzero(np.abs(vectors) >= np.sqrt(0.01 / size)) // vectors.shape[1])
    values = vectors[candidates, :n_modes]
    order = np.argsort(-np.abs(values), axis=0)[:size]
    values = np.take_along_axis(values, order, axis=0)
    return Holders(values * np.abs(values), rows[candidates[order]], weights[candidates[order], 0])


def _norms_and_probes(columns: Columns, stationary: Array, rows: Array, probes: Array) -> tuple[Array, Array]:
    vectors = columns.eigenvector
    at_probes = np.zeros((len(probes), vectors.shape[1]))
    here = np.flatnonzero(np.isin(rows, probes))
    order = np.argsort(probes)
    at_probes[order[np.searchsorted(probes, rows[here], sorter=order)]] = vectors[here]
    return np.einsum("i,ij,ij->j", stationary[:, 0], vectors, vectors), at_probes


def _smoothed(u: Array, vectors: Array, images: Array | None, stationary: Array, eigenvalues: Array) -> Columns:
    if images is None:  # the vectors are the kernel's own output
        return Columns(u[:, 0], vectors[:, : len(eigenvalues)] / _root_or_one(stationary))
    pick = np.eye(vectors.shape[1], len(eigenvalues)) / eigenvalues
    return Columns(u[:, 0], combine([vectors, images], np.vstack([pick, -pick])) / _root_or_one(stationary))


def _root_or_one(stationary: Array) -> Array:
    return np.sqrt(np.where(stationary > 0, stationary, 1))


def _interpolands(u: Array, vectors: Array, stationary: Array, n_modes: int) -> Array:
    """[1/u, φ]: with the mass w u these give K1 and K[uφ]."""
    return np.hstack([1 / u, vectors[:, :n_modes] / _root_or_one(stationary)])


def _with_mass(mass: Array, values: Array) -> Array:
    return np.hstack([mass, mass * values])


def _unshifted(sums: Array) -> tuple[Array, Array]:
    """A sample that a sparse kernel links to no weight gets φ = 0, the mean."""
    return np.zeros(len(sums)), np.hstack([np.where(sums[:, :1] > 0, sums[:, :2], 1), sums[:, 2:]])


def _interpolated(
    columns: Columns, sums: tuple[Array, Array], weights: Array, light: float, eigenvalues: Array, alpha: float | None
) -> Columns:
    u, vectors = interpolate(*sums, eigenvalues, alpha)
    return Columns(
        np.where(weights[:, 0] > 0, columns.scaling, u), np.where(weights > light, columns.eigenvector, vectors)
    )


def _records(rows: Array, weights: Array, stationary: Array, columns: Columns, strays: Array, extras: Rows) -> Array:
    fields = {
        "row": rows,
        "weight": weights[:, 0],
        "stationary": stationary[:, 0],
        **columns._asdict(),
        "isolated": np.isin(rows, strays),
        **extras,
    }
    dtype = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in fields.items()], align=True)
    records = np.zeros(len(rows), dtype)
    for name, values in fields.items():
        records[name] = values
    return records


def _as_rows(records: Array) -> Rows:
    return {
        name: np.ascontiguousarray(records[name]) for name in records.dtype.names or () if name not in ("row", "terms")
    }


def _rows_in_order(
    piece: slice, _values: Array, _weights: Array, boxes: Mailboxes, ranges: Array, starts: Array
) -> tuple[Rows, Evidence]:
    records = fetch_rows(boxes, ranges, piece)
    rows = _as_rows(records)
    if "terms" not in (records.dtype.names or ()):
        return rows, Evidence()
    summary = summarise(
        piece, starts, rows["stationary"], rows["eigenvector"], lambda some: records["terms"][some].astype(float)
    )
    return rows, Evidence(sampling=summary)
