"""Get workers from a cluster that adapts its size to the tasks that are pending."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed.client import ClosedClientError

from dmapdist.errors import TransientError
from dmapdist.progress import log
from dmapdist.resources import Resources
from dmapdist.runtime.cluster.watch import Reminder, Watch

# By default Dask counts half a second for a kind of task that has never run, and adds a thread for every five seconds.
_TASKS_PER_THREAD = 10
_SECONDS_OF_WORK_PER_THREAD = 10.0
_MOST_THREADS = 256
_MOST_DOUBLINGS = 6
# Workers with less hold next to no data, however many they are.
_USEFUL_BYTES = 6e8


class Demand:
    """Placeholder tasks that no worker can run. A cluster of fixed size ignores them."""

    def __init__(self, watch: Watch, run_id: str, resources: Resources) -> None:
        self._watch, self._id, self._resources = watch, run_id, resources
        self._placeholders: list[Any] = []
        self._start_up = 0.0
        """How long the first worker took to come. Zero for a cluster that had some, and so may be of fixed size."""
        self._doublings = 0

    def wait_for_workers(self, count: int) -> dict[str, dict[str, Any]]:
        if len(present := self._watch.look()) >= count:
            return present
        timeout, began = self._resources.worker_timeout, time.monotonic()
        self._ask_for(self._threads() + 1)
        if not self._wait(lambda: len(self._watch.present) >= count, timeout):
            workers = "no workers" if count == 1 else "too few workers for this job"
            raise TransientError(f"The cluster had {workers} for {timeout:g} s.")
        self._start_up = self._start_up or time.monotonic() - began
        return self._watch.present

    def ask_for_work(self, seconds: float, threads: int) -> bool:
        """Ask for threads to suit this much work. Returns whether it has waited for them."""
        wanted = self._within_limits(int(seconds / _SECONDS_OF_WORK_PER_THREAD))
        if wanted <= threads or not self._ask_for(wanted) or not self._start_up:
            return False
        self._wait(lambda: self._threads() >= wanted, min(self._patience(), seconds / threads / 2))
        return True

    def double(self, memory: float) -> bool:
        """For a job that does not fit workers with this ``memory``. Returns whether any more have come."""
        threads, adapts = self._threads(), self._start_up or getattr(self._watch.client.cluster, "_adaptive", None)
        wanted, self._doublings = self._within_limits(2 * threads), self._doublings + 1
        if not adapts or wanted <= threads or memory < _USEFUL_BYTES or self._doublings > _MOST_DOUBLINGS:
            return False
        log.warning("The job does not fit %d worker(s). Asking for more.", len(self._watch.present))
        self._ask_for(wanted)
        self._wait(lambda: self._threads() >= wanted, self._patience())
        return self._threads() > threads

    def withdraw(self) -> None:
        with suppress(OSError, ClosedClientError):
            while self._placeholders:
                self._placeholders.pop().release()

    def _threads(self) -> int:
        return sum(worker["nthreads"] for worker in self._watch.present.values())

    def _within_limits(self, threads: int) -> int:
        most_workers = self._resources.max_workers or _MOST_THREADS
        return min(threads, _MOST_THREADS, most_workers * self._threads() // max(len(self._watch.present), 1))

    def _patience(self) -> float:
        """Workers that have not come by then are probably beyond the cluster's maximum."""
        return min(3 * self._start_up or self._resources.worker_timeout, self._resources.worker_timeout)

    def _ask_for(self, threads: int) -> bool:
        """False if as many had been asked for already."""
        numbers = range(len(self._placeholders), _TASKS_PER_THREAD * threads - _TASKS_PER_THREAD // 2)
        keys = [f"dmapdist_wants_workers-{self._id}{number}" for number in numbers]
        with self._watch.scheduler_alive():
            self._placeholders += keys and self._watch.client.map(abs, numbers, key=keys, resources={self._id: 1})
        return bool(keys)

    def _wait(self, is_enough: Callable[[], bool], seconds: float) -> bool:
        reminder = Reminder("workers to join", min(seconds / 2, 5))
        while not is_enough():
            if reminder.tick() > seconds:
                return False
            time.sleep(min(0.1 + reminder.seconds / 20, 1))
            self._watch.look()
        return True
