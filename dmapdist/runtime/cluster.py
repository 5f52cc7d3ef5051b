"""Run tasks on a ``distributed`` cluster whose workers come and go."""

import asyncio
import concurrent.futures
import itertools
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import distributed
from dask.utils import funcname
from distributed.client import ClosedClientError
from distributed.system import MEMORY_LIMIT

from dmapdist.errors import ResourceError, SettingsError, TransientError, WorkersChanged
from dmapdist.progress import Stage, log
from dmapdist.resources import Resources
from dmapdist.runtime.runner import Result, Runner
from dmapdist.version import __version__

_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 10.0
_ANSWER_SECONDS = 3.0
_MOST_LOSSES = 8
# A restart repeats the sort and the assembly, which one more worker among many would not repay.
_WORTHWHILE_GROWTH = 1.2


class Cluster(Runner):
    """Every handle comes from a task, so Dask can rebuild what a worker loses."""

    in_process = False

    def __init__(self, client: distributed.Client, resources: Resources) -> None:
        self.client, self.resources = client, resources
        self._id, self._numbers = uuid.uuid4().hex[:20], itertools.count()
        self._futures: weakref.WeakSet[distributed.Future] = weakref.WeakSet()
        self._same_version: set[str] = set()
        self._requirements: list[tuple[Callable[[], str | None], set[str]]] = []
        self._restartable, self._iterating, self._losses = False, False, 0
        # Dask lets any idle worker steal a task that is not pinned.
        self._pinned = resources.max_workers is not None
        self._choose_workers()

    def map(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], homes: Sequence[int] | None = None
    ) -> list[Any]:
        homes = range(len(calls)) if homes is None else homes
        return [
            self._submit(function, call, [self.addresses[home % self.workers]], self._pinned)
            for call, home in zip(calls, homes, strict=True)
        ]

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        # Dask would rebuild a lost handle by replaying every iteration that led to it, all on the survivors.
        return self._wait_for(handles, stop_on_loss=self._pinned or self._iterating)

    def run(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], stage: Stage | None = None
    ) -> list[Any]:
        futures = [self._submit(function, call, self.addresses, self._pinned) for call in calls]
        results = []
        for done, future in enumerate(futures, 1):
            results += self._wait_for([future], stop_on_loss=self._pinned)
            if stage:
                stage.advance(done / len(calls))
        return results

    def compute(self, collection: Any) -> None:
        with _scheduler_alive():
            futures = self.client.compute(
                [collection],
                workers=self.addresses,
                allow_other_workers=not self._pinned,
                priority=self.resources.priority,
            )
        self._futures.update(futures)
        self._wait_for(futures, stop_on_loss=self._pinned)

    def require(self, problem: Callable[[], str | None]) -> None:
        self._requirements.append((problem, set()))
        self.survive(lambda: None)

    def survive(self, action: Callable[[], Result]) -> Result:
        if self._restartable:
            return action()
        self._restartable, most_workers = True, self.workers
        # Older handles may have gone with a lost worker, so such a loss must still be found by a wait.
        choose = set(self.addresses) < set(self._look())
        try:
            while True:
                try:
                    if choose:
                        self._choose_workers()
                    choose, self._iterating = True, False
                    self._check_requirements()
                    return action()
                except WorkersChanged as change:
                    if self._losses > _MOST_LOSSES:
                        raise TransientError(
                            f"Workers died {self._losses} times with no progress in between. "
                            "If they run out of memory, lower memory_limit."
                        ) from change
                    log.warning("%s Going on from the last checkpoint.", change)
                    self.settle()
                except ResourceError:
                    if self.workers >= most_workers:
                        raise
                    log.warning("The job does not fit the %d worker(s) left. Waiting for another.", self.workers)
                    self._wait_for_workers(self.workers + 1)
                    self.settle()
        finally:
            self._restartable = self._iterating = False

    def begin_iterating(self) -> None:
        self._iterating = self._restartable

    def note_progress(self) -> None:
        self._losses = 0

    def could_grow(self) -> bool:
        threads = sum(threads for _, threads in sorted(self._present.items())[: self.resources.max_workers])
        room = self.workers < (self.resources.max_workers or len(self._present))
        return self._restartable and room and threads >= _WORTHWHILE_GROWTH * self.threads

    def settle(self) -> None:
        run_id, deadline = self._id, time.monotonic() + _SETTLE_SECONDS

        def busy(dask_worker: Any) -> bool:
            return any(run_id in str(task.key) for task in dask_worker.state.executing)

        if self.client.status != "running":
            return
        with suppress(OSError, ClosedClientError):
            # Not client.cancel, which breaks the client's connection when it meets a task that has no future.
            for future in list(self._futures):
                future.release()
            while True in self._ask_workers(busy, self._present).values() and time.monotonic() < deadline:
                time.sleep(0.05)

    def _choose_workers(self) -> None:
        found: list[tuple[str, dict[str, Any]]] = []
        while not found:
            self._wait_for_workers(1)
            with _scheduler_alive():
                everyone = self.client.scheduler_info(n_workers=-1)["workers"]
            found = sorted(everyone.items())[: self.resources.max_workers]
        self.addresses = [address for address, _ in found]
        self.workers = len(found)
        self.threads = sum(worker["nthreads"] for _, worker in found)
        own_limit = min(worker["memory_limit"] or MEMORY_LIMIT // (2 * len(found)) for _, worker in found)
        self.memory = min(self.resources.memory_bytes or own_limit, own_limit)
        self._check_versions(self.addresses)

    def _wait_for_workers(self, count: int) -> None:
        deadline = time.monotonic() + self.resources.worker_timeout
        while len(self._look()) < count:
            if time.monotonic() > deadline:
                workers = "no workers" if count == 1 else "too few workers for this job"
                raise TransientError(f"The cluster had {workers} for {self.resources.worker_timeout:g} s.")
            time.sleep(0.1)

    def _look(self) -> dict[str, int]:
        """The threads of each worker that the scheduler has now."""
        with _scheduler_alive():
            self._present: dict[str, int] = self.client.nthreads()
        self._looked = time.monotonic()
        return self._present

    def _wait_for(self, handles: Sequence[Any], stop_on_loss: bool) -> list[Any]:
        """``client.gather``, which by itself would wait for ever once the workers are gone."""
        fetching = self.client.gather(list(handles), asynchronous=True)
        results = asyncio.run_coroutine_threadsafe(fetching, self.client.loop.asyncio_loop)  # type: ignore[union-attr]
        try:
            while True:
                if time.monotonic() - self._looked >= _POLL_SECONDS:
                    self._watch_workers(stop_on_loss)
                if concurrent.futures.wait([results], _POLL_SECONDS).done or results.cancelled():
                    return results.result()
        except distributed.KilledWorker as error:
            self._losses += 4
            raise WorkersChanged("Several workers died while they had the same task.") from error
        except concurrent.futures.CancelledError as error:
            raise TransientError("The job's tasks were cancelled: the scheduler stopped or was restarted.") from error

    def _watch_workers(self, stop_on_loss: bool) -> None:
        lost = set(self.addresses) - set(self._look())
        if lost and stop_on_loss:
            self._losses += 1
            raise WorkersChanged(f"Lost {len(lost)} of {self.workers} worker(s).")
        if not self._present:
            self._wait_for_workers(1)
        if not self._pinned:
            self._check_versions(self._present)

    def _check_versions(self, addresses: Iterable[str]) -> None:
        def version() -> str:  # nested, so that it is sent whole to a worker that lacks the package
            try:
                import dmapdist
            except ImportError:
                return "no dmapdist"
            return f"dmapdist {dmapdist.__version__}"

        for address, found in self._ask_workers(version, set(addresses) - self._same_version).items():
            if found != f"dmapdist {__version__}":
                raise SettingsError(f"The worker at {address} has {found}, and this is dmapdist {__version__}.")
            self._same_version.add(address)

    def _check_requirements(self) -> None:
        for problem, passed in self._requirements:
            unchecked = [address for address in self.addresses if address not in passed]
            futures = [self._submit(problem, [], [address], pinned=True) for address in unchecked]
            answers = self.gather(futures) if futures else []
            if failed := [(address, answer) for address, answer in zip(unchecked, answers, strict=True) if answer]:
                address, answer = failed[0]
                raise SettingsError(f"{len(failed)} of {self.workers} worker(s), such as {address}, {answer}")
            passed.update(unchecked)

    def _ask_workers(self, question: Callable[..., Any], addresses: Iterable[str]) -> dict[str, Any]:
        """The answers of those that reply in time. Dask spends half a minute on connecting to a dead one."""

        async def ask(address: str) -> dict[str, Any]:
            with suppress(OSError):
                asking = self.client.run(question, workers=[address], on_error="ignore")
                return await asyncio.wait_for(asking, _ANSWER_SECONDS)
            return {}

        async def ask_all() -> list[dict[str, Any]]:
            return await asyncio.gather(*map(ask, addresses))

        replies = self.client.sync(ask_all) if addresses else []
        return {address: answer for reply in replies for address, answer in reply.items()}

    def _submit(self, function: Callable[..., Any], call: Sequence[Any], workers: list[str], pinned: bool) -> Any:
        key = f"dmapdist_{funcname(function).strip('_')}-{self._id}{next(self._numbers)}"
        with _scheduler_alive():
            future = self.client.submit(
                function, *call, key=key, workers=workers, allow_other_workers=not pinned,
                priority=self.resources.priority,
            )  # fmt: skip
        self._futures.add(future)
        return future


@contextmanager
def _scheduler_alive() -> Iterator[None]:
    try:
        yield
    except (OSError, ClosedClientError) as error:
        raise TransientError("Lost the connection to the scheduler.") from error
