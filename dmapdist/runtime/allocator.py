"""Hand freed memory back to the system, where glibc would keep it and the process would seem to pass its limit."""

import ctypes
from contextlib import suppress

import psutil

# Fresh pages cost time, so only a job that nears its limit gives any back, and only after it has grown again.
_NEAR_THE_LIMIT, _GROWTH = 0.5, 0.05


class Allocator:
    def __init__(self, limit: float) -> None:
        self._process, self._limit = psutil.Process(), limit
        self._due = self._least = self._process.memory_info().rss + _NEAR_THE_LIMIT * limit

    def trim_if_due(self) -> None:
        if self._process.memory_info().rss > self._due:
            with suppress(AttributeError, OSError, TypeError):  # other systems have no such function
                ctypes.CDLL(None).malloc_trim(0)
            self._due = max(self._least, self._process.memory_info().rss + _GROWTH * self._limit)
