"""Sparse tables in compressed rows, wherever their three arrays lie, and passes over them."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.views import Spool, View, in_steps, is_dask, is_sparse, steps
from dmapdist.native.counts import check_columns

BLOCK_ROWS = 4096
_TASKS_AT_ONCE = 64
Entries = tuple[Array, Array, Array]
"""Rows, columns and values."""


@dataclass(frozen=True)
class Compressed(View):
    data: Any
    indices: Any
    indptr: Any
    shape: tuple[int, ...]
    name: str
    sparse = True

    @classmethod
    def of(cls, matrix: Any, name: str) -> "Compressed":
        """From any SciPy matrix. One in compressed rows is not copied."""
        matrix = csr_array(matrix)
        return cls(matrix.data, matrix.indices, matrix.indptr, matrix.shape, name)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.data.dtype)

    def __getitem__(self, rows: slice) -> csr_array:
        start, stop, _ = rows.indices(self.shape[0])
        pointers = np.asarray(self.indptr[start : stop + 1], np.int64)
        held = slice(int(pointers[0]), int(pointers[-1]))
        data, indices = np.asarray(self.data[held], np.result_type(self.dtype, np.float32)), self.indices[held]
        # Compiled loops trust these.
        whole = len(data) == len(indices) == held.stop - held.start and (np.diff(pointers) >= 0).all()
        inside, ascending = (
            check_columns(pointers - held.start, np.asarray(indices), self.shape[1]) if whole else (0, 0)
        )
        if not inside:
            raise InputError(f"Rows {start:,} to {stop:,} of the sparse matrix in {self.name} are corrupt.")
        kind = np.int32 if max(len(data), self.shape[1]) < 2**31 else np.int64
        parts = data, np.asarray(indices, kind), (pointers - held.start).astype(kind)
        block = csr_array(parts, (stop - start, self.shape[1]))
        if not ascending:
            block = block.copy()
            block.sum_duplicates()
        return block


def from_entries(batches: Iterable[Entries], shape: tuple[int, int], name: str) -> Compressed:
    """Entries in any order, sorted into rows through temporary files."""
    spools, sizes, in_order, last = [Spool(), Spool(), Spool()], np.zeros(shape[0], np.int64), True, 0
    kind = np.min_scalar_type(-max(*shape, 2**16))
    for rows, columns, values in batches:
        if len(rows) and not (
            min(rows.min(), columns.min()) >= 0 and rows.max() < shape[0] and columns.max() < shape[1]
        ):
            raise InputError(f"An entry of {name} lies outside the shape that it declares.")
        sizes += np.bincount(rows, minlength=shape[0])
        in_order = in_order and bool((np.diff(rows, prepend=last) >= 0).all())
        last = rows[-1] if len(rows) else last
        for collected, part in zip(spools, (rows.astype(kind), columns.astype(kind), values), strict=True):
            collected.append(part)
    if not sizes.any():
        raise InputError(f"The matrix in {name} has no entries.")
    pointers, entries = np.append(0, np.cumsum(sizes)), [collected.finish() for collected in spools]
    columns, values = entries[1:] if in_order else _sorted_by_row(entries, pointers)
    return Compressed(values, columns, pointers, shape, name)


def transposed(matrix: Compressed) -> Compressed:
    """For one that is stored by columns."""

    def batches() -> Iterator[Entries]:
        pointers = np.asarray(matrix.indptr[0 : matrix.shape[0] + 1])
        marks = [part.start for part in steps((int(pointers[-1]),))]
        edges = np.unique(np.append(np.searchsorted(pointers, marks), [0, matrix.shape[0]]))
        for start, stop in pairwise(edges):
            block = matrix[int(start) : int(stop)].tocoo()
            yield block.col, block.row + start, block.data

    return from_entries(batches(), (matrix.shape[1], matrix.shape[0]), matrix.name)


def _sorted_by_row(entries: list[Array], pointers: Array) -> list[Array]:
    filled, targets = pointers[:-1].copy(), []
    for part in entries[1:]:
        with tempfile.TemporaryFile() as file:
            targets.append(np.memmap(file, part.dtype, "w+", shape=part.shape))
    for rows, *parts in zip(*map(in_steps, entries), strict=True):
        order, sizes = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=len(filled))
        places = np.repeat(filled - np.cumsum(sizes) + sizes, sizes) + np.arange(len(rows))
        for target, part in zip(targets, parts, strict=True):
            target[places] = part[order]
        filled += sizes
    return list(targets)


def read_block(values: Any, rows: slice) -> csr_array:
    """Some rows of a sparse or dense table, as floats."""
    if is_sparse(values):
        block = csr_array(values[rows])
    else:
        parts = [
            slice(rows.start + p.start, rows.start + p.stop) for p in steps((rows.stop - rows.start, values.shape[1]))
        ]
        kind = np.result_type(values.dtype, np.float32)
        block = scipy.sparse.vstack([csr_array(np.asarray(values[part], kind)) for part in parts], "csr")
    return block.astype(np.result_type(block.dtype, np.float32), copy=False)


def refuse_outside(block: csr_array, first_row: int, least: float, most: float, rule: str) -> None:
    if not block.nnz or (least <= float(block.data.min()) and float(block.data.max()) <= most):
        return
    values = block.data.astype(np.float64)
    entry = np.argmin((least <= values) & (values <= most))
    row = first_row + np.searchsorted(block.indptr, entry, "right") - 1
    raise InputError(f"Row {row} has the value {block.data[entry]:g} in column {block.indices[entry]}. {rule}")


def over_blocks(
    values: Any, run: Callable[..., list[Any]], function: Callable[..., Any], tasks: int, *arguments: Any
) -> Iterator[Any]:
    """``function(values, ranges, *arguments)`` for about so many runs of blocks, in order."""
    count = values.shape[0]
    ranges = [slice(start, min(start + BLOCK_ROWS, count)) for start in range(0, count, BLOCK_ROWS)]
    size = max(-(-len(ranges) // tasks), 1)
    calls = [(values, ranges[first : first + size], *arguments) for first in range(0, len(ranges), size)]
    if _is_held_here(values):
        yield from (function(*call) for call in calls)
        return
    for first in range(0, len(calls), _TASKS_AT_ONCE):
        yield from run(function, calls[first : first + _TASKS_AT_ONCE])


def _is_held_here(values: Any) -> bool:
    """So that workers cannot read it for themselves."""
    if isinstance(values, View):
        beneath = getattr(values, "parts", None) or [getattr(values, name, None) for name in ("source", "data")]
        return any(map(_is_held_here, beneath))
    return isinstance(values, np.ndarray) or is_dask(values) or scipy.sparse.issparse(values)
