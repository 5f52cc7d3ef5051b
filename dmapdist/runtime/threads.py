"""Run tasks on Dask's threaded scheduler."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import dask.system
import dask.threaded
from dask.task_spec import Task
from distributed.system import MEMORY_LIMIT

from dmapdist.native.sharing import lend
from dmapdist.progress import Stage
from dmapdist.resources import Resources
from dmapdist.runtime.allocator import Allocator
from dmapdist.runtime.runner import Handle, Runner


class Threads(Runner):
    workers = 1
    in_process = True

    def __init__(self, resources: Resources) -> None:
        self.threads = min(dask.system.CPU_COUNT, resources.max_workers or dask.system.CPU_COUNT)
        self.memory = resources.memory_bytes or MEMORY_LIMIT // 2
        self.ceiling = resources.memory_bytes or MEMORY_LIMIT
        self._pool = ThreadPoolExecutor(self.threads, "dmapdist")
        self._allocator = Allocator(self.memory)

    def map(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], homes: Sequence[int] | None = None
    ) -> list[Handle]:
        return self.run(function, calls)

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        return list(handles)

    def run(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], stage: Stage | None = None
    ) -> list[Any]:
        self._allocator.trim_if_due()
        if self.threads == 1 and stage is None:
            return [function(*call) for call in calls]
        if len(calls) <= 1:
            with lend(self._pool, self.threads):
                return [function(*call) for call in calls]
        graph = {("task", i): Task(("task", i), partial(function, *call)) for i, call in enumerate(calls)}
        done = iter(range(1, len(calls) + 1))
        report = (lambda *_: stage.advance(next(done) / len(calls))) if stage else None
        callbacks = [(None, None, None, report, None)]
        return list(dask.threaded.get(graph, list(graph), pool=self._pool, callbacks=callbacks))

    def compute(self, collection: Any) -> None:
        dask.compute(collection, scheduler="threads", pool=self._pool)

    def settle(self) -> None:
        self._pool.shutdown(cancel_futures=True)
