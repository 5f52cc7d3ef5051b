"""A small stand-in for the operator, on a weighted subsample of group centres.

Solved on one worker, it gives the exact solvers their starts, the size of the gaps to expect, and a
preconditioner for the smooth part of a residual.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import getitem
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError
from dmapdist.native.blockwise import add_from_groups
from dmapdist.native.sparse import multiply
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import sparse_matrix
from dmapdist.native.tiles.tiling import TILE, Tiles, gather_groups
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.runner import Handle, Runner
from dmapdist.solvers.graph_modes import GraphModes, graph_modes
from dmapdist.solvers.lanczos import block_width
from dmapdist.solvers.markov import root_in
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import InMemory, Product

# Squared, in units of ε.
_RADII = (1.5, 6.0, 24.0)


class Groups(NamedTuple):
    labels: Array
    """Each sample's group; one past the last for a sample without weight."""
    centres: Array
    mass: Array
    spread: float
    """Σ weight × squared distance to the centre."""


class _Model(NamedTuple):
    u: Array
    modes: GraphModes
    amplification: float


@dataclass(frozen=True)
class Coarse:
    """Modes on groups of samples, and the way between groups and samples."""

    space: Partitioned
    labels: Parts
    """Each sample's group within its partition; past the last for a sample in none."""
    spans: Parts
    """Each partition's slice of all the groups."""
    modes: Handle

    def start(self, stationary: Parts, dtype: type[np.floating]) -> Parts:
        """Approximate eigenvectors of the symmetric form."""
        vectors = self.space.runner.task(_vectors, self.modes)
        return self.space.map(_start, self.spread(vectors), stationary, dtype)

    def spread(self, values: Handle) -> Parts:
        """Values on groups, copied to their samples."""
        return self.space.map(_spread, values, self.spans, self.labels)

    def correction(self, stationary: Parts, dtype: type[np.floating], boost: float = 1.0) -> Product:
        """r ↦ r + the coarse operator's inverse, less the identity, on the groups' averages of r."""
        space = self.space
        root = space.map(root_in, stationary, dtype)
        restrict = space.map(_restriction, self.labels, self.spans, root)

        def correct(residual: Parts) -> Parts:
            restricted = space.map(multiply, restrict, residual)
            solved = space.runner.task(_solve, self.modes, restricted.handles, boost)
            return space.map(_add_correction, residual, root, solved, self.spans, self.labels)

        return correct


@dataclass(frozen=True)
class Pilot:
    """What the coarse Gaussian operator says about the exact one."""

    coarse: Coarse
    u: Parts
    gaps: Array
    amplification: float
    """max(v) Σ w u: how much a dropped kernel entry can weigh in P."""


def solve_pilot(
    space: Partitioned, tiles: Parts, weights: Parts, kernel: Gaussian, alpha: float | None, n_modes: int, count: int
) -> Pilot | None:
    """None where the samples are too few, or too far apart for groups to save anything."""
    least_groups = max(8 * block_width(n_modes), 400)
    if count < 2 * least_groups:
        return None
    largest = 2 ** int(np.clip(np.log2(count / least_groups), 1, np.log2(TILE)))
    for groups in ever_wider_groups(space, tiles, weights, kernel.epsilon, largest):
        if pilot := pilot_on_groups(space, groups, kernel, alpha, n_modes, model_memory(space.runner, count)):
            return pilot
    return None


def ever_wider_groups(
    space: Partitioned, tiles: Parts, weights: Parts, epsilon: float, largest: int
) -> Iterator[Parts]:
    """To be tried until their centres' kernel is small enough. The first have at most ``largest`` samples each."""
    for rung, squared_radius in enumerate(_RADII):
        yield space.map(_group, tiles, weights, np.sqrt(squared_radius * epsilon), min(largest * 4**rung, 4 * TILE))


def model_memory(runner: Runner, count: int) -> float:
    return min(runner.memory / 5, 2e7 + 400 * count)


def pilot_on_groups(
    space: Partitioned, groups: Parts, kernel: Gaussian, alpha: float | None, n_modes: int, memory: float
) -> Pilot | None:
    """None if the centres' kernel needs more than ``memory`` bytes."""
    runner, spans = space.runner, spans_of(space.collect(count_groups, groups))
    model = runner.task(_solve_model, groups.handles, kernel, alpha, n_modes, memory)
    summary = runner.fetch(_summarise, model)
    if summary is None:
        return None
    u, modes = runner.map(getitem, [(model, 0), (model, 1)], [0, 0])
    coarse = Coarse(space, space.map(getitem, groups, 0), spans, modes)
    return Pilot(coarse, space.map(_or_one, coarse.spread(u)), *summary)


def spans_of(counts: list[int]) -> Parts:
    """Each partition's slice, when items are numbered through all of them."""
    return Parts([slice(int(stop - count), int(stop)) for count, stop in zip(counts, np.cumsum(counts), strict=True)])


def make_groups(points: Array, weights: Array, labels: Array, radius: float) -> Groups:
    """Weighted centres of labelled points that lie within about ``radius`` of one another."""
    mass = np.bincount(labels, weights)
    labels = np.where(weights > 0, np.cumsum(mass > 0)[labels] - 1, np.count_nonzero(mass)).astype(np.int32)
    mass = mass[mass > 0]
    rows = np.flatnonzero(weights)
    members = labels[rows]
    centres = csr_array((weights[rows] / mass[members], (members, rows)), shape=(len(mass), len(points))) @ points
    some = rows[::7]
    offsets = np.minimum(np.linalg.norm(points[some] - centres[labels[some]], axis=1), 2 * radius)
    return Groups(labels, centres, mass, 7 * float(weights[some] @ offsets**2))


def _group(tiles: Tiles, weights: Array, radius: float, largest: int) -> Groups:
    return make_groups(tiles.points, weights[:, 0], gather_groups(tiles.points, radius, largest), radius)


def _solve_model(
    groups: list[Groups], kernel: Gaussian, alpha: float | None, n_modes: int, memory: float
) -> _Model | None:
    mass = np.concatenate([part.mass for part in groups])[:, None]
    # Groups reach further than their centres. Erring wide only weakens the preconditioner; erring narrow
    # would cut real links.
    epsilon = kernel.epsilon + sum(part.spread for part in groups)
    centres = np.concatenate([part.centres for part in groups])
    matrix = sparse_matrix(Gaussian(epsilon, kernel.period, 1e-5, 1e-3), centres, memory)
    if matrix is None or len(mass) <= n_modes:
        return None
    try:
        scaling = normalise(InMemory(), matrix.dot, mass, alpha, target=1e-3, max_products=100)
        side = diags_array((mass * scaling.u)[:, 0])
        modes = graph_modes(side @ matrix @ side, n_modes)
    except ConvergenceError:
        return None
    with np.errstate(divide="ignore"):
        gaps = -np.expm1(np.log1p(-np.clip(modes.gaps, 0, 1)) * kernel.epsilon / epsilon)
    return _Model(scaling.u, modes._replace(gaps=gaps), float(scaling.v.max() * (mass * scaling.u).sum()))


def _summarise(model: _Model | None) -> tuple[Array, float] | None:
    return model and (model.modes.gaps, model.amplification)


def count_groups(groups: Groups) -> int:
    return len(groups.mass)


def _vectors(modes: GraphModes) -> Array:
    return modes.vectors.astype(np.float32)


def _spread(values: Array, span: slice, labels: Array) -> Array:
    return np.pad(values[span], [(0, 1), (0, 0)]).take(labels, axis=0)


def _or_one(values: Array) -> Array:
    return np.where(values > 0, values, 1.0)


def _start(values: Array, stationary: Array, dtype: type[np.floating]) -> Array:
    return values * root_in(stationary, dtype)


def _restriction(labels: Array, span: slice, root: Array) -> csr_array:
    count = span.stop - span.start
    rows = np.flatnonzero(labels < count).astype(np.int32)
    return csr_array((root[rows, 0], (labels[rows], rows)), shape=(count, len(labels)))


def _solve(modes: GraphModes, parts: list[Array], boost: float) -> Array:
    right = np.concatenate(parts, dtype=np.float64)
    return (boost * modes.inverse.solve(right) - right / modes.stationary).astype(parts[0].dtype)


def _add_correction(residual: Array, root: Array, solved: Array, span: slice, labels: Array) -> Array:
    return add_from_groups(residual, solved[span], labels, root)
