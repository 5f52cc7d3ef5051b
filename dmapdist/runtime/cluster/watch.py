"""Wait for a cluster without ever stalling in silence. Dask's own calls wait for as long as a process is frozen."""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import distributed
from distributed.client import ClosedClientError

from dmapdist.errors import TransientError, WorkersChanged
from dmapdist.progress import log

POLL_SECONDS = 2.0
_TICK_SECONDS = 0.25
_ANSWER_SECONDS = 3.0
_SECONDS_BETWEEN_LINES = 30.0
# The shares of worker_timeout for which each may be silent. The rest is for going on, or for ending in good order.
_WORKER_PATIENCE, _SCHEDULER_PATIENCE = 0.5, 0.8
# Heartbeats come up to this far apart.
_LEAST_PATIENCE = 5.0


class Reminder:
    """Counts the time spent waiting, and says now and then what for. It stands still while the client is suspended."""

    def __init__(self, what: str, first: float = _SECONDS_BETWEEN_LINES) -> None:
        self.what, self.seconds = what, 0.0
        self._due, self._ticked = min(first, _SECONDS_BETWEEN_LINES), time.monotonic()

    def tick(self, say: Callable[..., None] = log.info) -> float:
        now = time.monotonic()
        self.seconds, self._ticked = self.seconds + min(now - self._ticked, 2 * POLL_SECONDS + 1), now
        if self.seconds >= self._due:
            self._due = self.seconds + _SECONDS_BETWEEN_LINES
            say("waiting: %.0f s so far for %s", self.seconds, self.what)
        return self.seconds


class Watch:
    def __init__(self, client: distributed.Client, timeout: float) -> None:
        self.client, self.timeout = client, timeout
        self.present: dict[str, dict[str, Any]] = {}
        """What the scheduler last said of each worker that is not frozen."""
        self.frozen: set[str] = set()
        self.scheduler_is_lost = self.is_on_workers_network = False
        self.on_look: Callable[[], None] = lambda: None
        self._looked = 0.0
        self._silences: dict[str, tuple[float, Reminder]] = {}
        self._processor_seconds: dict[str, tuple[float, float]] = {}
        """Of silent workers, with how long they had been silent when it was read."""

    def look(self) -> dict[str, dict[str, Any]]:
        async def identify() -> dict[str, Any]:
            if self.client.scheduler is None:
                raise ClosedClientError
            return await self.client.scheduler.identity(n_workers=-1)

        patience = max(_SCHEDULER_PATIENCE * self.timeout, _LEAST_PATIENCE)
        reminder = Reminder("the scheduler to answer", patience / 2)
        with self.scheduler_alive():
            answer = self._start(identify())
            while not _ends(answer):
                if reminder.tick(log.warning) >= patience:
                    answer.cancel()
                    self.scheduler_is_lost = True
                    raise TransientError(f"The scheduler has not answered for {reminder.seconds:.0f} s.")
            cluster = answer.result()
            # Behind a gateway or a tunnel the scheduler goes by another address, and the workers' mean nothing here.
            self.is_on_workers_network = self.client.direct_to_workers or (
                self.client.direct_to_workers is None and cluster["address"] == self.client.scheduler.address  # type: ignore[union-attr]
            )
        self._note_silences(cluster["workers"])
        self.present = {address: worker for address, worker in cluster["workers"].items() if address not in self.frozen}
        self._looked = time.monotonic()
        return self.present

    def check(self, needed: Collection[str], used: Collection[str] = ()) -> None:
        """Raises if a ``needed`` worker is lost. Dask makes up for one that is only ``used``, unless it froze."""
        before = set(self.frozen)
        lost = set(needed) - set(self.look())
        if frozen := (self.frozen - before) | self.frozen & {*needed, *used}:
            raise WorkersChanged(f"Leaving out the frozen worker at {', '.join(sorted(frozen))}.")
        if lost:
            raise WorkersChanged(f"Lost {len(lost)} of {len(needed)} worker(s).")
        self.on_look()

    def wait(self, work: Awaitable[Any], what: str, needed: Collection[str], used: Collection[str] = ()) -> Any:
        with self.scheduler_alive():
            result, reminder = self._start(work), Reminder(what)
        try:
            while True:
                if time.monotonic() - self._looked >= POLL_SECONDS:
                    self.check(needed, used)
                if _ends(result):
                    return result.result()
                reminder.tick()
        except concurrent.futures.CancelledError as error:
            raise TransientError("The job's tasks were cancelled: the scheduler stopped or was restarted.") from error
        except Exception:  # but after Ctrl-C a checkpoint may still need the work
            result.cancel()
            raise

    def gather(self, futures: Sequence[Any], needed: Collection[str], used: Collection[str] = ()) -> list[Any]:
        async def fetch() -> list[Any]:
            return await self.client.gather(list(futures), asynchronous=True)

        names = {str(future.key).partition("-")[0] for future in futures if isinstance(future, distributed.Future)}
        return self.wait(fetch(), f"the tasks {', '.join(sorted(names))}", needed, used)

    def ask(self, question: Callable[..., Any], addresses: Iterable[str], nanny: bool = False) -> dict[str, Any]:
        """The answers of those that reply in time. Dask spends half a minute on connecting to a dead one."""

        async def ask_one(address: str) -> dict[str, Any]:
            with suppress(OSError, KeyError):
                asking = self.client.run(question, workers=[address], nanny=nanny, on_error="ignore")
                return await asyncio.wait_for(asking, _ANSWER_SECONDS)
            return {}

        async def ask_all() -> list[dict[str, Any]]:
            return await asyncio.gather(*map(ask_one, addresses))

        replies = self.client.sync(ask_all) if addresses else []
        return {address: answer for reply in replies for address, answer in reply.items()}

    @contextmanager
    def scheduler_alive(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ClosedClientError, concurrent.futures.CancelledError) as error:
            self.scheduler_is_lost = True
            raise TransientError("Lost the connection to the scheduler.") from error

    def _start(self, work: Any) -> concurrent.futures.Future:
        if self.client.status != "running":
            work.close()
            raise ClosedClientError
        return asyncio.run_coroutine_threadsafe(work, self.client.loop.asyncio_loop)  # type: ignore[union-attr]

    def _note_silences(self, workers: dict[str, dict[str, Any]]) -> None:
        """A worker is frozen once it has long sent no heartbeat, and its process uses no processor either."""
        patience = max(_WORKER_PATIENCE * self.timeout, _LEAST_PATIENCE)
        self.frozen &= set(workers)
        silent = {}
        for address, worker in workers.items():
            seen, reminder = self._silences.get(address, (None, None))
            if reminder is None or seen != worker["last_seen"]:
                self._silences[address] = worker["last_seen"], Reminder(f"a heartbeat from {address}", patience / 2)
                self._processor_seconds.pop(address, None)
                self.frozen.discard(address)
            elif address not in self.frozen and reminder.tick(log.warning) >= patience / 2:
                silent[address] = reminder.seconds

        def processor_seconds(dask_worker: Any) -> float:  # nested, so that it is sent whole
            import psutil

            return sum(psutil.Process(dask_worker.pid).cpu_times()[:2])

        # Code that holds the GIL stops the heartbeats too. The nanny, a process of its own, can tell the difference.
        known = self._processor_seconds
        due = [one for one, seconds in silent.items() if one not in known or seconds >= known[one][1] + patience / 2]
        answers = self.ask(processor_seconds, [one for one in due if workers[one]["nanny"]], nanny=True)
        for address in due:
            if address in known and answers.get(address, 0.0) <= known[address][0]:
                self.frozen.add(address)
            known[address] = answers.get(address, 0.0), silent[address]


def _ends(result: concurrent.futures.Future) -> bool:
    return bool(concurrent.futures.wait([result], _TICK_SECONDS).done) or result.cancelled()
