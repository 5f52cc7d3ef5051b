"""Coordinates and distances on axes that may be periodic. A period of 0 is an open axis."""

import math

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import helper


def wrap(points: Array, period: Array) -> Array:
    """Float64 points with each periodic axis brought into [0, period]."""
    wrapped = np.array(points, dtype=np.float64, order="C", copy=True if period.any() else None)
    for axis in np.flatnonzero(period):
        # Data seldom lies more than a period away, and the general remainder is slow.
        column = wrapped[:, axis]
        if len(column) and np.abs(column).max() <= period[axis]:
            column += period[axis] * (column < 0)
        else:
            column %= period[axis]
    return wrapped


@helper
def nearest_image(difference: float, period: float) -> float:
    return difference - period * np.rint(difference / period) if period > 0 else difference


@helper
def wrapped_distance(a: Array, i: int, b: Array, j: int, period: Array, periodic: bool) -> float:
    return math.sqrt(wrapped_squared_distance(a, i, b, j, period, periodic))


@helper
def wrapped_squared_distance(a: Array, i: int, b: Array, j: int, period: Array, periodic: bool) -> float:
    """Between wrapped points."""
    total = 0.0
    if periodic:
        for axis in range(a.shape[1]):
            apart = abs(a[i, axis] - b[j, axis])
            total += min(apart, abs(period[axis] - apart)) ** 2
    else:
        for axis in range(a.shape[1]):
            total += (a[i, axis] - b[j, axis]) ** 2
    return total


@helper
def any_positive(values: Array) -> bool:
    found = False
    for i in range(len(values)):
        found |= values[i] > 0
    return found
