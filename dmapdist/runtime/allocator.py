"""When glibc hands freed memory back to the system: not while it would be reused, but before a limit is passed."""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

# Fresh pages cost time, so only a job that nears its limit gives any back, and only after it has grown again.
_NEAR_THE_LIMIT, _GROWTH = 0.5, 0.05
# mallopt's number and a size for each. The thresholds are those that glibc reaches when left to itself, and the pad
# keeps a thread's last heap mapped.
_FOR_REUSE = {
    "MALLOC_TRIM_THRESHOLD_": (-1, 2**26),
    "MALLOC_TOP_PAD_": (-2, 2**26),
    "MALLOC_MMAP_THRESHOLD_": (-3, 2**25),
}
_DEFAULT_BYTES = 2**17

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_lock, _users = threading.Lock(), 0


class Allocator:
    def __init__(self, limit: float) -> None:
        self._process, self._limit = psutil.Process(), limit
        self._due = self._least = self._process.memory_info().rss + _NEAR_THE_LIMIT * limit

    def trim_if_due(self) -> None:
        if self._process.memory_info().rss > self._due:
            return_free_memory()
            self._due = max(self._least, self._process.memory_info().rss + _GROWTH * self._limit)


def return_free_memory() -> None:
    if _glibc:
        _glibc.malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """A nanny sets ``MALLOC_TRIM_THRESHOLD_``, after which every array over 128 kB comes from the system afresh.

    Faulting those pages in takes a third of a solver's time. The last job to leave puts the worker's settings back.
    """
    _count_user(1)
    try:
        yield
    finally:
        _count_user(-1)
        return_free_memory()


def _count_user(change: int) -> None:
    global _users
    with _lock:
        _users += change
        if _glibc and "MALLOC_TRIM_THRESHOLD_" in os.environ:
            for variable, (option, size) in _FOR_REUSE.items():
                own = int(given) if (given := os.environ.get(variable, "")).isdigit() else _DEFAULT_BYTES
                _glibc.mallopt(option, size if _users else own)
