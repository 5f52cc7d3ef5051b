"""Separable linear maps between sparse sets of lattice nodes, one axis at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.kernels.jit import jit
from dmapdist.kernels.lattice import label_rows
from dmapdist.kernels.simd import add_outer_4, aligned, multiply_1x4

PANEL = 16
"""Blocks go through a transfer this many columns at a time."""

Stencil = Callable[[Array], tuple[Array, Array]]
"""From coordinates along one axis to the first target coordinate of each, and the taps from there on."""


class Step(NamedTuple):
    """Source node i has the weights ``taps[kinds[i]]`` on the consecutive targets from ``first[i]``."""

    first: Array
    kinds: Array
    taps: Array
    targets: int


class Transfer(NamedTuple):
    """A matrix of (source node, target node), as a product of steps."""

    steps: list[Step]
    coordinates: Array
    """Of the targets."""

    def forward(self, values: Array) -> Array:
        """From sources to targets, for one column or ``PANEL`` of them."""
        for first, kinds, taps, targets in self.steps:
            values, source = aligned((targets, values.shape[1])), values
            _scatter(first, kinds, taps, source, values)
        return values

    def backward(self, values: Array) -> Array:
        """The transpose of ``forward``."""
        for first, kinds, taps, _ in reversed(self.steps):
            values, source = aligned((len(first), values.shape[1]), make=np.empty), values
            _gather(first, kinds, taps, source, values)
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
    width = block.shape[1]
    if width in (1, PANEL):
        return function(np.ascontiguousarray(block))
    panels = [block[:, start : start + PANEL] for start in range(0, width, PANEL)]
    padded = (np.ascontiguousarray(np.pad(panel, [(0, 0), (0, PANEL - panel.shape[1])])) for panel in panels)
    return np.hstack([function(full)[:, : panel.shape[1]] for full, panel in zip(padded, panels, strict=True)])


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
def _scatter(first: Array, kinds: Array, taps: Array, source: Array, target: Array) -> None:
    length = taps.shape[1]
    for i in range(len(first)):
        start, kind = np.int64(first[i]), np.int64(kinds[i])
        if source.shape[1] == PANEL:
            add_outer_4(target, (start * PANEL, PANEL), taps, (kind * length, 1), source, (i * PANEL, 0), length)
        else:
            for tap in range(length):
                target[np.uint64(start + tap), 0] += taps[np.uint64(kind), tap] * source[i, 0]


@jit
def _gather(first: Array, kinds: Array, taps: Array, source: Array, target: Array) -> None:
    length = taps.shape[1]
    for i in range(len(first)):
        start, kind = np.int64(first[i]), np.int64(kinds[i])
        if source.shape[1] == PANEL:
            multiply_1x4(target, (i * PANEL, 0), taps, (kind * length, 0, 1), source, (start * PANEL, PANEL), length)
        else:
            total = 0.0
            for tap in range(length):
                total += taps[np.uint64(kind), tap] * source[np.uint64(start + tap), 0]
            target[i, 0] = total
