"""A state's nearest past states, and averages over them."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from dmapdist.arrays import Array

MOST_ANALOGS = 64
MEANS = (2, 4, 8, 16, 32, 64)
"""The numbers of analogs in the weighted means."""
PLANES = (3, 6, 16, 48)
"""Those in the local linear fits."""
# Shares of the analogs' scatter, and of the squared distance from their centre, below which a slope fades.
_RIDGE, _FAR_RIDGE = 1e-3, 0.2
_MOST_TREE_AXES = 8
_VALUES_AT_ONCE = 2**21


class Analogs(NamedTuple):
    averages: list[csr_array]
    """(state, past state), with rows that sum to 1: for each of ``MEANS``, then each of ``PLANES``."""
    astray: Array
    """The squared distance from the analogs' plane, as a share of their variance."""

    def mean(self, count: int) -> csr_array:
        return self.averages[MEANS.index(count)]


def nearest(past: Array, states: Array, count: int) -> Array:
    """(state, rank), nearest first."""
    if past.shape[1] <= _MOST_TREE_AXES:
        return KDTree(past).query(states, count)[1].reshape(len(states), count)
    found, halves = [np.empty((0, count), int)], np.square(past).sum(axis=1) / 2
    for some in _parts(len(states), len(past)):
        distances = halves - states[some] @ past.T
        near = np.argpartition(distances, count - 1, axis=1)[:, :count]
        found.append(np.take_along_axis(near, np.argsort(np.take_along_axis(distances, near, 1), axis=1), 1))
    return np.vstack(found)


def weigh(past: Array, states: Array, neighbours: Array) -> Analogs:
    parts = [
        _weights(past[neighbours[some]] - states[some, None])
        for some in _parts(len(states), neighbours.shape[1] * max(past.shape[1], 16))
    ]
    *weights, astray = map(np.concatenate, zip(*parts, strict=True))
    averages = [
        csr_array(
            (shares.ravel(), neighbours[:, : shares.shape[1]].ravel(), np.arange(len(states) + 1) * shares.shape[1]),
            (len(states), len(past)),
        )
        for shares in weights
    ]
    return Analogs(averages, astray)


def _parts(count: int, width: int) -> list[slice]:
    step = max(_VALUES_AT_ONCE // width, 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def _weights(offsets: Array) -> list[Array]:
    squares, found = np.einsum("ijk,ijk->ij", offsets, offsets), []
    # In many dimensions all analogs are nearly as far as the nearest, so only the excess counts.
    excess = np.maximum(squares - squares[:, :1], 0)
    for count in MEANS:
        shares = np.exp(-excess[:, :count] / (excess[:, : count + 1][:, -1:] + 1e-300))
        found.append(shares / shares.sum(axis=1, keepdims=True))
    planes = [_plane(offsets[:, :count]) for count in PLANES]
    return [*found, *(shares for shares, _ in planes), planes[PLANES.index(16)][1]]


def _plane(offsets: Array) -> tuple[Array, Array]:
    """Each analog's share in a linear fit's value at offset 0, and how far that point is from their plane."""
    count, axes = offsets.shape[1:]
    centre = offsets.mean(axis=1, keepdims=True)
    centred, target = offsets - centre, centre.transpose(0, 2, 1)
    across, scatter = centred.transpose(0, 2, 1), np.einsum("ijk,ijk->i", centred, centred) + 1e-300
    ridge = (_RIDGE * scatter + _FAR_RIDGE * np.square(centre).sum(axis=(1, 2)))[:, None, None]
    if axes <= count:
        tilt = centred @ np.linalg.solve(across @ centred + ridge * np.eye(axes), target)
    else:
        tilt = np.linalg.solve(centred @ across + ridge * np.eye(count), centred @ target)
    missed = np.square(target - across @ tilt).sum(axis=(1, 2))
    return 1 / count - tilt[:, :, 0], missed / (scatter / count + 1e-6 * missed)
