"""The grid method's solves. Each is one task on one worker, since the grid is small whatever the data."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.settings import Settings
from dmapdist.fit.strays import Suspects
from dmapdist.native.lattice.bricks import ORDER, Bricks, Field, label_rows, make_field, spread
from dmapdist.operators.coarse import Pilot, count_groups, pilot_on_groups
from dmapdist.operators.grid import Factor, Grid, coarsen, group_sites
from dmapdist.operators.grid_bypass import BypassedFactor, bypass_on_grid
from dmapdist.runtime.partitioned import Parts, on_arrays
from dmapdist.solvers.accuracy import (
    SMALLEST_EIGENVALUE,
    allowed_errors,
    lanczos_targets,
    sinkhorn_target,
)
from dmapdist.solvers.graph_modes import SMALL_GAP
from dmapdist.solvers.influence import influence
from dmapdist.solvers.lanczos import Eigenproblem, Modes, Targets, block_width, lowest_modes
from dmapdist.solvers.sinkhorn import Scaling, normalise, positive_where_weighted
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


class Reduced(NamedTuple):
    """The chain on the nodes, watched only outside the strays."""

    factor: Factor | BypassedFactor
    weights: Array
    """On the nodes, without the strays'."""
    mass: Array
    v: Array
    null: Array
    """The unit vector on the sites that the chain leaves as it is."""

    @property
    def islands(self) -> Array:
        return self.factor.kron.islands if isinstance(self.factor, BypassedFactor) else np.zeros(0, np.int32)


def normalise_grid(grid: Grid, settings: Settings) -> Normalised:
    return _normalise(grid.factor, grid.weights, settings)


def reduce_grid(grid: Grid, normalised: Normalised, strays: Suspects) -> Reduced:
    weights = normalised.weights
    if len(strays.rows):
        removed = grid.node_weights(spread(grid.resolution.lattice, strays.points, strays.weights, None, np.inf))
        weights = weights - removed
        # Rounding left on a stray's nodes would form a cluster of its own.
        weights[np.abs(weights) <= 1e-12 * np.abs(removed)] = 0
    return _reduce(grid, grid.factor, normalised.scaling, weights, strays)


def grid_pilot(grid: Grid, reduced: Reduced, n_modes: int, memory: float) -> Pilot | None:
    space, groups, kernel = group_sites(grid.resolution, grid.factor, _on_plain_sites(grid, reduced)[:, 0] ** 2)
    if space.collect(count_groups, groups)[0] <= 4 * block_width(n_modes):
        return None
    return pilot_on_groups(space, groups, kernel, None, n_modes, memory / 5)


def diagonalise_grid(
    grid: Grid, reduced: Reduced, pilot: Pilot | None, settings: Settings, dtype: type, earlier: Modes | None
) -> Modes:
    factor, weighted = reduced.factor, reduced.weights != 0
    stationary, precondition = Parts([_on_plain_sites(grid, reduced) ** 2]), None
    start = earlier.vectors[: len(grid.factor.transfer.coordinates)] if earlier else None
    if pilot:
        start = pilot.coarse.start(stationary, dtype).handles[0] if start is None else start
        if pilot.gaps.max() <= SMALL_GAP:
            precondition = factor.precondition(on_arrays(pilot.coarse.correction(stationary, dtype)))
    problem = replace(
        _eigenproblem(reduced, dtype),
        precondition=precondition,
        at_samples=lambda block: factor.to_nodes(block) * weighted,
    )
    return _solve(problem, settings, None if start is None else factor.lift(start))


def second_opinion(
    grid: Grid, normalised: Normalised, reduced: Reduced, strays: Suspects, modes: Modes, settings: Settings
) -> float:
    """How far the eigenvalues move on coarser nodes, as a multiple of what ``tol`` allows."""
    factor, weights = coarsen(grid, np.hstack([normalised.weights, reduced.weights]), _CHECK_RATIO)
    every, kept = (np.ascontiguousarray(weights[:, column : column + 1]) for column in (0, 1))
    coarser = _reduce(grid, factor, _normalise(factor, every, settings).scaling, kept, strays)
    known = grid.factor.transfer.coordinates
    sites = label_rows(factor.transfer.coordinates, known=known)[0]
    start = coarser.factor.lift(modes.vectors.take(sites, axis=0, mode="clip") * (sites < len(known))[:, None])
    gaps = _solve(_eigenproblem(coarser, start.dtype.type), settings, start, noise=0).gaps
    return float((np.abs(gaps - modes.gaps) / allowed_errors(modes.gaps, settings.tol)).max())


def degree_field(grid: Grid, normalised: Normalised) -> Field:
    """Sums of Gaussians interpolate better than their ratios do, so the ratios are taken at the samples."""
    return grid.field(np.hstack([grid.factor.kernel(column) for column in (normalised.mass, normalised.weights)]))


def mode_field(grid: Grid, normalised: Normalised, degrees: Field, reduced: Reduced, modes: Modes) -> Field:
    """The modes have unit norm outside the strays."""
    nearby = grid.factor.kernel((reduced.weights != 0) / ORDER ** len(grid.resolution.axes))
    eigenvalues = np.maximum(1 - modes.gaps, SMALLEST_EIGENVALUE)
    smoothed = np.subtract(modes.vectors, modes.images, dtype=np.float64)[:, : len(eigenvalues)]
    smoothed *= np.sqrt(normalised.partition_function / eigenvalues) / np.linalg.norm(smoothed, axis=0).clip(1e-300)
    return grid.field(np.hstack([degrees.values[:, :PROXIMITY], nearby, reduced.factor.to_nodes(smoothed)]))


def slimmed(field: Field, first_mode: int, n_modes: int) -> Field:
    """With fewer columns before the modes, since the last pass costs by the column."""
    values = np.hstack([field.values[:, :first_mode], field.values[:, FIRST_MODE : FIRST_MODE + n_modes]])
    return make_field(field.lattice, field.keys, field.slots, values)


def influence_field(grid: Grid, normalised: Normalised, field: Field, factors: Array, given: Bricks | None) -> Field:
    """``given`` holds the weights before a target changed them."""
    scaling, weights = normalised.scaling, None
    if given is not None:
        weights = grid.node_weights(given) / given.weights.sum()
    vectors = field.values[:, FIRST_MODE : FIRST_MODE + len(factors)] * scaling.v * factors
    return grid.field(
        influence(InMemory(), grid.factor.kernel, normalised.weights, scaling.u, scaling.v, vectors, weights)
    )


def _normalise(factor: Factor, weights: Array, settings: Settings) -> Normalised:
    total = float(weights.sum())
    weights = weights / total
    limits = {"target": sinkhorn_target(settings.tol), "max_products": settings.max_products}
    return Normalised(weights, total, normalise(InMemory(), factor.kernel, weights, settings.alpha, **limits))  # type: ignore[arg-type]


def _reduce(grid: Grid, plain: Factor, scaling: Scaling, weights: Array, strays: Suspects) -> Reduced:
    mass, v = weights * scaling.u, scaling.v
    factor = bypass_on_grid(grid, plain, mass, strays.points, strays.weights * strays.u) if len(strays.rows) else plain
    null = factor.to_sites(mass)
    if len(strays.rows):
        v = 1 / positive_where_weighted(factor.to_nodes(null), weights)
    return Reduced(factor, weights, mass, v, null / np.linalg.norm(null))


def _on_plain_sites(grid: Grid, reduced: Reduced) -> Array:
    return reduced.null[: len(grid.factor.transfer.coordinates)]


def _eigenproblem(reduced: Reduced, dtype: type) -> Eigenproblem:
    """S = D A Aᵀ D has the non-zero spectrum of Aᵀ D² A, which is real although D² has both signs."""
    factor, squares = reduced.factor, reduced.mass * reduced.v
    return Eigenproblem(
        InMemory(), lambda block: block - factor.weighted_gram(squares, block), reduced.null.astype(dtype)
    )


def _solve(problem: Eigenproblem, settings: Settings, start: Array | None, noise: float = 1e-3) -> Modes:
    def targets(gaps: Array) -> Targets:
        allowed = lanczos_targets(gaps, settings.tol, problem.null.dtype.type)
        return allowed if problem.at_samples else allowed._replace(pointwise=np.inf)

    return lowest_modes(
        problem, settings.n_modes, targets,
        max_products=settings.max_products, seed=settings.seed, start=start, noise=noise, basis_blocks=4,
    )  # fmt: skip
