"""Find where the kernel is not negligible. A *strip* is one tile of rows against the runs of columns in its reach."""

from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import jit
from dmapdist.native.periodic import any_positive, wrapped_distance
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.tiling import TILE, Tiles


class Strips(NamedTuple):
    """Which columns each tile of rows meets, and the entries of the strips that are kept."""

    tiles: Array
    pointers: Array
    """Strip ``s`` has the runs ``pointers[s]`` to ``pointers[s + 1]``."""
    runs: Array
    """(start, stop) of columns."""
    diagonal: bool
    """Rows and columns are the same points, and the strips cover the upper triangle."""
    kept: Array
    """The leading strips' entries: a line of ``TILE`` for each of their columns."""

    @property
    def lines(self) -> int:
        return int((self.runs[:, 1] - self.runs[:, 0]).sum(dtype=np.int64))

    @property
    def starts(self) -> Array:
        """The first line of each strip, then the number of lines."""
        return np.append(0, np.cumsum(self.runs[:, 1] - self.runs[:, 0], dtype=np.int64))[self.pointers]

    def starting_in(self, lines: slice) -> "Strips":
        """The strips whose first line is among these. Only ``runs`` stays whole."""
        if lines.start == 0 and lines.stop >= self.lines:
            return self
        starts = self.starts
        first, last = np.searchsorted(starts, [lines.start, lines.stop])
        tiles, pointers = self.tiles[first:last], self.pointers[first : last + 1]
        return self._replace(tiles=tiles, pointers=pointers, kept=self.kept[starts[first] :])


def find_strips(
    kernel: Gaussian, rows: Tiles, columns: Tiles | None, tiles: Array | None = None, first_column_tile: int = 0
) -> Strips:
    """List the columns within reach of each tile of rows. Without ``columns``, list the upper triangle."""
    tiles = np.arange(len(rows.radii)) if tiles is None else tiles
    pointers = np.zeros(len(tiles) + 1, np.int64)
    runs = np.empty((64 * len(tiles) + 64, 2), np.int32)
    while True:
        total = _list_runs(
            *rows, *(columns or rows), tiles, first_column_tile, columns is None,
            kernel.period, kernel.reach, pointers, runs,
        )  # fmt: skip
        if total <= len(runs):
            break
        runs = np.empty((total, 2), np.int32)
    used = np.diff(pointers) > 0
    pointers = np.append(pointers[:-1][used], total)
    return Strips(tiles[used], pointers, runs[:total].copy(), columns is None, np.empty((0, TILE), kernel.dtype))


def strip_columns(strips: Strips) -> Array:
    """The column of every line of every strip."""
    lengths = strips.runs[:, 1] - strips.runs[:, 0]
    return np.repeat(strips.runs[:, 0] - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


@jit
def _list_runs(
    rows: Array, centres: Array, radii: Array, columns: Array, column_centres: Array, column_radii: Array,
    tiles: Array, first_column_tile: int, diagonal: bool, period: Array, reach: float, pointers: Array, runs: Array,
) -> int:  # fmt: skip
    """Count the runs, and write as many as ``runs`` has room for."""
    periodic = any_positive(period)
    total = 0
    for strip in range(len(tiles)):
        tile = tiles[strip]
        limit, last_stop = (radii[tile] + reach) * (1 + 1e-12), -1
        for other in range(tile if diagonal else first_column_tile, len(column_radii)):
            apart = wrapped_distance(centres, tile, column_centres, other, period, periodic)
            if apart > limit + column_radii[other]:
                continue
            if radii[tile] > reach:
                # A ball says little about a sparse tile, or one stretched by an outlier.
                near = False
                for i in range(tile * TILE, min((tile + 1) * TILE, len(rows))):
                    gap = wrapped_distance(rows, i, column_centres, other, period, periodic)
                    if gap <= (reach + column_radii[other]) * (1 + 1e-12):
                        near = True
                        break
                if not near:
                    continue
            whole = apart + column_radii[other] <= limit or (diagonal and other == tile)
            start, stop = other * TILE, min((other + 1) * TILE, len(columns))
            step = stop - start if whole else 1
            for j in range(start, stop, step):
                if whole or wrapped_distance(centres, tile, columns, j, period, periodic) <= limit:
                    total += j != last_stop
                    if total <= len(runs):
                        if j != last_stop:
                            runs[total - 1, 0] = j
                        runs[total - 1, 1] = j + step
                    last_stop = j + step
        pointers[strip + 1] = total
    return total
