"""The past states that a forecast learns from, each seen as a new point by the blocks of time that do not hold it."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dmapdist.analysis.dynamics.forecasts.analogs import MOST_ANALOGS, Analogs, nearest, weigh
from dmapdist.analysis.dynamics.lagged import lags_of
from dmapdist.analysis.dynamics.series import open_segments
from dmapdist.analysis.dynamics.shift import pair_sums, shift_matrix, with_constant
from dmapdist.analysis.geometry.flattening import Flattening
from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.reopened.blocks_of_time import BlockSums
from dmapdist.reopened.session import Session
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.tables import Stored, Table

FOLDS = 8
_MOST_STATES, _FEWEST_STATES = 20_000, 32
_MOST_AXES = 128
_VALUES_FOR_AXES = 2**23
# Features may pass the range that they had in training by this share of it.
_EXTRAPOLATION = 0.25
# Held-out states, too, lie off their analogs' plane. Only what passes this quantile of theirs is a sign of noise.
_USUALLY_ASTRAY = 0.9


class Starts(NamedTuple):
    """States as the predictors see them."""

    analogs: Analogs
    features: Array
    """[1, coordinates, modes]."""
    astray: Array
    """(state, 1): how much further from their analogs' plane than is usual, per coordinate."""


@dataclass(frozen=True)
class Lookup:
    """What turns points into ``Starts``."""

    flattening: Flattening
    states: Array
    modes: Array
    average: int
    """The one of the analogs' averages that best gives the modes at held-out states."""
    limits: Array
    usually_astray: float

    def __call__(self, points: Array) -> Starts:
        states = self.flattening(points)
        return self.starts(states, weigh(self.states, states, nearest(self.states, states, self._count)))

    def starts(self, states: Array, analogs: Analogs) -> Starts:
        features = np.clip(_features(states, analogs, self.average, self.modes), *self.limits)
        astray = np.maximum(analogs.astray - self.usually_astray, 0) / states.shape[1]
        return Starts(analogs, with_constant(features), astray[:, None])

    @property
    def _count(self) -> int:
        return min(MOST_ANALOGS, len(self.states) // 2)


@dataclass(frozen=True)
class Library:
    lookup: Lookup
    held_out: Starts
    folds: list[slice]
    room: Array
    """How many rows follow each state in its own trajectory, up to the longest lead."""
    paths: Array
    """(state, lead from 0): the result's rows. Past a trajectory's end they go on from the end's nearest analog."""
    shifts: Array
    """The shift matrix without each fold, and last with all. These come from every pair of the result."""

    @cached_property
    def returning(self) -> Array:
        """(state, 1): each state's own share in the widest mean, taken twice."""
        widest = self.held_out.analogs.mean(MOST_ANALOGS).copy()  # the product would sort its analogs
        return widest.multiply(widest.T).sum(axis=1)[:, None]


def open_library(session: Session, steps: int) -> Handle:
    fitted, sums = session.fitted, pair_sums(session, 1)
    points, pieces = session.table("points"), session.pieces()
    stride = -(-fitted.count // int(np.clip(_VALUES_FOR_AXES // fitted.features, 4 * _MOST_AXES, _MOST_STATES)))
    spread = session.runner.map(_every, [(points, piece, stride) for piece in pieces])
    flattening = session.runner.task(_flattening, spread, fitted.period)
    tables = session.table("weight"), open_segments(session), points, session.table("eigenvector")
    share = _MOST_STATES / sums.whole[0, 0, 0]
    parts = session.runner.map(_draw, [(flattening, *tables, piece, steps, share) for piece in pieces])
    shifts = session.share(_shift_matrices(sums).reshape(FOLDS + 1, -1))
    return session.runner.task(_assemble, flattening, parts, shifts, fitted.count, steps, int(lags_of(fitted)[-1]))


def _features(states: Array, analogs: Analogs, average: int, modes: Array) -> Array:
    # A sample's own modes have seen its successor, so training, too, takes them from the analogs.
    return np.hstack([states, analogs.averages[average] @ modes])


def _every(table: Table, piece: slice, stride: int) -> Array:
    return table[piece][-piece.start % stride :: stride].copy()


def _flattening(parts: list[Array], period: Array) -> Flattening:
    return Flattening.of(np.vstack(parts), period, _MOST_AXES)


def _draw(
    flatten: Flattening, weights: Table, segments: Table, points: Stored, modes: Table,
    piece: slice, steps: int, share: float,
) -> list[Array]:  # fmt: skip
    """Of the chosen rows: their numbers, room, states and modes, and the states where their room ends."""
    rows, ahead = np.arange(piece.start, piece.stop), slice(piece.start, min(piece.stop + steps, points.shape[0]))
    numbers, own = segments[ahead][:, 0], rows - piece.start
    room = np.minimum(np.searchsorted(numbers, numbers[own], "right") - 1 - own, steps)
    # Multiples of the golden ratio spread evenly, whatever the trajectories' length.
    own = own[(room > 0) & (weights[piece][:, 0] > 0) & (rows * (5**0.5 - 1) / 2 % 1 < share)]
    seen = points[ahead]
    return [rows[own], room[own], flatten(seen[own]), modes[piece][own], flatten(seen[own + room[own]])]


def _shift_matrices(sums: BlockSums) -> Array:
    blocks = len(sums.without)
    own = sums.whole - sums.without * ((blocks - 1) / blocks)
    kept = [sums.whole - fold.sum(axis=0) for fold in np.array_split(own, FOLDS)]
    shifts = np.array([shift_matrix(part if part[0, 0, 0] > 1 else sums.whole) for part in (*kept, sums.whole)])
    for shift in shifts:
        shift[:, 1:] /= max(np.abs(np.linalg.eigvals(shift[1:, 1:])).max(), 1)
    return shifts


def _assemble(
    flattening: Flattening, parts: list[list[Array]], shifts: Stored, count: int, steps: int, window: int
) -> Library:
    rows, room, states, modes, ends = map(np.concatenate, zip(*parts, strict=True))
    if len(rows) < _FEWEST_STATES:
        raise InputError(f"A forecast needs {_FEWEST_STATES} samples that have a successor, and there are {len(rows)}.")
    size = len(rows)
    edges = np.searchsorted(rows, np.arange(FOLDS + 1) * count // FOLDS)
    if np.diff(edges).max() > size // 4:  # much of the record has no weight
        edges = np.arange(FOLDS + 1) * size // FOLDS
    folds = list(map(slice, edges[:-1], edges[1:]))
    # States just outside a fold share its delays and its future.
    margin = int(np.clip(window * size / count, size // (10 * FOLDS), size // FOLDS))
    neighbours, sequels = [], np.zeros(size, int)
    for fold in folds:
        others = np.r_[: max(fold.start - margin, 0), fold.stop + margin : size]
        find, short = partial(nearest, states[others]), fold.start + np.flatnonzero(room[fold] < steps)
        neighbours.append(others[find(states[fold], min(MOST_ANALOGS, size // 2))])
        sequels[short] = others[find(ends[short], 1)[:, 0]]
    analogs = weigh(states, states, np.vstack(neighbours))

    paths, followed, taken = [rows], np.arange(size), np.zeros(size, int)
    for _ in range(steps):
        ended = taken == room[followed]
        followed, taken = np.where(ended, sequels[followed], followed), np.where(ended, 1, taken + 1)
        paths.append(rows[followed] + taken)
    average = int(np.argmin([np.square(one @ modes - modes).sum() for one in analogs.averages]))
    limits = np.quantile(_features(states, analogs, average, modes), [0, 1], axis=0)
    limits += _EXTRAPOLATION * (limits - limits[::-1])
    lookup = Lookup(flattening, states, modes, average, limits, float(np.quantile(analogs.astray, _USUALLY_ASTRAY)))
    matrices = shifts[0 : FOLDS + 1].reshape(FOLDS + 1, modes.shape[1] + 1, -1)
    return Library(lookup, lookup.starts(states, analogs), folds, room, np.column_stack(paths), matrices)
