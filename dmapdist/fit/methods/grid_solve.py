"""The grid method's solves. Each is one task on one worker, since the grid is small whatever the data."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.settings import Settings
from dmapdist.native.lattice.bricks import ORDER, Bricks, Field, label_rows, make_field, spread
from dmapdist.operators.coarse import Pilot, count_groups, pilot_on_groups
from dmapdist.operators.grid import Factor, Grid, Resolution, coarsen, group_sites
from dmapdist.runtime.partitioned import Parts, on_arrays
from dmapdist.solvers.accuracy import (
    SMALLEST_EIGENVALUE,
    allowed_errors,
    float32_suffices,
    lanczos_targets,
    sinkhorn_target,
)
from dmapdist.solvers.graph_modes import SMALL_GAP
from dmapdist.solvers.influence import influence
from dmapdist.solvers.lanczos import Eigenproblem, Modes, Targets, block_width, lowest_modes
from dmapdist.solvers.sinkhorn import Scaling, normalise
from dmapdist.solvers.space import InMemory

# The second opinion's nodes are this much further apart, which makes its error about ten times larger.
_CHECK_RATIO = 1.5

KU, K1, PROXIMITY, FIRST_MODE = 0, 1, 2, 3
"""Columns of a field: Ku, K1, closeness to weighted samples, then Ku × φ for each mode."""


class Normalised(NamedTuple):
    weights: Array
    """On the nodes; they sum to 1."""
    total: float
    """What the samples' own weights were divided by."""
    scaling: Scaling

    @property
    def mass(self) -> Array:
        return self.weights * self.scaling.u

    @property
    def partition_function(self) -> float:
        """Σ w u / v, by which π is normalised."""
        return float((self.mass / self.scaling.v).sum())


def normalise_grid(
    grid: Grid, settings: Settings, points: Array, weights: Array, earlier: Normalised | None
) -> Normalised:
    """Without the given samples, which are strays."""
    remaining = grid.weights
    if len(points):
        removed = grid.node_weights(spread(grid.resolution.lattice, points, weights, None, np.inf))
        remaining = remaining - removed
        # Rounding left on a stray's nodes would form a cluster of its own.
        remaining[np.abs(remaining) <= 1e-12 * np.abs(removed)] = 0
    return _normalise(grid.factor, remaining, settings, earlier.scaling.u if earlier else None)


def diagonalise_grid(
    grid: Grid, normalised: Normalised, settings: Settings, earlier: Modes | None, memory: float, pointwise: bool
) -> Modes:
    """Without ``pointwise``, the modes may be far off at samples of tiny weight."""
    null, weighted = _null_vector(grid.factor, normalised), normalised.weights != 0
    pilot = _pilot(grid.resolution, grid.factor, null, settings.n_modes, memory)
    start, history = earlier.vectors if earlier else None, []
    single = pilot is not None and _float32_suffices(pilot.gaps / 2, settings.tol)
    while True:
        dtype = np.float32 if single else np.float64
        problem = _eigenproblem(grid.factor, normalised, null.astype(dtype))
        if pointwise:
            problem = replace(problem, at_samples=lambda block: grid.factor.to_nodes(block) * weighted)
        if pilot:
            start = pilot.coarse.start(Parts([null**2]), dtype).handles[0] if start is None else start
            if pilot.gaps.max() <= SMALL_GAP:
                problem = replace(problem, precondition=on_arrays(pilot.coarse.correction(Parts([null**2]), dtype)))
        modes = _solve(problem, settings, start)
        history += modes.history
        if not single or (modes.settled and _float32_suffices(modes.gaps, settings.tol)):
            return replace(modes, history=history)
        single, start = False, modes.vectors


def second_opinion(grid: Grid, normalised: Normalised, modes: Modes, settings: Settings) -> float:
    """How far the eigenvalues move on coarser nodes, as a multiple of what ``tol`` allows."""
    factor, weights = coarsen(grid, normalised.weights, _CHECK_RATIO)
    sites = label_rows(factor.transfer.coordinates, known=grid.factor.transfer.coordinates)[0]
    start = modes.vectors.take(sites, axis=0, mode="clip") * (sites < len(modes.vectors))[:, None]
    coarser = _normalise(factor, weights, settings, None)
    problem = _eigenproblem(factor, coarser, _null_vector(factor, coarser).astype(start.dtype))
    gaps = _solve(problem, settings, start, noise=0).gaps
    return float((np.abs(gaps - modes.gaps) / allowed_errors(modes.gaps, settings.tol)).max())


def make_fields(grid: Grid, normalised: Normalised, modes: Modes | None) -> Field:
    """Sums of Gaussians interpolate better than their ratios do, so the ratios are taken at the samples."""
    weights, resolution = normalised.weights, grid.resolution
    nearby = (weights != 0) / ORDER ** len(resolution.axes)
    columns = [grid.factor.kernel(column) for column in (normalised.mass, weights, nearby)]
    if modes is not None:
        eigenvalues = np.maximum(1 - modes.gaps, SMALLEST_EIGENVALUE)
        smoothed = np.subtract(modes.vectors, modes.images, dtype=np.float64)[:, : len(eigenvalues)]
        smoothed *= np.sqrt(normalised.partition_function / eigenvalues) / np.linalg.norm(smoothed, axis=0).clip(1e-300)
        columns.append(grid.factor.to_nodes(smoothed))
    return grid.field(np.hstack(columns))


def slimmed(field: Field, first_mode: int, n_modes: int) -> Field:
    """With fewer columns before the modes, since the last pass costs by the column."""
    values = np.hstack([field.values[:, :first_mode], field.values[:, FIRST_MODE : FIRST_MODE + n_modes]])
    return make_field(field.lattice, field.keys, field.slots, values)


def influence_field(grid: Grid, normalised: Normalised, field: Field, n_modes: int, given: Bricks | None) -> Field:
    """``given`` holds the weights before a target changed them."""
    scaling, weights = normalised.scaling, None
    if given is not None:
        weights = grid.node_weights(given) / given.weights.sum()
    vectors = field.values[:, FIRST_MODE : FIRST_MODE + n_modes] * scaling.v
    return grid.field(
        influence(InMemory(), grid.factor.kernel, normalised.weights, scaling.u, scaling.v, vectors, weights)
    )


def _normalise(factor: Factor, weights: Array, settings: Settings, start: Array | None) -> Normalised:
    total = float(weights.sum())
    weights = weights / total
    scaling = normalise(
        InMemory(), factor.kernel, weights, settings.alpha,
        target=sinkhorn_target(settings.tol), max_products=settings.max_products, start=start,
    )  # fmt: skip
    return Normalised(weights, total, scaling)


def _null_vector(factor: Factor, normalised: Normalised) -> Array:
    null = factor.to_sites(normalised.mass)
    return null / np.linalg.norm(null)


def _eigenproblem(factor: Factor, normalised: Normalised, null: Array) -> Eigenproblem:
    """S = D A Aᵀ D has the non-zero spectrum of Aᵀ D² A, which is real although D² has both signs."""
    squares = normalised.mass * normalised.scaling.v
    return Eigenproblem(InMemory(), lambda block: block - factor.weighted_gram(squares, block), null)


def _float32_suffices(gaps: Array, tol: float) -> bool:
    """Nodes share their rounded taps, so few of their errors are independent."""
    return float32_suffices(gaps, tol, distinct=10, copies=1)


def _solve(problem: Eigenproblem, settings: Settings, start: Array | None, noise: float = 1e-3) -> Modes:
    def targets(gaps: Array) -> Targets:
        allowed = lanczos_targets(gaps, settings.tol, problem.null.dtype.type)
        return allowed if problem.at_samples else allowed._replace(pointwise=np.inf)

    return lowest_modes(
        problem, settings.n_modes, targets,
        max_products=settings.max_products, seed=settings.seed, start=start, noise=noise, basis_blocks=4,
    )  # fmt: skip


def _pilot(resolution: Resolution, factor: Factor, null: Array, n_modes: int, memory: float) -> Pilot | None:
    space, groups, kernel = group_sites(resolution, factor, null[:, 0] ** 2)
    if space.collect(count_groups, groups)[0] <= 4 * block_width(n_modes):
        return None
    return pilot_on_groups(space, groups, kernel, None, n_modes, memory / 5)
