"""One look at every row of a chunk: is it finite, what are its bounds, and what is its hash."""

from typing import NamedTuple

import numpy as np

from dmapdist.arrays import LARGEST_VALUE, Array
from dmapdist.native.jit import helper, jit


class Scan(NamedTuple):
    bad_row: int
    """The first row with a NaN or a value past ``LARGEST_VALUE``; −1 if there is none."""
    low: Array
    high: Array
    hashes: Array
    """Of each row's values alone, whatever their type."""
    fingerprint: int
    """Of values, weights and positions. Those of several chunks add up modulo 2**64."""


def scan_rows(values: Array, weights: Array, first_row: int) -> Scan:
    low, high = np.full(values.shape[1], np.inf), np.full(values.shape[1], -np.inf)
    hashes = np.empty(len(values), np.uint64)
    bad_row, fingerprint = _scan(values, weights.view(np.uint64), first_row, low, high, hashes)
    return Scan(bad_row, low, high, hashes, int(fingerprint))


@helper
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (bits ^ (bits >> np.uint64(29))) * np.uint64(0xD6E8FEB86659FD93)


@jit
def _scan(
    values: Array, weight_bits: Array, first_row: int, low: Array, high: Array, hashes: Array
) -> tuple[int, np.uint64]:
    fingerprint = np.uint64(0)
    for row in range(len(values)):
        state = np.uint64(1)
        for axis in range(values.shape[1]):
            value = np.float64(values[row, axis])
            if not abs(value) <= LARGEST_VALUE:
                return row, fingerprint
            if value < low[axis]:
                low[axis] = value
            if value > high[axis]:
                high[axis] = value
            bits = np.float64(value).view(np.uint64)
            # −0.0 and 0.0 are one value.
            state = _mix(state + (bits if bits << np.uint64(1) else np.uint64(0)))
        hashes[row] = state
        fingerprint += _mix(state + _mix(weight_bits[row] + np.uint64(first_row + row)))
    return -1, fingerprint
