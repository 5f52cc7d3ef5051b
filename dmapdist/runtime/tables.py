"""Arrays with a row per sample, which tasks read a piece at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import dask.array
import numpy as np
import scipy.sparse

from dmapdist.arrays import Array, check_finite
from dmapdist.inputs.points import Points


class Table(Protocol):
    def __getitem__(self, rows: slice) -> Array:
        """(row, column) in float64. It may be the caller's own memory, so it must not be changed."""


@dataclass(frozen=True)
class Stored:
    """Some columns of a NumPy, Dask, sparse or staged array. Dimensions after the first are flattened."""

    array: Any
    name: str | None = None
    """With a name, values must be finite, and an error calls them this."""
    columns: slice | None = None

    @property
    def shape(self) -> tuple[int, int]:
        width = int(np.prod(self.array.shape[1:]))
        return self.array.shape[0], len(range(width)[self.columns or slice(None)])

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    def __getitem__(self, rows: slice) -> Array:
        if rows.start == rows.stop:
            return np.empty((0, self.shape[1]))
        block = self.array[rows]
        if self.columns is not None:
            block = block[:, self.columns]
        if isinstance(block, dask.array.Array):
            # Computing an array copies it twice, even if it is one chunk.
            block = (block.to_delayed().item() if block.npartitions == 1 else block).compute(scheduler="synchronous")
        block = np.asarray(block.toarray() if scipy.sparse.issparse(block) else block, np.float64)
        block = block.reshape(len(block), -1)
        if self.name:
            check_finite(block, rows.start, self.name, self.columns.start if self.columns else 0)
        return block


class Derived:
    """A function of other tables, row by row."""

    def __init__(self, function: Callable[..., Array], *tables: Table) -> None:
        self.function, self.tables = function, tables

    def __getitem__(self, rows: slice) -> Array:
        return self.function(*(table[rows] for table in self.tables))


def side_by_side(*columns: Array) -> Array:
    return np.hstack(columns)


def split_rows(count: int, width: int, at_least: int, chunk_rows: int = 1) -> list[slice]:
    """Pieces of a good size for rows this wide. They follow the source's chunks unless those are far too long."""
    shape = np.broadcast_to(0.0, (count, width))
    # A whole number of rounds keeps every thread busy to the end.
    at_least *= -(-len(Points(shape).pieces()) // at_least)
    free = Points(shape).pieces(at_least)
    return free if chunk_rows > 4 * free[0].stop else Points(shape, chunk_rows=chunk_rows).pieces(at_least)


def split_columns(count: int, most: float) -> list[slice]:
    """Batches of at most ``most`` columns, in sixteens where they can be, since products work on those."""
    step = count if most >= count else int(most // 16 * 16 or max(most, 1))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def runs_of(pieces: list[slice], count: int) -> list[list[slice]]:
    """At most ``count`` runs of consecutive pieces, as equal as can be."""
    return [pieces[run[0] : run[-1] + 1] for run in np.array_split(np.arange(len(pieces)), min(count, len(pieces)))]


def waves(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
