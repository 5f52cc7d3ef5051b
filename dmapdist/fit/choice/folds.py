"""Find the width at which the kernel would begin to reach another sheet of the data, as on a Swiss roll."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from dmapdist.arrays import Array
from dmapdist.native.distances import squared_distances

_PROBES, _MOST_IN_A_BALL = 24, 300
# Of the dimension, over one and a half octaves of ε.
_RISE, _RUNGS = 0.1, 6
# In units of √ε. A sheet starts to raise the dimension from about 3 away.
_BALL, _LINK = 4.0, 1.4


def first_fold(points: Array, period: Array, ladder: Array, dimensions: Array, usable: Array) -> float:
    """The first usable ε of the ladder at which the dimension has risen and other sheets are why; else infinity."""
    lowest = np.lib.stride_tricks.sliding_window_view(np.pad(dimensions, (_RUNGS, 0), "edge"), _RUNGS + 1).min(axis=1)
    risen = usable & (dimensions - lowest >= _RISE)
    for epsilon in ladder[risen & ~np.append(False, risen[:-1])]:
        if _sees_other_sheets(points, period, epsilon):
            return float(epsilon)
    return np.inf


def _sees_other_sheets(points: Array, period: Array, epsilon: float) -> bool:
    """Curvature raises the dimension too, but it leaves the samples within a ball in one piece."""
    split = []
    for squared in squared_distances(points[:_PROBES], points, period):
        inside = np.flatnonzero(squared <= _BALL**2 * epsilon)[:_MOST_IN_A_BALL]
        links = squared_distances(points[inside], points[inside], period) <= _LINK**2 * epsilon
        sizes = np.sort(np.bincount(connected_components(links, directed=False)[1]))
        split.append(len(sizes) > 1 and sizes[-2] >= max(0.1 * len(inside), 5))
    return bool(np.mean(split) >= 1 / 3)
