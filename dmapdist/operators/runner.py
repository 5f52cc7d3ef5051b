"""Run batches of tasks on Dask's threads or on a cluster, behind one interface."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import dask.system
import dask.threaded
import distributed
from dask.task_spec import Task
from distributed.system import MEMORY_LIMIT
from threadpoolctl import ThreadpoolController

from dmapdist.operators.cluster import Cluster, Result
from dmapdist.progress import Stage
from dmapdist.resources import Resources

Handle = Any
"""A task's result where it was computed: the value itself on threads, a future on a cluster."""


class Runner(Protocol):
    workers: int
    """Processes that hold data."""
    threads: int
    """Tasks that can run at once, in all."""
    memory: int
    """The job's budget per worker, in bytes."""
    in_process: bool
    """Tasks share the caller's memory."""

    def map(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], homes: Sequence[int] | None = None
    ) -> list[Handle]:
        """Start a task per call. Handles among its arguments, also inside a list, arrive as values.

        Tasks with the same home prefer the same worker. By default the homes count up from 0.
        """

    def gather(self, handles: Sequence[Handle]) -> list[Any]: ...

    def run(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], stage: Stage | None = None
    ) -> list[Any]:
        """Run independent tasks wherever there is room, and fetch their results in order."""

    def compute(self, collection: Any) -> None:
        """Compute a Dask collection for its side effects."""

    def require(self, problem: Callable[[], str | None]) -> None:
        """Run a check on each worker, now and when others are taken on. It returns what is wrong, or None."""

    def survive(self, action: Callable[[], Result]) -> Result:
        """Run ``action``, and again with new workers and no older handles where Dask cannot make up for a loss."""

    def begin_iterating(self) -> None:
        """Say that the action is building a long chain of tasks, which it would rather restart than have replayed."""

    def note_progress(self) -> None:
        """Say that a checkpoint was saved, so that earlier losses do not count towards giving up."""

    def could_grow(self) -> bool:
        """Whether enough workers have joined to be worth raising ``WorkersChanged``."""

    def settle(self) -> None:
        """After an error: drop all tasks and handles, and wait for the tasks that are running."""


class Threads:
    """Dask's threaded scheduler."""

    workers = 1
    in_process = True

    def __init__(self, resources: Resources) -> None:
        self.threads = min(dask.system.CPU_COUNT, resources.max_workers or dask.system.CPU_COUNT)
        self.memory = resources.memory_bytes or MEMORY_LIMIT // 2
        self._pool = ThreadPoolExecutor(self.threads, "dmapdist")

    def map(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], homes: Sequence[int] | None = None
    ) -> list[Handle]:
        return self.run(function, calls)

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        return list(handles)

    def run(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], stage: Stage | None = None
    ) -> list[Any]:
        if len(calls) <= 1:
            return [function(*call) for call in calls]
        graph = {("task", i): Task(("task", i), partial(function, *call)) for i, call in enumerate(calls)}
        done = iter(range(1, len(calls) + 1))
        report = (lambda *_: stage.advance(next(done) / len(calls))) if stage else None
        callbacks = [(None, None, None, report, None)]
        return list(dask.threaded.get(graph, list(graph), pool=self._pool, callbacks=callbacks))

    def compute(self, collection: Any) -> None:
        dask.compute(collection, scheduler="threads", pool=self._pool)

    def require(self, problem: Callable[[], str | None]) -> None:
        """Threads see what the caller sees."""

    def survive(self, action: Callable[[], Result]) -> Result:
        return action()

    def begin_iterating(self) -> None:
        """Threads are never lost."""

    def note_progress(self) -> None:
        """Threads are never lost."""

    def could_grow(self) -> bool:
        return False

    def settle(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def open_runner(client: distributed.Client | None, resources: Resources) -> Iterator[Runner]:
    """The given client, else the current one, else threads."""
    with suppress(ValueError):  # there is no current client
        client = client or distributed.Client.current()
    if client is not None:
        cluster = Cluster(client, resources)
        try:
            yield cluster
        except BaseException:
            cluster.settle()
            raise
        return
    # Dask supplies the threads; BLAS adding its own would oversubscribe the cores.
    with ThreadpoolController().limit(limits=1, user_api="blas"):
        threads = Threads(resources)
        try:
            yield threads
        finally:
            threads.settle()
