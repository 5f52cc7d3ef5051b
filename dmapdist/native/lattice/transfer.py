"""Separable linear maps between sparse sets of lattice nodes, one axis at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.lattice.bricks import label_rows
from dmapdist.native.sharing import in_shares
from dmapdist.native.simd import (
    VECTOR_BYTES,
    add_outer_1,
    add_outer_2,
    add_outer_4,
    aligned,
    multiply_1x1,
    multiply_1x2,
    multiply_1x4,
)

_PANELS = (1, 8, 16)
"""Blocks go through a transfer in panels of these widths."""

Stencil = Callable[[Array], tuple[Array, Array]]
"""From coordinates along one axis to the first target coordinate of each, and the taps from there on."""


class Step(NamedTuple):
    """Source node i has the weights ``taps[kinds[i]]`` on the consecutive targets from ``first[i]``."""

    first: Array
    kinds: Array
    taps: Array
    targets: int

    def forward(self, source: Array) -> Array:
        target, taps = aligned((self.targets, source.shape[1]), source.dtype, np.empty), self._taps_for(source)
        in_shares(
            lambda rows: _scatter(self.first, self.kinds, taps, source, rows.start, target[rows]),
            len(target),
            self._work(source),
        )
        return target

    def backward(self, source: Array) -> Array:
        target, taps = aligned((len(self.first), source.shape[1]), source.dtype, np.empty), self._taps_for(source)
        in_shares(
            lambda rows: _gather(self.first[rows], self.kinds[rows], taps, source, target[rows]),
            len(target),
            self._work(source),
        )
        return target

    def _taps_for(self, values: Array) -> Array:
        return self.taps.astype(values.dtype, copy=False)

    def _work(self, values: Array) -> int:
        return len(self.first) * (self.taps.shape[1] + 4) * max(values.shape[1] // 2, 3)


class Transfer(NamedTuple):
    """A matrix of (source node, target node), as a product of steps."""

    steps: list[Step]
    coordinates: Array
    """Of the targets."""

    def forward(self, values: Array) -> Array:
        """From sources to targets, for one panel of columns."""
        for step in self.steps:
            values = step.forward(values)
        return values

    def backward(self, values: Array) -> Array:
        """The transpose of ``forward``."""
        for step in reversed(self.steps):
            values = step.backward(values)
        return values

    def onto(self, labels: Array, coordinates: Array) -> "Transfer":
        """Add up the targets by label, dropping those labelled −1."""
        step = Step(
            np.maximum(labels, 0).astype(np.int32),
            (labels < 0).astype(np.int32),
            np.array([[1.0], [0.0]]),
            len(coordinates),
        )
        return Transfer([*self.steps, step], coordinates)


def by_panels(function: Callable[[Array], Array], block: Array) -> Array:
    """Apply a map built from transfers to a block of any width."""
    width, widest = block.shape[1], _PANELS[-1]
    if width > widest:
        return np.hstack([by_panels(function, block[:, start : start + widest]) for start in range(0, width, widest)])
    spare = min(panel for panel in _PANELS if panel >= width) - width
    padded = np.ascontiguousarray(np.pad(block, [(0, 0), (0, spare)]) if spare else block)
    return np.ascontiguousarray(function(padded)[:, :width])


def build_transfer(coordinates: Array, stencils: dict[int, Stencil]) -> Transfer:
    """From nodes with three integer coordinates, along each axis that has a stencil."""
    steps = []
    for axis in sorted(stencils, reverse=True):
        along = coordinates[:, axis]
        kinds = along - along.min()
        if kinds.max() < 4 * len(along):
            values = along.min() + np.arange(kinds.max() + 1)
        else:
            values, kinds = np.unique(along, return_inverse=True)
        starts, taps = stencils[axis](values)
        first, coordinates = cover(coordinates, axis, starts[kinds], taps.shape[1])
        steps.append(Step(first, kinds.astype(np.int32), taps, len(coordinates)))
    return Transfer(steps, coordinates)


def cover(coordinates: Array, axis: int, starts: Array, length: int) -> tuple[Array, Array]:
    """The nodes in the union of runs along an axis, numbered so that each run is consecutive.

    Returns the number of each run's first node, and every node's coordinates.
    """
    lines, line_coordinates = label_rows(coordinates * (np.arange(3) != axis))
    lowest, extent = starts.min(), np.ptp(starts) + 2 * length
    keys = lines.astype(np.int64) * extent + (starts - lowest)
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    fresh = np.minimum(np.diff(keys, prepend=-length), length)
    ends = np.cumsum(fresh)
    first = np.empty(len(keys), np.int32)
    first[order] = ends - length
    line, along = np.divmod(np.repeat(keys + length - ends, fresh) + np.arange(ends[-1]), extent)
    nodes = line_coordinates.take(line, axis=0)
    nodes[:, axis] = along + lowest
    return first, nodes


@jit
def _scatter(first: Array, kinds: Array, taps: Array, source: Array, offset: int, target: Array) -> None:
    """``target`` holds the rows from ``offset`` on, so that threads can share the targets."""
    length, flat, all_taps = taps.shape[1], target.reshape(target.size), taps.reshape(taps.size)
    width, vectors = source.shape[1], source.shape[1] * source.itemsize // VECTOR_BYTES
    for i in range(len(flat)):
        flat[i] = 0.0
    for i in range(len(first)):
        start = max(first[i] - offset, 0)
        count = min(first[i] - offset + length, len(target)) - start
        if count <= 0:
            continue
        tap = np.int64(kinds[i]) * length + start - (first[i] - offset)
        if width == 1:
            for j in range(count):
                flat[np.uint64(start + j)] += all_taps[np.uint64(tap + j)] * source[i, 0]
        elif vectors == 1:
            add_outer_1(target, (start * width, width), taps, (tap, 1), source, (i * width, 0), count)
        elif vectors == 2:
            add_outer_2(target, (start * width, width), taps, (tap, 1), source, (i * width, 0), count)
        else:
            add_outer_4(target, (start * width, width), taps, (tap, 1), source, (i * width, 0), count)


@jit
def _gather(first: Array, kinds: Array, taps: Array, source: Array, target: Array) -> None:
    length, width, vectors = taps.shape[1], source.shape[1], source.shape[1] * source.itemsize // VECTOR_BYTES
    for i in range(len(first)):
        start, kind = np.int64(first[i]), np.int64(kinds[i])
        if width == 1:
            total = 0.0
            for tap in range(length):
                total += taps[np.uint64(kind), tap] * source[np.uint64(start + tap), 0]
            target[i, 0] = total
        elif vectors == 1:
            multiply_1x1(target, (i * width, 0), taps, (kind * length, 0, 1), source, (start * width, width), length)
        elif vectors == 2:
            multiply_1x2(target, (i * width, 0), taps, (kind * length, 0, 1), source, (start * width, width), length)
        else:
            multiply_1x4(target, (i * width, 0), taps, (kind * length, 0, 1), source, (start * width, width), length)
