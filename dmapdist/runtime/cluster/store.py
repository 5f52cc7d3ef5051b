"""A member's values, which go to the worker's disk when memory is short. Dask spills only its own."""

import os
import shutil
import threading
import time
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Any

import distributed
from distributed.spill import SpillBuffer

from dmapdist.runtime.allocator import return_free_memory

_SECONDS_BETWEEN_CHECKS = 0.02


class Store:
    """Keeps to the worker's own thresholds for spilling, and within the job's ``budget`` of bytes."""

    def __init__(self, worker: distributed.Worker, name: str, budget: float) -> None:
        limits = worker.memory_manager
        self._folder, self._process_memory = (
            os.path.join(worker.local_directory, name),
            worker.monitor.get_process_memory,
        )
        self._lock, self._checked = threading.Lock(), 0.0
        self._values: Any = {}
        self._start = self._stop = float("inf")
        if share := limits.memory_limit and (limits.memory_spill_fraction or limits.memory_target_fraction):
            self._values = SpillBuffer(self._folder, int(share * budget), limits.max_spill)
            self._start = share * limits.memory_limit
            self._stop = (limits.memory_target_fraction or share) * limits.memory_limit

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._values[key] = value

    def get(self, keys: Iterable[Hashable]) -> dict[Any, Any]:
        with self._lock:
            return {key: self._values[key] for key in keys}

    def drop(self, keys: Iterable[Hashable]) -> None:
        with self._lock:
            for key in keys:
                with suppress(KeyError):
                    del self._values[key]

    def make_room(self) -> None:
        """Judged by the whole process, which other jobs and tasks share."""
        if time.monotonic() - self._checked < _SECONDS_BETWEEN_CHECKS:
            return
        self._checked = time.monotonic()
        if self._process_memory() > self._start:
            with self._lock:
                while self._is_above(self._stop) and self._values.fast and self._values.evict() >= 0:
                    pass

    def close(self) -> None:
        with self._lock:
            self._values, self._start = {}, float("inf")
            shutil.rmtree(self._folder, ignore_errors=True)

    def _is_above(self, limit: float) -> bool:
        return_free_memory()
        return self._process_memory() > limit
