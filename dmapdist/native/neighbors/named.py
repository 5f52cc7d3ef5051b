"""Distances to neighbours that are known by name."""

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.tiles.tiling import squared_distance


def measure_named(points: Array, wanted: Array, others: Array, names: Array) -> tuple[Array, Array, Array]:
    """For each wanted name that one of the others has: its row of ``wanted``, that other's row, and their d²."""
    places = np.full(names.max(initial=0) + 1, -1, np.int32)
    places[names] = np.arange(len(names))
    rows, columns, squared = np.empty(wanted.size, np.int32), np.empty(wanted.size, np.int32), np.empty(wanted.size)
    found = _measure_named(points, wanted, others, places, rows, columns, squared)
    return rows[:found], columns[:found].copy(), squared[:found]


@jit
def _measure_named(
    points: Array, wanted: Array, others: Array, places: Array, rows: Array, columns: Array, squared: Array
) -> int:
    found = 0
    for row in range(len(wanted)):
        for name in wanted[row]:
            if 0 <= name < len(places) and places[int(name)] >= 0:
                rows[found], columns[found] = row, places[int(name)]
                found += 1
    for link in range(found):
        squared[link] = squared_distance(points, rows[link], others, columns[link])
    return found
