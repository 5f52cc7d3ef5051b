"""Loops for a walk on a graph that is directed along a time.

The matrices hold one partition's rows. Their columns are its own nodes, and then those of its halo.
"""

import heapq
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.simd import aligned, sum_rows_2

_PANEL = 8


def raise_levels(links: csr_array, mass: Array, least: Array, times: Array, levels: Array) -> Array:
    """Each node's level: the latest time, up to its own, that some path to a node with a level never falls below.

    ``links`` is symmetric among the own nodes. A step counts if its link times the mass that it leads to exceeds
    the ``least`` of its start. ``levels`` has those known so far, and −∞ elsewhere.
    """
    levels = levels.copy()
    _raise_levels(links.indptr, links.indices, links.data, mass, least, times, levels)
    return levels[: links.shape[0]]


def strongest_steps(links: csr_array, mass: Array) -> Array:
    """The largest link times mass in each row, but for the diagonal."""
    strongest = np.zeros(links.shape[0])
    _strongest_steps(links.indptr, links.indices, links.data, mass, strongest)
    return strongest


def directed_steps(links: csr_array, mass: Array, levels: Array, rows: Array, kept_share: float) -> csr_array:
    """The chances of each step from these rows: to no lower level, or along the strongest share of their links."""
    pointers, columns = np.zeros(len(rows) + 1, links.indptr.dtype), np.empty_like(links.indices)
    chances, strengths = np.empty(links.nnz), np.empty(np.diff(links.indptr).max(initial=0))
    _directed_steps(
        links.indptr, links.indices, links.data, mass, levels, rows, kept_share, pointers, columns, chances, strengths
    )
    used = pointers[-1]
    return csr_array((chances[:used].copy(), columns[:used].copy(), pointers), shape=(len(rows), links.shape[1]))


def sweep(steps: csr_array, rows: Array, parts: list[Array]) -> Array:
    """Gauss and Seidel's step: in turn, each of these rows of the first part becomes its mean after a step."""
    width, first = parts[0].shape[1], 0
    values = aligned((steps.shape[1], width + -width % _PANEL), make=np.empty)
    for part in parts:
        _pad(part, values[first : first + len(part)])
        first += len(part)
    _sweep(steps.indptr, steps.indices, steps.data, rows, values)
    return values[: len(parts[0]), :width]


@jit
def _strongest_steps(pointers: Array, columns: Array, entries: Array, mass: Array, strongest: Array) -> None:
    for row in range(len(strongest)):
        for link in range(pointers[row], pointers[row + 1]):
            if columns[link] != row:
                strongest[row] = max(strongest[row], entries[link] * mass[columns[link]])


@jit
def _raise_levels(
    pointers: Array, columns: Array, entries: Array, mass: Array, least: Array, times: Array, levels: Array
) -> None:
    count = len(times)
    waiting = [(0.0, 0) for _ in range(0)]
    for row in range(count):
        if levels[row] < times[row]:
            best = levels[row]
            for link in range(pointers[row], pointers[row + 1]):
                if levels[columns[link]] > best and entries[link] * mass[columns[link]] > least[row]:
                    best = levels[columns[link]]
            if best > levels[row]:
                levels[row] = min(best, times[row])
                heapq.heappush(waiting, (-levels[row], row))
    while waiting:
        key, row = heapq.heappop(waiting)
        level = levels[row]
        for link in range(pointers[row], pointers[row + 1] if key == -level else 0):
            other: Any = np.int64(columns[link])
            if other < count and levels[other] < min(level, times[other]) and entries[link] * mass[row] > least[other]:
                levels[other] = min(level, times[other])
                heapq.heappush(waiting, (-levels[other], other))


@jit
def _directed_steps(
    pointers: Array, columns: Array, entries: Array, mass: Array, levels: Array, rows: Array, kept_share: float,
    new_pointers: Array, new_columns: Array, chances: Array, strengths: Array,
) -> None:  # fmt: skip
    used = 0
    for number, row in enumerate(rows):
        start, degree, first = pointers[row], 0, used
        size = pointers[row + 1] - start
        for i in range(size):
            other = columns[start + i]
            strengths[i] = entries[start + i] * mass[other] if other != row and levels[other] > -np.inf else 0.0
            degree += strengths[i] > 0
        kept, total = int(kept_share * degree), 0.0
        for i in range(size):
            chance = strengths[i]
            if chance > 0 and levels[columns[start + i]] < levels[row]:
                stronger = equal = 0
                for j in range(size):
                    stronger += strengths[j] > chance
                    equal += strengths[j] == chance
                # Equal links share the places that are left, so that their order does not matter.
                chance *= min((kept - stronger) / equal, 1.0)
            if chance > 0:
                new_columns[used], chances[used] = columns[start + i], chance
                used, total = used + 1, total + chance
        for link in range(first, used):
            chances[link] /= total
        new_pointers[number + 1] = used


@jit
def _pad(part: Array, padded: Array) -> None:
    for row in range(len(part)):
        for column in range(padded.shape[1]):
            padded[row, column] = part[row, column] if column < part.shape[1] else 0.0


@jit
def _sweep(pointers: Array, columns: Array, chances: Array, rows: Array, values: Array) -> None:
    width = values.shape[1]
    for number, row in enumerate(rows):
        start, count = np.int64(pointers[number]), np.int64(pointers[number + 1] - pointers[number])
        for j in range(0, width, _PANEL):
            sum_rows_2(values, (row * width + j, 0), chances, columns, (start, 1), values, (j, width), count)
