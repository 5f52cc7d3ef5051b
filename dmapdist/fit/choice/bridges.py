"""Find the widths at which a Gaussian bridges what is apart, as between rings or the turns of a roll.

A neighbour graph on a subsample follows the data's shape, so its slow modes serve as trial functions. A smooth one
has about the same rate under a Gaussian of any width. One that the Gaussian short-circuits has a rate that
collapses as the width narrows.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError
from dmapdist.native.distances import FEATURES_FOR_PRODUCTS, squared_distances
from dmapdist.operators.neighbors import unrolled
from dmapdist.solvers.graph_modes import graph_modes

NEIGHBOURS = 10
MODES = 8
_PROBES = 512
_MODE_ERROR = 0.1
# Where most neighbours are a trajectory's own next frames, the graph shows that thread and not the data's shape.
_MOST_IN_SEQUENCE = 0.5


@dataclass(frozen=True)
class TrialModes:
    """The graph's slow modes, and the pairs over which a Gaussian's energy in them is summed."""

    gaps: Array
    """In the graph."""
    squared: Array
    """(probe, point); infinite from a probe to itself."""
    vectors: Array

    def gaussian_gaps(self, epsilon: float) -> tuple[Array, Array]:
        """Half of each mode's mean squared change in a step, among the steps that lead to another sample.

        Also returns the effective share of the probes at which each mode changes.
        """
        entries = np.exp(self.squared * np.float32(-0.5 / epsilon))
        sums = entries @ np.hstack([np.ones_like(self.vectors[:, :1]), self.vectors, self.vectors**2])
        moving, first, second = np.hsplit(sums / (1 + sums[:, :1]), [1, 1 + len(self.gaps)])
        own = self.vectors[: len(sums)]
        changes = (second - 2 * own * first + own**2 * moving).clip(0)
        totals = changes.sum(axis=0) + 1e-30
        return totals / max(2 * moving.sum(), 1e-30), 1 / (len(sums) * ((changes / totals) ** 2).sum(axis=0) + 1e-30)


def find_trial_modes(points: Array, period: Array, unit: float, rows: Array | None) -> TrialModes | None:
    """For distinct wrapped points in a random order, in units of ε = ``unit``. ``rows`` are those of a series."""
    count = len(points)
    if count <= 4 * (NEIGHBOURS + MODES):
        return None
    distances, found = _neighbours(unrolled(points, period))
    if rows is not None and np.mean(np.abs(rows[found] - rows[:, None]) <= NEIGHBOURS) > _MOST_IN_SEQUENCE:
        return None
    widths = distances[:, NEIGHBOURS // 2].clip(1e-150)
    entries = np.exp(-np.minimum(distances**2 / (widths[:, None] * widths[found]), 5))
    links = csr_array((entries.ravel(), found.ravel(), NEIGHBOURS * np.arange(count + 1)), (count, count))
    try:
        modes = graph_modes(links + links.T, MODES, _MODE_ERROR)
    except ConvergenceError:
        return None
    vectors = modes.vectors[:, :MODES] - modes.vectors[:, :MODES].mean(axis=0)
    squared = np.minimum(squared_distances(points[:_PROBES], points, period) / unit, 1e30).astype(np.float32)
    np.fill_diagonal(squared, np.inf)
    return TrialModes(modes.gaps, squared, (vectors / vectors.std(axis=0)).astype(np.float32))


def _neighbours(points: Array) -> tuple[Array, Array]:
    """Distances and numbers, nearest first."""
    if points.shape[1] < FEATURES_FOR_PRODUCTS:
        distances, found = KDTree(points).query(points, NEIGHBOURS + 1)
        return distances[:, 1:], found[:, 1:]
    squared = squared_distances(points, points, np.zeros(points.shape[1]))
    found = np.argpartition(squared, range(NEIGHBOURS + 1), axis=1)[:, 1 : NEIGHBOURS + 1]
    return np.sqrt(np.take_along_axis(squared, found, axis=1)), found
