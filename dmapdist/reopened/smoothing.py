"""One step of the chain from any point: (Pf)(x) = K[uf](x) / (Ku)(x), for f known on the samples.

Each point takes the first way that is accurate for it: the lattice or landmarks, then tiles, then exact sums that are
rescaled so that they cannot underflow.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.lattice.bricks import Field
from dmapdist.native.periodic import wrap
from dmapdist.native.tiles.exact_rows import merge_scaled_rows, scaled_rows
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import apply_strips
from dmapdist.native.tiles.strips import find_strips
from dmapdist.native.tiles.tiling import Tiles, compact_order, make_tiles, sort_into_tiles
from dmapdist.operators.formula import Formula
from dmapdist.operators.samples import Smoothed
from dmapdist.reopened.on_landmarks import OnLandmarks
from dmapdist.reopened.on_lattice import Covering, OnLattice
from dmapdist.reopened.session import Session
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.tables import Table, split_columns, waves

# What a lone sample contributes at three kernel widths.
_FEWEST_NEIGHBOURS = math.exp(-4.5)
# Sorting the samples costs about as much as this many unsorted queries.
_FEW_QUERIES = 100
_LINKED_ROWS = 2048
_MOMENTS_AT_ONCE = 32
# Below this many, the most exact way costs too little to be worth avoiding.
_MANY_SAMPLES = 50_000


class _Source(NamedTuple):
    """The samples with weight in one piece."""

    tiles: Tiles
    mass: Array
    values: Array
    """The first column is 1/mass, which counts neighbours."""


def tile_kernel(session: Session, accuracy: float) -> Gaussian:
    """Exact to ``accuracy`` wherever a point has a tenth of a neighbour. Small fits can afford float64."""
    fitted = session.fitted
    single = fitted.count >= _MANY_SAMPLES and accuracy >= 1e-6
    floor = accuracy / (10 * fitted.count)
    return Gaussian(fitted.epsilon, fitted.period, floor, accuracy if single else min(accuracy, 1e-10))


class Smoother:
    """P times ``values``, and with ``slopes`` its gradient, to a relative ``accuracy``.

    A radial ``formula`` replaces the Gaussian in the tiles. Beyond its cut-off, the Gaussian still extrapolates.
    """

    def __init__(
        self,
        session: Session,
        lattice: OnLattice | None,
        formula: Formula | None,
        values: Table,
        width: int,
        accuracy: float,
        slopes: bool,
        landmarks: Handle = None,
    ) -> None:
        self._landmarks = landmarks
        self._session, self._values, self._width, self._slopes = session, values, width, slopes
        self._kernel, self._accuracy = tile_kernel(session, accuracy), accuracy
        self._covering = lattice and lattice.covering
        self._field = lattice and session.runner.task(
            _make_field, lattice.covering, lattice.measure(values, width), slopes
        )
        self._formula = formula
        self._kept: list[Handle] = []

    def at(self, queries: Table, pieces: list[slice]) -> Iterator[list[tuple[slice, Handle]]]:
        """A ``Smoothed`` for each piece, a few pieces at a time."""
        runner = self._session.runner
        shape = (self._width, 1 + len(self._kernel.period)) if self._slopes else (self._width,)
        for wave in waves(pieces, runner.threads):
            shared = queries, shape, self._kernel.period, self._covering, self._field, self._landmarks
            states = runner.map(_start, [(piece, *shared) for piece in wave])
            for exact in (False, True):
                counts = runner.gather(runner.map(_count_waiting, [(state,) for state in states]))
                sort = self._session.fitted.count < _MANY_SAMPLES or sum(counts) > _FEW_QUERIES or bool(self._formula)
                # Moments mean nothing on a periodic axis, so there slopes need the exact sums.
                if any(counts) and (exact or (sort and not (self._slopes and self._kernel.period.any()))):
                    states = self._advance(states, np.flatnonzero(counts).tolist(), exact, sort)
            yield list(zip(wave, states, strict=True))

    def _advance(self, states: list[Handle], waiting: list[int], exact: bool, sort: bool) -> list[Handle]:
        runner = self._session.runner
        method: Callable[..., tuple[Array, Array] | None] = _exact_sums if exact else _tile_sums
        if self._formula and not exact:
            method = partial(_formula_sums, self._formula)
        queries = runner.map(_waiting_points, [(states[number],) for number in waiting], waiting)
        totals: list[list[Handle]] = [[] for _ in waiting]
        total_mass = 0.0
        for sources in self._sources(sort):
            calls = [(self._kernel, points, source, self._slopes) for points in queries for source in sources]
            homes = [number + offset for number in waiting for offset in range(len(sources))]
            parts = waves(runner.map(method, calls, homes), len(sources))
            merged = runner.map(_merge, [(old + new,) for old, new in zip(totals, parts, strict=True)], waiting)
            totals = [[total] for total in merged]
            total_mass += sum(runner.gather(runner.map(_total_mass, [(source,) for source in sources])))
        # Dropped entries add up to at most floor × the total mass.
        least = -np.inf if exact else self._kernel.floor * total_mass / self._accuracy
        fills = [(states[number], total, least) for number, (total,) in zip(waiting, totals, strict=True)]
        advanced = dict(zip(waiting, runner.map(_fill_in, fills, waiting), strict=True))
        return [advanced.get(number, state) for number, state in enumerate(states)]

    def _sources(self, sort: bool) -> Iterator[list[Handle]]:
        """They are kept for the next queries if they fit, and otherwise read again."""
        session, runner, fitted = self._session, self._session.runner, self._session.fitted
        if self._kept:
            yield from waves(self._kept, runner.threads)
            return
        keep = sort and 8 * fitted.count * (fitted.features + self._width + 2) < runner.memory * runner.workers / 4
        shared = session.table("points"), session.mass, self._values, self._kernel.period, sort
        for wave in waves(session.pieces(self._width, at_least=1), runner.threads):
            sources = runner.map(_load_source, [(piece, *shared) for piece in wave])
            self._kept += sources if keep else []
            yield sources


def ratios(sums: Array, shape: tuple[int, ...]) -> Array:
    """From sums of [1, values] and, where ``shape`` has a second axis, their derivatives."""
    count = math.prod(shape[1:])
    groups = sums[:, : (shape[0] + 1) * count].reshape(len(sums), count, shape[0] + 1)
    means = groups[:, 0, 1:] / groups[:, 0, :1]
    if len(shape) == 1:
        return means
    jets = (groups[:, :, 1:] - means[:, None] * groups[:, :, :1]) / groups[:, :1, :1]
    jets[:, 0] = means
    return jets.transpose(0, 2, 1)


def _make_field(covering: Covering, measure: Array, slopes: bool) -> Field:
    grid = covering.grid
    on_sites = grid.factor.to_sites(np.hstack([grid.weights, measure]))
    columns = [grid.factor.to_nodes(on_sites)]
    columns += [grid.factor.slope_at_nodes(on_sites, axis) for axis in range(slopes * len(grid.resolution.axes))]
    return grid.field(np.hstack(columns))


def _start(
    piece: slice,
    queries: Table,
    shape: tuple[int, ...],
    period: Array,
    covering: Covering | None,
    field: Field,
    landmarks: OnLandmarks | None,
) -> Smoothed:
    points = queries[piece]
    values, waiting = np.zeros((len(points), *shape)), np.ones(len(points), bool)
    if covering:
        rows, sums = covering.read(field, points)
        axes, waiting[rows] = np.append(0, np.add(covering.grid.resolution.axes, 1)), False
        done = ratios(sums, (shape[0], len(axes))[: len(shape)])
        if done.shape == values.shape:
            values = done
        else:
            values[np.ix_(rows, np.arange(shape[0]), axes) if len(shape) > 1 else rows] = done
    rows = np.flatnonzero(waiting)
    points = wrap(points[rows], period)
    order = compact_order(points)
    rows, points = rows[order], points[order]
    if landmarks and len(rows):
        near, modes = landmarks.modes(points)
        values[rows[near]], rows, points = modes, rows[~near], points[~near]
    return Smoothed(values, np.zeros(len(values), bool), rows, points)


def _count_waiting(state: Smoothed) -> int:
    return len(state.waiting)


def _waiting_points(state: Smoothed) -> Array:
    return state.points


def _load_source(piece: slice, points: Table, mass: Table, values: Table, period: Array, sort: bool) -> _Source:
    amounts = mass[piece][:, 0]
    rows = np.flatnonzero(amounts)
    places = wrap(points[piece][rows], period)
    order, tiles = sort_into_tiles(places) if sort else (slice(None), make_tiles(places))
    rows = rows[order]
    return _Source(tiles, amounts[rows], np.column_stack([1 / amounts[rows], values[piece][rows]]))


def _total_mass(source: _Source) -> float:
    return float(source.mass.sum())


def _tile_sums(kernel: Gaussian, queries: Array, source: _Source, slopes: bool) -> tuple[Array, Array] | None:
    if not len(source.mass):
        return None
    tiles, columns = make_tiles(queries), np.column_stack([source.mass, source.mass[:, None] * source.values])
    kernel = kernel._replace(precision=1e-13) if slopes else kernel
    strips, points = find_strips(kernel, tiles, source.tiles), source.tiles.points

    def product(block: Array) -> Array:
        scales = np.abs(block).max(axis=0).clip(1e-300)  # float32 holds only a narrow range
        return apply_strips(kernel, tiles, points, strips, None, block / scales)[0] * scales

    sums = [product(columns)]
    if slopes:
        # ∇g = (x_j − x) g / ε, so the derivatives are first moments. Taken about a sample, they lose few digits.
        centre = points[len(points) // 2]
        for axes in split_columns(len(centre), _MOMENTS_AT_ONCE / columns.shape[1]):
            moments = product(
                ((points[:, axes] - centre[axes])[:, :, None] * columns[:, None]).reshape(len(points), -1)
            )
            moments -= ((queries[:, axes] - centre[axes])[:, :, None] * sums[0][:, None]).reshape(len(queries), -1)
            sums.append(moments / kernel.epsilon)
    return np.zeros(len(queries)), np.hstack(sums)


def _formula_sums(
    formula: Formula, kernel: Gaussian, queries: Array, source: _Source, _slopes: bool
) -> tuple[Array, Array] | None:
    if not len(source.mass):
        return None
    columns, sums = np.column_stack([source.mass, source.mass[:, None] * source.values]), []
    widths = np.full((max(len(columns), _LINKED_ROWS), 1), math.sqrt(kernel.epsilon))
    for start in range(0, len(queries), _LINKED_ROWS):
        some = queries[start : start + _LINKED_ROWS]
        sums.append(formula.links(make_tiles(some), widths[: len(some)], source.tiles, widths) @ columns)
    return np.zeros(len(queries)), np.concatenate(sums)


def _exact_sums(kernel: Gaussian, queries: Array, source: _Source, slopes: bool) -> tuple[Array, Array] | None:
    return scaled_rows(kernel, queries, *source, slopes) if len(source.mass) else None


def _merge(parts: list[tuple[Array, Array] | None]) -> tuple[Array, Array] | None:
    found = [part for part in parts if part is not None]
    return merge_scaled_rows(found) if len(found) > 1 else next(iter(found), None)


def _fill_in(state: Smoothed, total: tuple[Array, Array], least: float) -> Smoothed:
    shift, sums = total
    done = sums[:, 0] > least
    values, isolated, rows = state.values.copy(), state.isolated.copy(), state.waiting[done]
    values[rows] = ratios(sums[done], (values.shape[1] + 1, *values.shape[2:]))[:, 1:]
    isolated[rows] = np.exp(shift[done]) * sums[done, 1] < _FEWEST_NEIGHBOURS
    return Smoothed(values, isolated, state.waiting[~done], state.points[~done])
