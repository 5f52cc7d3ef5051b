"""Rows of an array whose chunks are tall. They are decoded once, and not for every read that takes some of them."""

import itertools
import math
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.inputs.views import on_disk, steps

_LEAST_BYTES = 2**21
_SMALL_BYTES = 2**25
"""Up to this a slab stays in memory. Above, it goes into a temporary file."""
_FEW_SLABS = 2
"""A longer read wastes little on the slabs that it cuts."""
HUGE_BYTES = 2**27
_PARTS_OF_HUGE = 4
"""Zarr holds a chunk as stored, as decoded, and the part that was asked for."""
_SHARE_OF_DISK = 1 / 8
_HUGE_CHUNK = threading.Lock()
_SLABS: weakref.WeakValueDictionary[tuple[str, int], "_Slab"] = weakref.WeakValueDictionary()
_REGISTER = threading.Lock()


class _Slab:
    """The rows of one chunk, across all the columns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.rows: Array | None = None


class Slabs:
    """Each thread keeps the slab that it read last. Copies in one process share them."""

    def __init__(self, key: str = "") -> None:
        self._key, self._last = key or uuid.uuid4().hex, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Slabs, (self._key,)

    def read(self, array: Any, rows: slice, direct: Callable[[Any], Array]) -> Array:
        """``array`` has ``shape``, ``dtype`` and ``chunks``, and ``direct`` reads a part of it."""
        start, stop, _ = rows.indices(array.shape[0])
        chunks = tuple(max(min(sizes), 1) for sizes in zip(array.chunks, array.shape, strict=True))
        height, huge = chunks[0], math.prod(chunks) * array.dtype.itemsize > HUGE_BYTES
        size = height * math.prod(array.shape[1:]) * array.dtype.itemsize
        small = size <= _SMALL_BYTES
        cuts = start % height or (stop % height and stop < array.shape[0])
        pays = huge or (cuts and size > _LEAST_BYTES and stop - start < height * (_FEW_SLABS if small else 1 / 2))
        if not pays or stop - start < 2 or array.dtype.hasobject or not (small or _has_room(size)):
            return direct(rows)
        parts = []
        for first in range(start - start % height, stop, height):
            with _REGISTER:
                slab = self._last.slab = _SLABS.setdefault((self._key, first), _Slab())
            with slab.lock:
                if slab.rows is None and small:
                    slab.rows = direct(slice(first, min(first + height, array.shape[0])))
                elif slab.rows is None:
                    with _HUGE_CHUNK if huge else nullcontext():
                        slab.rows = _unpack(array, first, chunks, _PARTS_OF_HUGE if huge else 1, direct)
            parts.append(slab.rows[max(start - first, 0) : stop - first])
        if small and (stop % height == 0 or stop == array.shape[0]):
            self._last.slab = None
        return parts[0] if len(parts) == 1 and not small else np.concatenate(parts)


def _has_room(size: int) -> bool:
    return size < _SHARE_OF_DISK * shutil.disk_usage(tempfile.gettempdir()).free


def _unpack(array: Any, first: int, chunks: tuple[int, ...], parts: int, direct: Callable[[Any], Array]) -> Array:
    slab = on_disk((min(chunks[0], array.shape[0] - first), *array.shape[1:]), array.dtype)
    step = -(-len(slab) // parts)
    for region, top in itertools.product(_regions(array, chunks), range(0, len(slab), step)):
        block = direct((slice(first + top, first + min(top + step, len(slab))), *region))
        for rows in steps((len(block), *slab.shape[1:])):
            slab[(slice(top + rows.start, top + rows.stop), *region)] = block[rows]
        del block
    return slab


def _regions(array: Any, chunks: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Whole chunks, as many together as are small."""
    sizes = list(chunks)
    for axis in range(len(sizes) - 1, 0, -1):
        together = max(_SMALL_BYTES // (math.prod(sizes) * array.dtype.itemsize), 1)
        sizes[axis] = min(sizes[axis] * together, array.shape[axis])
    along = zip(sizes[1:], array.shape[1:], strict=True)
    return itertools.product(*([slice(at, at + size) for at in range(0, whole, size)] for size, whole in along))
