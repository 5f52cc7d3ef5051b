"""Distances from a few probes to a sample of points."""

import numpy as np
from scipy.spatial.distance import cdist

from dmapdist.arrays import Array

BINS_PER_OCTAVE = 4
FEATURES_FOR_PRODUCTS = 64


def squared_distances(probes: Array, points: Array, period: Array) -> Array:
    """(probe, point), to the nearest periodic image. Points must be wrapped."""
    is_open = period == 0
    total = _open_distances(*((probes, points) if is_open.all() else (probes[:, is_open], points[:, is_open])))
    for axis in np.flatnonzero(period):
        apart = np.abs(probes[:, axis, None] - points[:, axis])
        total += np.minimum(apart, period[axis] - apart) ** 2
    return total


def _open_distances(probes: Array, points: Array) -> Array:
    if probes.shape[1] < FEATURES_FOR_PRODUCTS or not (len(probes) and len(points)):
        return cdist(probes, points, "sqeuclidean")
    origin = np.median(probes[:15], axis=0)
    left, right = probes - origin, points - origin
    norms = np.einsum("ij,ij->i", left, left)[:, None] + np.einsum("ij,ij->i", right, right)
    squared = norms - 2 * left @ right.T
    # Close pairs lose their digits in the expansion.
    for probe in np.flatnonzero((close := squared < 1e-4 * norms).any(axis=1)):
        squared[probe, close[probe]] = cdist(probes[[probe]], points[close[probe]], "sqeuclidean")[0]
    return squared


def distance_histograms(
    probes: Array, points: Array, shares: Array, period: Array, smallest: float, bins: int
) -> tuple[Array, Array]:
    """Logarithmic histograms of non-zero squared distances: ``shares[0]`` per probe, ``shares[1]`` summed."""
    per_probe, summed = np.zeros((len(probes), bins + 1)), np.zeros(bins + 1)
    step = 16 if points.shape[1] < FEATURES_FOR_PRODUCTS else 256
    for start in range(0, len(probes), step):
        squared = squared_distances(probes[start : start + step], points, period)
        with np.errstate(divide="ignore", over="ignore"):
            index = np.clip(BINS_PER_OCTAVE * np.log2((squared / smallest).astype(np.float32)), 0, bins - 1).astype(
                np.intp
            )
        index[squared == 0] = bins
        for probe, row in enumerate(index, start):
            per_probe[probe] = np.bincount(row, shares[0], bins + 1)
            summed += np.bincount(row, shares[1], bins + 1)
    return per_probe[:, :bins], summed[:bins]
