"""Spread samples onto a sparse lattice and interpolate back, with six-point Lagrange weights per axis.

Only *bricks* of cells that hold samples exist, found through a hash table, so no bounding box is needed
and far samples cost a brick each. Data with fewer than three axes is handled as three, the leading ones
being one node thick.
"""

import math
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import helper, jit
from dmapdist.native.simd import add_outer_2, aligned, multiply_1x1, sum_rows_6

ORDER = 6
BEHIND = 2
"""A sample's stencil starts this many nodes before its cell."""
_BRICK_BITS = {1: 8, 2: 5, 3: 3}
# Past this many cells from the origin, distinct floats are far apart, and a logarithm keeps them so.
_FARTHEST = 2.0**58


class Lattice(NamedTuple):
    spacing: float
    axes: tuple[int, ...]
    """The features that it spans; at most three."""
    period: tuple[float, ...]
    """Of those features."""

    @property
    def bits(self) -> Array:
        """Per axis, the log₂ of a brick's side in cells."""
        return np.pad(np.full(len(self.axes), _BRICK_BITS[len(self.axes)]), (3 - len(self.axes), 0))

    @property
    def brick_shape(self) -> tuple[int, ...]:
        """The nodes that a brick's samples can touch."""
        return tuple(int(2**bits + ORDER - 1) if bits else 1 for bits in self.bits)


class Bricks(NamedTuple):
    """A signed measure on the nodes. Neighbouring bricks overlap, and their values add."""

    keys: Array
    weights: Array
    occupied: Array
    """Marks the first node of each sample's stencil."""
    heaviest: Array
    """The largest sample weight in each brick."""


class Field(NamedTuple):
    """Values on the nodes, which can be interpolated wherever a sample was spread."""

    lattice: Lattice
    keys: Array
    slots: Array
    """(brick, local node): the row of ``values``. Neighbours along the last axis have consecutive rows."""
    values: Array
    """(node, column), with a multiple of four columns."""

    def at(self, points: Array, chosen_bricks: Array | None = None) -> tuple[Array, Array]:
        """The rows of ``points`` that lie in the chosen bricks, by default all, and the values there."""
        keys, local, fractions = _locate(self.lattice, points)
        bricks = label_rows(keys, known=self.keys)[0]
        if bricks.max(initial=0) >= len(self.keys):
            raise LookupError("A point lies outside the lattice.")
        rows = np.arange(len(points))
        if chosen_bricks is not None:
            rows = np.flatnonzero(chosen_bricks[bricks])
            bricks, local, fractions = bricks[rows], local[rows], fractions[rows]
        return rows, self._interpolated(bricks, local, fractions)

    def where_known(self, points: Array, occupied: Array) -> tuple[Array, Array]:
        """The rows of any ``points`` that lie in occupied cells, and the values there."""
        keys, local, fractions = _locate(self.lattice, points)
        bricks = label_rows(keys, known=self.keys)[0]
        known = (bricks < len(self.keys)) & occupied[np.minimum(bricks, len(self.keys) - 1), local]
        rows = np.flatnonzero(known)
        if len(rows) < len(points):
            bricks, local, fractions = bricks[rows], local[rows], fractions[rows]
        return rows, self._interpolated(bricks, local, fractions)

    def deposit(self, points: Array, amounts: Array) -> None:
        """The transpose of ``at``: add each point's row of ``amounts`` to the nodes around it."""
        keys, local, fractions = _locate(self.lattice, points)
        bricks, amounts = label_rows(keys, known=self.keys)[0], np.ascontiguousarray(amounts)
        _deposit(
            self._order(bricks), bricks, local, fractions, *self.lattice.brick_shape, self.slots, amounts, self.values
        )

    def _interpolated(self, bricks: Array, local: Array, fractions: Array) -> Array:
        order, result = self._order(bricks), aligned((len(bricks), self.values.shape[1]), make=np.empty)
        _interpolate(order, bricks, local, fractions, *self.lattice.brick_shape, self.slots, self.values, result)
        return result

    def _order(self, bricks: Array) -> Array:
        """Visiting a brick at a time keeps its nodes in cache."""
        if self.values.nbytes < 2**19:
            return np.arange(len(bricks))
        return np.argsort(bricks.astype(np.min_scalar_type(len(self.keys))), kind="stable")


def make_field(lattice: Lattice, keys: Array, slots: Array, values: Array) -> Field:
    padded = aligned((len(values), values.shape[1] + -values.shape[1] % 4))
    padded[:, : values.shape[1]] = values
    return Field(lattice, keys, slots, padded)


def spread(lattice: Lattice, points: Array, weights: Array, onto: Bricks | None, most_bricks: float) -> Bricks | None:
    """Add weighted points to ``onto``, which is used up. None if that takes more than ``most_bricks``."""
    keys, local, fractions = _locate(lattice, points)
    labels, keys = label_rows(keys, known=None if onto is None else onto.keys)
    if len(keys) > most_bricks:
        return None
    bricks = _grown(onto, keys, math.prod(lattice.brick_shape))
    _spread(labels, local, fractions, weights, *lattice.brick_shape, *bricks[1:])
    return bricks


def merge(parts: list[Bricks]) -> Bricks:
    """The sum, with its bricks in lexicographic order."""
    keys = label_rows(np.concatenate([part.keys for part in parts]))[1]
    total = _grown(None, keys[np.lexsort(keys.T[::-1])], parts[0].occupied.shape[1])
    for part in parts:
        where = label_rows(part.keys, known=total.keys)[0]
        total.weights[where] += part.weights
        total.occupied[where] |= part.occupied
        total.heaviest[where] = np.maximum(total.heaviest[where], part.heaviest)
    return total


def widen(lattice: Lattice, bricks: Bricks, margin: int) -> Bricks:
    """The same measure, with every cell within ``margin`` cells of an occupied one occupied too."""
    inner = (slice(None), *(slice(2**bits) for bits in lattice.bits))
    keys, cells = bricks.keys, bricks.occupied.reshape(-1, *lattice.brick_shape)[inner]
    for axis in range(3 - len(lattice.axes), 3):
        along = np.moveaxis(cells, axis + 1, 1)
        side, step = along.shape[1], np.eye(3, dtype=np.int64)[axis]
        grown = np.zeros((len(keys), 3 * side, *along.shape[2:]), bool)
        for start in range(side - min(margin, side), side + min(margin, side) + 1):
            grown[:, start : start + side] |= along
        thirds = np.split(grown, 3, axis=1)
        used = [third.any(axis=(1, 2, 3)) for third in thirds]
        targets = [keys[rows] + shift * step for shift, rows in enumerate(used, -1)]
        keys = label_rows(np.concatenate(targets), known=keys)[1]
        along = np.zeros((len(keys), *along.shape[1:]), bool)
        for third, rows, target in zip(thirds, used, targets, strict=True):
            along[label_rows(target, known=keys)[0]] |= third[rows]
        cells = np.moveaxis(along, 1, axis + 1)
    wider = _grown(bricks, keys, bricks.occupied.shape[1])
    wider = wider._replace(occupied=np.zeros_like(wider.occupied))
    wider.occupied.reshape(-1, *lattice.brick_shape)[inner] = cells
    return wider


def touched_nodes(lattice: Lattice, occupied: Array) -> Array:
    """(brick, *brick_shape): the nodes in some sample's stencil."""
    touched = occupied.reshape(-1, *lattice.brick_shape).copy()
    for axis in range(4 - len(lattice.axes), 4):
        along = np.moveaxis(touched, axis, 0)
        for step in (1, 2, 2):
            along[step:] |= along[:-step]
    return touched


def lagrange_weights(fractions: Array) -> Array:
    """(point, ORDER): the weights of the nodes around points that lie this far into their cells."""
    weights = np.empty((len(fractions), ORDER))
    _lagrange_rows(fractions, weights)
    return weights


def label_rows(rows: Array, known: Array | None = None) -> tuple[Array, Array]:
    """Number the distinct rows of three integers in order of appearance, after the distinct ``known`` ones."""
    known = rows[:0] if known is None else known
    labels, capacity = np.empty(len(rows), np.int32), max(2 * len(known), min(len(rows) + 1, 4096))
    while True:
        distinct = np.empty((capacity, 3), np.int64)
        table = np.full(4 * 2 ** capacity.bit_length(), -1, np.int32)
        _label(np.ascontiguousarray(known), np.empty(len(known), np.int32), table, distinct, 0)
        count = _label(np.ascontiguousarray(rows), labels, table, distinct, len(known))
        if count >= 0:
            return labels, distinct[:count].copy()
        capacity = min(16 * capacity, len(rows) + len(known))


def _locate(lattice: Lattice, points: Array) -> tuple[Array, Array, Array]:
    """Each point's brick, the first node of its stencil there, and its place in its cell."""
    count = len(points)
    keys, local = np.zeros((count, 3), np.int64), np.empty(count, np.int32)
    fractions, bits = np.empty((count, len(lattice.axes))), _BRICK_BITS[len(lattice.axes)]
    _find_cells(
        np.require(points, np.float64, ["C", "W"]), np.array(lattice.axes), np.array(lattice.period),
        1 / lattice.spacing, bits, keys, local, fractions,
    )  # fmt: skip
    return keys, local, fractions


def _grown(bricks: Bricks | None, keys: Array, nodes: int) -> Bricks:
    if bricks is not None and len(bricks.keys) == len(keys):
        return bricks
    # Rows are updated eight nodes at a time, so the last stencil needs two spare.
    grown = Bricks(keys, np.zeros((len(keys), nodes + 2)), np.zeros((len(keys), nodes), bool), np.zeros(len(keys)))
    for new, old in zip(grown[1:], bricks[1:] if bricks else (), strict=False):
        new[: len(old)] = old
    return grown


@jit
def _label(rows: Array, labels: Array, table: Array, distinct: Array, count: int) -> int:
    mask = len(table) - 1
    for row in range(len(rows)):
        a, b, c = rows[row, 0], rows[row, 1], rows[row, 2]
        mixed = (a * 0x2545F4914F6CDD1D + b * 0x5851F42D4C957F2D + c) * 0x61C8864680B583EB
        slot = ((mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D >> 32) & mask
        while True:
            label = table[slot]
            if label < 0:
                if count == len(distinct):
                    return -1
                distinct[count, 0], distinct[count, 1], distinct[count, 2] = a, b, c
                table[slot] = label = count
                count += 1
                break
            if distinct[label, 2] == c and distinct[label, 1] == b and distinct[label, 0] == a:
                break
            slot = (slot + 1) & mask
        labels[row] = label
    return count


@jit
def _find_cells(
    points: Array, axes: Array, period: Array, scale: float, bits: int, keys: Array, local: Array, fractions: Array
) -> None:
    for row in range(len(points)):
        first = 0
        for axis in range(len(axes)):
            position = points[row, axes[axis]]
            if period[axis] > 0 and not -period[axis] <= position <= period[axis]:
                position %= period[axis]
            position = scale * (position + period[axis] * (position < 0))
            if abs(position) > _FARTHEST:
                position = math.copysign(_FARTHEST + math.log2(abs(position) / _FARTHEST) * 2.0**52, position)
            floor = np.floor(position)
            cell = int(floor)
            keys[row, 3 - len(axes) + axis] = cell >> bits
            first = first * ((1 << bits) + ORDER - 1) + (cell & ((1 << bits) - 1))
            fractions[row, axis] = position - floor
        local[row] = first


@helper
def _lagrange(t: float, weights: Array, row: int) -> None:
    outer, middle, inner = (t + 2) * (t - 3), (t + 1) * (t - 2), t * (t - 1)
    weights[row, 0] = middle * inner * (t - 3) * (-1 / 120)
    weights[row, 1] = outer * inner * (t - 2) * (1 / 24)
    weights[row, 2] = outer * middle * (t - 1) * (-1 / 12)
    weights[row, 3] = outer * middle * t * (1 / 12)
    weights[row, 4] = outer * inner * (t + 1) * (-1 / 24)
    weights[row, 5] = middle * inner * (t + 2) * (1 / 120)


@jit
def _lagrange_rows(fractions: Array, weights: Array) -> None:
    for row in range(len(fractions)):
        _lagrange(fractions[row], weights, row)


_BATCH = 32


@helper
def _stencils(fractions: Array, rows: Array, start: int, stop: int, weights: Array) -> None:
    """Weights for a batch, three rows to a sample. Made ahead, they are in cache when read as vectors."""
    axes = fractions.shape[1]
    for i in range(start, stop):
        row = rows[i] if len(rows) else i
        for axis in range(axes):
            _lagrange(fractions[row, axis], weights, 3 * (i - start) + 3 - axes + axis)


@helper
def _unit_stencils() -> Array:
    weights = np.zeros((3 * _BATCH, 8))
    for row in range(len(weights)):
        weights[row, 0] = 1.0
    return weights


@jit
def _spread(
    bricks: Array, local: Array, fractions: Array, weights: Array, depth: int, height: int, width: int,
    nodes: Array, occupied: Array, heaviest: Array,
) -> None:  # fmt: skip
    stencils, scaled, no_order = _unit_stencils(), np.empty(ORDER), np.empty(0, np.int64)
    planes, lines = min(depth, ORDER), min(height, ORDER)
    for start in range(0, len(bricks), _BATCH):
        stop = min(start + _BATCH, len(bricks))
        _stencils(fractions, no_order, start, stop, stencils)
        for row in range(start, stop):
            brick, at = bricks[row], 3 * (row - start)
            occupied[brick, local[row]] = True
            heaviest[brick] = max(heaviest[brick], weights[row])
            for plane in range(planes):
                for line in range(lines):
                    scaled[line] = weights[row] * stencils[at, plane] * stencils[at + 1, line]
                first = brick * nodes.shape[1] + local[row] + plane * height * width
                add_outer_2(nodes, (first, width), scaled, (0, 1), stencils, (8 * (at + 2), 0), lines)


@jit
def _interpolate(
    order: Array, bricks: Array, local: Array, fractions: Array, depth: int, height: int, width: int,
    slots: Array, values: Array, result: Array,
) -> None:  # fmt: skip
    columns, planes, lines = values.shape[1], min(depth, ORDER), min(height, ORDER)
    stencils, last_axis = _unit_stencils(), np.empty(ORDER * columns)
    products, starts, firsts = np.empty(ORDER**2), np.empty(ORDER**2, np.int32), np.empty(_BATCH, np.int64)
    flat = slots.reshape(slots.size)
    for start in range(0, len(order), _BATCH):
        stop = min(start + _BATCH, len(order))
        for i in range(start, stop):
            firsts[i - start] = np.int64(bricks[order[i]]) * slots.shape[1] + local[order[i]]
        _stencils(fractions, order, start, stop, stencils)
        for i in range(start, stop):
            at = 3 * (i - start)
            for plane in range(planes):
                for line in range(lines):
                    products[plane * lines + line] = stencils[at, plane] * stencils[at + 1, line]
                    starts[plane * lines + line] = flat[firsts[i - start] + (plane * height + line) * width]
            # A stencil's six nodes along the last axis are one long row of memory.
            for j in range(0, ORDER * columns, 24):
                sum_rows_6(last_axis, (j, 0), products, starts, (0, 1), values, (j, columns), planes * lines)
            for j in range(0, columns, 4):
                place = (order[i] * columns + j, 0)
                multiply_1x1(result, place, stencils, (8 * (at + 2), 0, 1), last_axis, (j, columns), ORDER)


@jit
def _deposit(
    order: Array, bricks: Array, local: Array, fractions: Array, depth: int, height: int, width: int,
    slots: Array, amounts: Array, values: Array,
) -> None:  # fmt: skip
    columns, stencils, flat = values.shape[1], _unit_stencils(), values.reshape(values.size)
    last_axis = np.empty(ORDER * columns)
    for start in range(0, len(order), _BATCH):
        stop = min(start + _BATCH, len(order))
        _stencils(fractions, order, start, stop, stencils)
        for i in range(start, stop):
            row, at = order[i], 3 * (i - start)
            for tap in range(ORDER):
                for j in range(columns):
                    last_axis[tap * columns + j] = stencils[at + 2, tap] * amounts[row, j]
            for plane in range(min(depth, ORDER)):
                for line in range(min(height, ORDER)):
                    first = np.uint64(
                        np.int64(slots[bricks[row], local[row] + (plane * height + line) * width]) * columns
                    )
                    factor = stencils[at, plane] * stencils[at + 1, line]
                    for j in range(ORDER * columns):
                        flat[first + np.uint64(j)] += factor * last_axis[j]
