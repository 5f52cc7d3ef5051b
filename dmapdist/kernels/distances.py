"""Distances from a few probes to a sample of points."""

import numpy as np

from dmapdist.arrays import Array

BINS_PER_OCTAVE = 4


def squared_distances(probes: Array, points: Array, period: Array) -> Array:
    """(probe, point), to the nearest periodic image. Points must be wrapped."""
    from scipy.spatial.distance import cdist

    is_open = period == 0
    total = cdist(probes[:, is_open], points[:, is_open], "sqeuclidean")
    for axis in np.flatnonzero(period):
        apart = np.abs(probes[:, axis, None] - points[:, axis])
        total += np.minimum(apart, period[axis] - apart) ** 2
    return total


def distance_histograms(
    probes: Array, points: Array, shares: Array, period: Array, smallest: float, bins: int
) -> tuple[Array, Array]:
    """Logarithmic histograms of non-zero squared distances: ``shares[0]`` per probe, ``shares[1]`` summed."""
    per_probe, summed = np.zeros((len(probes), bins + 1)), np.zeros(bins + 1)
    for start in range(0, len(probes), 16):
        squared = squared_distances(probes[start : start + 16], points, period)
        with np.errstate(divide="ignore", over="ignore"):
            index = np.clip(BINS_PER_OCTAVE * np.log2((squared / smallest).astype(np.float32)), 0, bins - 1).astype(
                np.intp
            )
        index[squared == 0] = bins
        for probe, row in enumerate(index, start):
            per_probe[probe] = np.bincount(row, shares[0], bins + 1)
            summed += np.bincount(row, shares[1], bins + 1)
    return per_probe[:, :bins], summed[:bins]
