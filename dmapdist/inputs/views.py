"""Tables derived from other tables, a range of rows at a time.

What comes of a Dask array is a Dask array and what comes of NumPy data is NumPy data, because only those two are
copied to where workers can read them. Stored arrays get a small view that each task evaluates for itself.
"""

import itertools
import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import dask.array
import numpy as np
import scipy.sparse

from dmapdist.arrays import Array
from dmapdist.errors import ResourceError

_STEP_BYTES = 2**24
_IN_MEMORY_BYTES = 2**26


class Spool:
    """Collects rows, in memory while they are few and then in a temporary file that has no name."""

    def __init__(self) -> None:
        self._held: list[Array] = []
        self._file: Any = None
        self._bytes = self.count = 0

    def append(self, rows: Array) -> None:
        if self._file and rows.dtype != (kind := self._held[0].dtype):
            # The file holds bare bytes of one type.
            if not np.can_cast(rows.dtype, kind):
                self._widen(np.result_type(rows.dtype, kind))
            rows = rows.astype(self._held[0].dtype)
        self._held.append(rows)
        self._bytes += rows.nbytes
        self.count += len(rows)
        if self._bytes > _IN_MEMORY_BYTES and not rows.dtype.hasobject:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 (finish closes it)
            kind = np.result_type(*(held.dtype for held in self._held))
            for held in self._held:
                self._file.write(np.ascontiguousarray(held, kind).view(np.uint8))
            self._held = [rows[:0].astype(kind)]

    def _widen(self, kind: np.dtype) -> None:
        written = self.finish()
        self._held, self._file, self._bytes, self.count = [], None, 0, 0
        for rows in in_steps(written):
            self.append(rows.astype(kind))

    def finish(self) -> Array:
        if self._file is None:
            return np.concatenate(self._held)
        with self._file:
            self._file.flush()
            return _Spooled(self._file, self._held[0].dtype, "r", shape=(self.count, *self._held[0].shape[1:]))


class _Spooled(np.memmap):
    def __getitem__(self, index: Any) -> Any:
        rows = np.array(super().__getitem__(index))
        self._release()
        return rows[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        self.view(np.ndarray)[index] = values
        self._release()

    def _release(self) -> None:
        """Pages once touched would count as the process's memory until it ends."""
        if hasattr(mmap, "MADV_DONTNEED") and self._mmap is not None:  # type: ignore[attr-defined]
            self._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]


def on_disk(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An array to fill, in a temporary file that has no name."""
    with tempfile.TemporaryFile() as file:
        return _Spooled(file, dtype, "w+", shape=shape)


def copied(view: Any) -> Array:
    """A view's rows as NumPy data, if there is room for them."""
    size, folder = math.prod(view.shape) * view.dtype.itemsize, tempfile.gettempdir()
    if size > _IN_MEMORY_BYTES and size > (free := shutil.disk_usage(folder).free):
        raise ResourceError(
            f"The prepared points take {size / 1e9:,.0f} GB, and {folder} has {free / 1e9:,.0f} GB free. "
            "Set TMPDIR to a larger disk, or give the input as Zarr, which is prepared as it is read."
        )
    return spool(in_steps(view))


def spool(pieces: Iterable[Array]) -> Array:
    collected = Spool()
    for piece in pieces:
        collected.append(piece)
    return collected.finish()


def steps(shape: Sequence[int]) -> list[slice]:
    """Ranges of rows that are small beside memory. An empty array has one."""
    step = max(_STEP_BYTES // (8 * max(math.prod(shape[1:]), 1)), 1)
    return [slice(start, min(start + step, shape[0])) for start in range(0, max(shape[0], 1), step)]


def in_steps(array: Any) -> Iterator[Array]:
    return (np.asarray(array[rows]) for rows in steps(array.shape))


def is_dask(array: Any) -> bool:
    return isinstance(array, dask.array.Array)


class View:
    """Has ``shape`` and ``dtype``, and gives NumPy rows for a slice."""

    sparse: ClassVar[bool] = False
    """Its rows come as a CSR array. A step must make them dense."""
    strided: ClassVar[bool] = False
    """It takes slices with a step."""


@dataclass(frozen=True)
class _Mapped(View):
    source: Any
    function: Callable[..., Array]
    shape: tuple[int, ...]
    dtype: np.dtype
    beside: tuple[Array, ...] = ()

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        # The source's rows may be far wider than the result's.
        parts = [slice(start + p.start, start + p.stop) for p in steps((stop - start, *self.source.shape[1:]))]
        return np.concatenate(
            [self.function(*(np.asarray(array[part]) for array in (self.source, *self.beside))) for part in parts]
        )


def unmapped(values: Any) -> Any:
    """The array under any number of ``map_rows`` views."""
    return unmapped(values.source) if isinstance(values, _Mapped) else values


def map_rows(source: Any, function: Callable[..., Array], *beside: Array) -> Any:
    """``function`` of each row. It takes a block of rows, and of each vector ``beside`` them, and must pickle."""
    empty = function(np.empty((0, *source.shape[1:]), source.dtype), *(vector[:0] for vector in beside))
    if is_dask(source):
        whole_rows = source.rechunk({0: "auto"} | dict.fromkeys(range(1, source.ndim), -1))
        return whole_rows.map_blocks(
            partial(_with_beside, function, beside) if beside else function,
            chunks=(whole_rows.chunks[0], *empty.shape[1:]),
            drop_axis=list(range(empty.ndim, source.ndim)),
            new_axis=list(range(source.ndim, empty.ndim)) or None,
            meta=empty,
        )
    view = _Mapped(source, function, (source.shape[0], *empty.shape[1:]), empty.dtype, beside)
    return copied(view) if isinstance(source, np.ndarray) else view


def _with_beside(
    function: Callable[..., Array], beside: Sequence[Array], block: Array, block_info: Any = None
) -> Array:
    rows = slice(*block_info[0]["array-location"][0])
    return function(block, *(vector[rows] for vector in beside))


def is_sparse(values: Any) -> bool:
    return scipy.sparse.issparse(values) or (isinstance(values, View) and values.sparse)


def take_columns(source: Any, columns: Array) -> Any:
    if is_sparse(source):
        return _SparseColumns(source, columns, (source.shape[0], len(columns)), source.dtype)
    return map_rows(source, partial(np.take, indices=columns, axis=1))


@dataclass(frozen=True)
class _SparseColumns(View):
    source: Any
    columns: Array
    shape: tuple[int, ...]
    dtype: np.dtype
    sparse = True

    def __getitem__(self, rows: slice) -> Any:
        return self.source[rows][:, self.columns]


@dataclass(frozen=True)
class _Joined(View):
    parts: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        edges = itertools.pairwise(itertools.accumulate((part.shape[0] for part in self.parts), initial=0))
        found = [
            part[max(start, first) - first : min(stop, last) - first]
            for part, (first, last) in zip(self.parts, edges, strict=True)
            if first < stop and start < last
        ]
        return self._stack(found)

    def _stack(self, blocks: list[Any]) -> Any:
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *blocks], dtype=self.dtype)


class _JoinedSparse(_Joined):
    sparse = True

    def _stack(self, blocks: list[Any]) -> Any:
        blocks = [scipy.sparse.csr_array(block) for block in blocks or [(0, self.shape[1])]]
        return scipy.sparse.vstack(blocks, "csr", self.dtype)


def join_rows(parts: Sequence[Any]) -> Any:
    """The rows of each part in turn."""
    if any(map(is_dask, parts)):
        return dask.array.concatenate([part if is_dask(part) else spool(in_steps(part)) for part in parts])
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    dtype = np.result_type(*(part.dtype for part in parts))
    if any(map(is_sparse, parts)):
        return _JoinedSparse(tuple(parts), shape, dtype)
    view = _Joined(tuple(parts), shape, dtype)
    return copied(view) if any(isinstance(part, np.ndarray) for part in parts) else view


@dataclass(frozen=True)
class _SideBySide(_Joined):
    def __getitem__(self, rows: slice) -> Array:
        return np.concatenate([part[rows] for part in self.parts], axis=1, dtype=self.dtype)


def join_columns(parts: Sequence[Any]) -> Any:
    """The columns of each part in turn."""
    if any(map(is_dask, parts)):
        return dask.array.concatenate([part if is_dask(part) else spool(in_steps(part)) for part in parts], axis=1)
    shape = (parts[0].shape[0], sum(part.shape[1] for part in parts))
    view = _SideBySide(tuple(parts), shape, np.result_type(*(part.dtype for part in parts)))
    return copied(view) if any(isinstance(part, np.ndarray) for part in parts) else view


@dataclass(frozen=True)
class _Strided(View):
    source: Any
    kept: range
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.kept), *self.source.shape[1:])

    def __getitem__(self, rows: slice) -> Any:
        kept = self.kept[rows] or range(0)
        if kept.step == 1 or getattr(self.source, "strided", False):
            return self.source[kept.start : kept[-1] + 1 if kept else 0 : None if kept.step == 1 else kept.step]
        # The rows between are read too, so take few at a time.
        parts = [kept[part] for part in steps((len(kept), kept.step, *self.shape[1:]))]
        blocks = [self.source[part.start : part[-1] + 1][:: kept.step] for part in parts]
        return scipy.sparse.vstack(blocks, "csr") if self.sparse else np.concatenate(blocks)


class _StridedSparse(_Strided):
    sparse = True


def take_rows(source: Any, rows: slice) -> Any:
    """``rows`` may have a step."""
    if isinstance(source, np.ndarray) or is_dask(source) or scipy.sparse.issparse(source):
        return (
            spool(in_steps(_Strided(source, range(len(source))[rows], source.dtype)))
            if isinstance(source, np.memmap)
            else source[rows]
        )
    return (_StridedSparse if is_sparse(source) else _Strided)(source, range(source.shape[0])[rows], source.dtype)


@dataclass(frozen=True)
class Delayed(View):
    """Rows (x[t], x[t − lag], …, x[t − delays·lag]) of ``source``, for each t with that much of its run behind it."""

    source: Any
    delays: int
    lag: int
    starts: Array
    stops: Array
    """The ranges of t, in order."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (int((self.stops - self.starts).sum()), *(size * (self.delays + 1) for size in self.source.shape[1:]))

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    def source_rows(self, rows: slice) -> Array:
        """The t of each row."""
        index, ends = np.arange(*rows.indices(self.shape[0])), np.cumsum(self.stops - self.starts)
        return index + (self.stops - ends)[np.searchsorted(ends, index, "right")]

    def __getitem__(self, rows: slice) -> Array:
        newest = self.source_rows(rows)
        if not len(newest):
            return np.empty((0, *self.shape[1:]), self.dtype)
        first = int(newest[0]) - self.delays * self.lag
        return self._stack(np.asarray(self.source[first : int(newest[-1]) + 1]), newest - first)

    def array(self) -> Any:
        """The same rows, as the kind of array that the source is."""
        if is_dask(self.source):
            return self._stack(self.source, self.source_rows(slice(None)))
        return copied(self) if isinstance(self.source, np.ndarray) else self

    def _stack(self, block: Any, newest: Array) -> Any:
        return np.concatenate([block[newest - delay * self.lag] for delay in range(self.delays + 1)], axis=-1)


def keep_ranges(source: Any, starts: Array, stops: Array) -> Any:
    return Delayed(source, 0, 1, starts, stops).array()
