"""Run batches of tasks on Dask's threads or on a cluster, behind one interface."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import dask.system
import dask.threaded
import distributed
from dask.task_spec import Task
from distributed.system import MEMORY_LIMIT
from threadpoolctl import ThreadpoolController

from dmapdist.errors import TransientError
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


class Threads:
    """Dask's threaded scheduler."""

    workers = 1
    in_process = True

    def __init__(self, resources: Resources) -> None:
        self.threads = min(dask.system.CPU_COUNT, resources.max_workers or dask.system.CPU_COUNT)
        self.memory = resources.memory_bytes or MEMORY_LIMIT // 2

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
        return list(dask.threaded.get(graph, list(graph), num_workers=self.threads, callbacks=callbacks))

    def compute(self, collection: Any) -> None:
        dask.compute(collection, scheduler="threads", num_workers=self.threads)


class Cluster:
    """A ``distributed`` cluster. Every handle comes from a task, so Dask can rebuild what a worker loses."""

    in_process = False

    def __init__(self, client: distributed.Client, resources: Resources) -> None:
        self.client, self.resources = client, resources
        try:
            client.wait_for_workers(1, timeout=resources.worker_timeout)
        except TimeoutError as error:
            raise TransientError(f"The cluster had no workers for {resources.worker_timeout:g} s.") from error
        found = sorted(client.scheduler_info(n_workers=-1)["workers"].items())[: resources.max_workers]
        self.addresses = [address for address, _ in found]
        self.workers = len(found)
        self.threads = sum(worker["nthreads"] for _, worker in found)
        own_limit = min(worker["memory_limit"] or MEMORY_LIMIT // (2 * len(found)) for _, worker in found)
        self.memory = min(resources.memory_bytes or own_limit, own_limit)

    def map(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], homes: Sequence[int] | None = None
    ) -> list[Handle]:
        homes = range(len(calls)) if homes is None else homes
        return [
            self._submit(function, call, [self.addresses[home % self.workers]])
            for call, home in zip(calls, homes, strict=True)
        ]

    def gather(self, handles: Sequence[Handle]) -> list[Any]:
        return self.client.gather(list(handles))

    def run(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], stage: Stage | None = None
    ) -> list[Any]:
        futures = [self._submit(function, call, self.addresses) for call in calls]
        results = []
        for done, future in enumerate(futures, 1):
            results += self.gather([future])
            if stage:
                stage.advance(done / len(calls))
        return results

    def compute(self, collection: Any) -> None:
        options = {"workers": self.addresses, "allow_other_workers": True, "priority": self.resources.priority}
        self.gather(self.client.compute([collection], **options))

    def _submit(self, function: Callable[..., Any], call: Sequence[Any], workers: list[str]) -> Handle:
        key = f"dmapdist_{dask.utils.funcname(function).strip('_')}-{uuid.uuid4().hex}"
        return self.client.submit(
            function, *call, key=key, workers=workers, allow_other_workers=True, priority=self.resources.priority
        )


@contextmanager
def open_runner(client: distributed.Client | None, resources: Resources) -> Iterator[Runner]:
    """The given client, else the current one, else threads."""
    with suppress(ValueError):  # there is no current client
        client = client or distributed.Client.current()
    if client is not None:
        yield Cluster(client, resources)
        return
    # Dask supplies the threads; BLAS adding its own would oversubscribe the cores.
    with ThreadpoolController().limit(limits=1, user_api="blas"):
        yield Threads(resources)
