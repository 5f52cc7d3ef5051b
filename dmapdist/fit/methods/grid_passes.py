"""The grid method's passes over the input, a task per piece or run of pieces."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.fit.error_bars import summarise
from dmapdist.fit.fitting import Evidence, Fitting
from dmapdist.fit.methods.grid_solve import FIRST_MODE, K1, KU, PROXIMITY
from dmapdist.fit.strays import Suspects
from dmapdist.fit.survey import given_weights, normalised
from dmapdist.inputs.points import Points
from dmapdist.native.blockwise import scale_both_ways
from dmapdist.native.lattice.bricks import Bricks, Field, Lattice, merge, spread
from dmapdist.native.periodic import wrap
from dmapdist.native.tiles.exact_rows import nearby_rows, scaled_rows
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import make_tiles, sort_into_tiles
from dmapdist.operators.grid import Resolution
from dmapdist.progress import stage
from dmapdist.runtime.runner import Handle, Runner
from dmapdist.runtime.tables import runs_of
from dmapdist.solvers.influence import terms_from

# A sample further than about 2.5 √ε from all weight sees only the kernel's steep tail, which the grid blurs.
_LEAST_PROXIMITY = 0.04
_PARTS_PER_MERGE = 4
_BATCH = 2**14


@dataclass(frozen=True)
class Spreader:
    """Accumulates pieces of the input on a lattice. Its total is None once the bricks outgrow the memory."""

    lattice: Lattice
    memory: float
    """A worker's whole budget."""

    @property
    def most_bricks(self) -> float:
        return self.memory / 8 / (9 * math.prod(self.lattice.brick_shape))

    def add(self, total: Bricks | None, values: Array, weights: Array) -> Bricks | None:
        return spread(self.lattice, values, weights, total, self.most_bricks)

    def add_pieces(self, points: Points, pieces: list[slice]) -> Bricks | None:
        total = None
        for piece in pieces:
            if (total := self.add(total, *points.read(piece))) is None:
                break
        return total

    def reduce(self, runner: Runner, parts: list[Handle]) -> Handle:
        while True:
            starts = range(0, len(parts), _PARTS_PER_MERGE)
            parts = runner.map(_merge, [(parts[start : start + _PARTS_PER_MERGE],) for start in starts], starts)
            if len(parts) == 1:
                return parts[0]


def spread_input(fitting: Fitting, resolution: Resolution) -> Handle:
    """The job's samples on the lattice, which takes a pass unless the survey has done it."""
    spreader = Spreader(resolution.lattice, fitting.runner.memory)
    parts = fitting.survey.take_totals(spreader)
    with stage("spread"):
        if parts is None:
            calls = [(fitting.points, run) for run in runs_of(fitting.pieces, fitting.runner.threads)]
            parts = fitting.runner.map(spreader.add_pieces, calls)
        return spreader.reduce(fitting.runner, parts)


class Reading(NamedTuple):
    """How to read the samples' variables off a field."""

    alpha: float | None
    total_weight: float
    partition_function: float
    factors: Array
    """Per mode; empty for a field without modes."""
    first_mode: int = FIRST_MODE

    def scalings(self, sums: Array) -> tuple[Array, Array]:
        """u and v. They mean nothing at far samples."""
        v = 1 / np.maximum(sums[:, KU], 1e-100)
        return v if self.alpha is None else np.maximum(sums[:, K1], 1e-60) ** -self.alpha, v

    def vectors(self, sums: Array, v: Array, out: Array | None = None) -> Array:
        out = np.empty((len(sums), len(self.factors))) if out is None else out
        scale_both_ways(sums, self.first_mode, v, self.factors, out)
        return out


class Exceptions(NamedTuple):
    """Samples whose values are not read off the field: the strays, and those without weight that it does not reach."""

    rows: Array
    scaling: Array
    eigenvector: Array

    def within(self, piece: slice) -> "Exceptions":
        return Exceptions(*(field[(self.rows >= piece.start) & (self.rows < piece.stop)] for field in self))


def find_suspects(
    points: Points, piece: slice, field: Field, bricks: Array, reading: Reading, thinness: float, most: int
) -> Suspects:
    values, given = points.read(piece)
    index, sums = field.at(values, bricks)
    weights, (u, v) = normalised(given[index], reading.total_weight), reading.scalings(sums)
    suspects = Suspects.among(piece.start + index, weights[:, None], u[:, None], v[:, None], thinness, most)
    return suspects._replace(points=values[index[suspects.points]].astype(float))


def find_far(points: Points, piece: slice, field: Field, reading: Reading) -> tuple[Array, Array]:
    values, given = points.read(piece)
    index = np.flatnonzero(normalised(given, reading.total_weight) == 0)
    index = index[field.at(values[index])[1][:, PROXIMITY] < _LEAST_PROXIMITY]
    return piece.start + index, values[index].astype(float)


def sum_far(
    points: Points, piece: slice, strays: Exceptions, field: Field, reading: Reading, kernel: Gaussian, queries: Array
) -> tuple[Array, Array]:
    """This piece's part of the exact sums of [Ku, K1, K(uφ)] at the queries. A stray of infinite u is left out."""
    values, given = points.read(piece)
    rows = _read_off(piece, values, given, field, reading, strays)
    mass = rows["weight"] * np.nan_to_num(rows["scaling"], posinf=0)
    columns = np.column_stack([1 / rows["scaling"], rows["eigenvector"]])
    wrapped = wrap(values, kernel.period)
    # Sorting costs about as much as a hundred unsorted queries.
    order, tiles = sort_into_tiles(wrapped) if len(queries) > 100 else (slice(None), make_tiles(wrapped))
    return scaled_rows(kernel, queries, tiles, mass[order], columns[order])


class Sampling(NamedTuple):
    """What a piece needs for its part in the error bars."""

    starts: Array
    given: tuple[Points, float] | None
    """Before a target changed the weights: the points, and their total weight."""


def make_rows(
    piece: slice, values: Array, given: Array, field: Field, reading: Reading, exceptions: Exceptions,
    kernel: Gaussian, audited: tuple[Array, Array], influence: Field | None, sampling: Sampling,
) -> tuple[Rows, Evidence]:  # fmt: skip
    rows = _read_off(piece, values, given, field, reading, exceptions)
    weights, scaling, vectors = rows["weight"], rows["scaling"], rows["eigenvector"]
    exact_rows = nearby_rows(kernel, *audited, values, weights * scaling, vectors)
    if influence is None:
        return rows, Evidence(exact_rows)

    def terms(some: slice) -> Array:
        earlier = given_weights(*sampling.given, piece)[some] if sampling.given else None
        columns = influence.at(values[some])[1][:, : vectors.shape[1] * (2 if sampling.given else 1)]
        return terms_from(columns, weights[some, None], earlier)

    return rows, Evidence(exact_rows, summarise(piece, sampling.starts, weights, vectors, terms))


def empty_rows(n_modes: int) -> Rows:
    scalars = dict.fromkeys(("weight", "scaling", "stationary"), np.empty(0))
    return {**scalars, "eigenvector": np.empty((0, n_modes))}


def _read_off(
    piece: slice, values: Array, given: Array, field: Field, reading: Reading, exceptions: Exceptions
) -> Rows:
    rows = {
        name: np.empty((len(values), *empty.shape[1:]), empty.dtype)
        for name, empty in empty_rows(len(reading.factors)).items()
    }
    rows["weight"] = weights = normalised(given, reading.total_weight)
    # Batches that stay in cache, but long enough to visit each node's neighbourhood more than once.
    step = max(_BATCH, len(field.values) // 2)
    for start in range(0, len(values), step):
        batch = slice(start, start + step)
        sums = field.at(values[batch])[1]
        u, v = reading.scalings(sums)
        rows["scaling"][batch] = u
        rows["stationary"][batch] = weights[batch] * (
            1 if reading.alpha is None else u / (v * reading.partition_function)
        )
        reading.vectors(sums, v, rows["eigenvector"][batch])
    places = exceptions.rows - piece.start
    rows["scaling"][places], rows["eigenvector"][places] = exceptions.scaling, exceptions.eigenvector
    return rows


def _merge(parts: list[Bricks | None]) -> Bricks | None:
    whole = [part for part in parts if part is not None]
    return merge(whole) if len(whole) == len(parts) else None
