"""Run on a ``distributed`` cluster whose workers come and go."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import distributed
from dask.utils import format_bytes
from distributed.client import ClosedClientError

from dmapdist.errors import ResourceError, SettingsError, TransientError, WorkersChanged
from dmapdist.progress import Stage, log
from dmapdist.resources import Resources
from dmapdist.runtime.cluster.crew import Crew, Held, has_held
from dmapdist.runtime.cluster.demand import Demand
from dmapdist.runtime.cluster.tasks import Tasks
from dmapdist.runtime.cluster.team import Team, choose_team
from dmapdist.runtime.cluster.watch import Watch
from dmapdist.runtime.runner import Result, Routes, Runner
from dmapdist.version import __version__

_SETTLE_SECONDS = 10.0
_MOST_LOSSES = 8
# A restart repeats the sort and the assembly, which one more worker among many would not repay.
_WORTHWHILE_GROWTH = 1.2
_PROGRESS_STEPS = 8


class Cluster(Runner):
    """Calls go to the crew while it holds partitions. Otherwise they are tasks, which Dask redoes after a loss."""

    in_process = False

    def __init__(self, client: distributed.Client, resources: Resources) -> None:
        self.client, self.resources = client, resources
        self._same_version: set[str] = set()
        self._requirements: list[tuple[Callable[[], str | None], set[str]]] = []
        self._restartable, self._losses, self._too_little = False, 0, 0
        self._watch = Watch(client, resources.worker_timeout)
        self._tasks = Tasks(self._watch, resources.priority)
        self._demand = Demand(self._watch, self._tasks.id, resources)
        self._crew: Crew | None = None
        try:
            self._choose_workers()
        except BaseException:
            self.close()
            raise
        self._watch.on_look = self._follow_workers

    def map(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], homes: Sequence[int] | None = None
    ) -> list[Any]:
        homes = range(len(calls)) if homes is None else homes
        if self._crew and self._crew.held:
            return self._crew.map(function, calls, homes)
        addresses = [self._team.addresses[self._team.rank_of(home)] for home in homes]
        return [
            self._tasks.start(function, [call], [address], self._pinned)[0]
            for call, address in zip(calls, addresses, strict=True)
        ]

    def hold(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> list[Any]:
        assert self._crew
        return self._crew.map(function, calls, range(len(calls)))

    def exchange(self, letters: Sequence[Any], routes: Routes) -> list[Any]:
        assert self._crew
        return self._crew.exchange(letters, routes)

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        held = [handle for handle in handles if isinstance(handle, Held)]
        others = [handle for handle in handles if not isinstance(handle, Held)]
        from_crew, from_tasks = iter(held and held[0].crew.gather(held)), iter(others and self._wait_for(others))
        return [next(from_crew if isinstance(handle, Held) else from_tasks) for handle in handles]

    def run(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], stage: Stage | None = None
    ) -> list[Any]:
        assert self._crew
        step = self.threads * -(-len(calls) // (self.threads * (_PROGRESS_STEPS if stage else 1)))
        futures, results = None, []
        # A pass long enough to report its progress should outlast a lost worker.
        if not self._crew.held or (stage and not has_held(calls)):
            self._crew.catch_up()
            futures = self._tasks.start(function, calls, self._team.addresses, self._pinned)
        for start in range(0, len(calls), step or 1):
            wave = slice(start, start + step)
            results += self.gather(futures[wave] if futures else self.hold(function, calls[wave]))
            if stage:
                stage.advance(len(results) / len(calls))
        return results

    def compute(self, collection: Any) -> None:
        self._wait_for(self._tasks.compute(collection, self._team.addresses, self._pinned))

    def require(self, problem: Callable[[], str | None]) -> None:
        self._requirements.append((problem, set()))
        self.survive(lambda: None)

    def survive(self, action: Callable[[], Result]) -> Result:
        if self._restartable:
            return action()
        self._restartable, most_workers, refusal = True, len(self._team.addresses), ""
        try:
            # Older handles may have gone with a lost worker, so such a loss must still be found by a wait.
            team = self._best_team(self._watch.look())
            choose = not self._crew or bool(team and set(self._team.addresses) < set(team.addresses))
            while True:
                try:
                    if choose:
                        self._choose_workers()
                    choose = True
                    self._check_requirements()
                    return action()
                except WorkersChanged as change:
                    self._losses += 1
                    if self._losses > _MOST_LOSSES:
                        raise TransientError(
                            f"{change} That is too many losses with no progress in between. The usual cause is the "
                            "workers' memory limit. Give them more memory or fewer threads, lower memory_limit, or "
                            "store the input in smaller chunks."
                        ) from change
                    log.warning("%s Going on from the last checkpoint.", change)
                except ResourceError as error:
                    if not self._find_more_memory(most_workers, str(error) != refusal):
                        raise
                    refusal = str(error)
                self.settle()
        finally:
            self._restartable = False

    def expect(self, seconds: float) -> None:
        if self._demand.ask_for_work(seconds, self.threads) and self.could_grow():
            self.note_progress()
            raise WorkersChanged("More workers have joined.")

    def note_progress(self) -> None:
        self._losses = 0

    def could_grow(self) -> bool:
        joined = self._restartable and not set(self._watch.present) <= self._considered
        team = joined and self._best_team(self._watch.present)
        return bool(team and team.threads >= _WORTHWHILE_GROWTH * self.threads)

    def settle(self) -> None:
        run_id, deadline = self._tasks.id, time.monotonic() + _SETTLE_SECONDS

        def busy(dask_worker: Any) -> bool:
            return any(run_id in str(task.key) for task in dask_worker.state.all_running_tasks)

        self._release()
        if self.client.status != "running" or self._watch.scheduler_is_lost:
            return
        with suppress(OSError, ClosedClientError):
            waiting = list(self._watch.present)
            while waiting and time.monotonic() < deadline:
                time.sleep(0.05)
                waiting = [address for address, answer in self._watch.ask(busy, waiting).items() if answer]

    def close(self) -> None:
        if self._crew:
            self._crew.dismiss()
        self._release()
        self._demand.withdraw()

    def _release(self) -> None:
        self._crew = None
        self._tasks.release()

    def _best_team(self, workers: dict[str, dict[str, Any]]) -> Team | None:
        return choose_team(workers, self.resources, self._too_little) or choose_team(workers, self.resources)

    def _choose_workers(self) -> None:
        present = self._demand.wait_for_workers(1)
        team = self._best_team(present)
        assert team
        for address, memory in team.too_small.items():
            log.warning("Leaving out the worker at %s, which has only %s of memory.", address, format_bytes(memory))
        self._team, self._considered = team, set(present)
        self.workers, self.threads, self.memory = len(team.shares), team.threads, team.memory
        # Dask lets any idle worker steal a task that is not pinned.
        self._pinned = bool(self.resources.max_workers or team.too_small or self._watch.frozen)
        self._check_versions(team.addresses)
        if self._crew:
            self._crew.close()
        self._crew = Crew(self._tasks.name("crew"), team, self._watch, self._tasks)

    def _find_more_memory(self, most_workers: int, growth_has_helped: bool) -> bool:
        """For a job that does not fit: leave the smallest workers out, or wait for more. False if neither can be."""
        count = len(self._team.addresses)
        if choose_team(self._watch.look(), self.resources, self.memory):
            self._too_little = self.memory
            return True
        if count < most_workers and not self._too_little:
            log.warning("The job does not fit the %d worker(s) left. Waiting for another.", count)
            self._demand.wait_for_workers(len(self._considered) + 1)
            return True
        return growth_has_helped and self._demand.double(self.memory)

    def _follow_workers(self) -> None:
        if not self._watch.present:
            self._demand.wait_for_workers(1)
        if not self._pinned:
            self._check_versions(self._watch.present)
            team = set(self._watch.present) - self._considered and self._best_team(self._watch.present)
            if team and team.too_small and self._restartable and not (self._crew and self._crew.held):
                raise WorkersChanged("A worker has joined that is too small for the job's tasks.")

    def _wait_for(self, futures: Sequence[Any]) -> list[Any]:
        addresses = self._team.addresses
        try:
            return self._watch.gather(futures, addresses if self._pinned else (), addresses)
        except distributed.KilledWorker as error:
            self._losses += 3
            raise WorkersChanged("Several workers died while they had the same task.") from error

    def _check_versions(self, addresses: Iterable[str]) -> None:
        def version() -> str:  # nested, so that it is sent whole to a worker that lacks the package
            try:
                import dmapdist
            except ImportError:
                return "no dmapdist"
            return f"dmapdist {dmapdist.__version__}"

        for address, found in self._watch.ask(version, set(addresses) - self._same_version).items():
            if found != f"dmapdist {__version__}":
                raise SettingsError(f"The worker at {address} has {found}, and this is dmapdist {__version__}.")
            self._same_version.add(address)

    def _check_requirements(self) -> None:
        assert self._crew
        addresses, homes = self._team.addresses, self._team.shares
        for problem, passed in self._requirements:
            unchecked = [rank for rank, address in enumerate(addresses) if address not in passed]
            answers = self.gather(self._crew.map(problem, [()] * len(unchecked), list(map(homes.index, unchecked))))
            if failed := [(addresses[rank], answer) for rank, answer in zip(unchecked, answers, strict=True) if answer]:
                address, answer = failed[0]
                raise SettingsError(f"{len(failed)} of {len(addresses)} worker(s), such as {address}, {answer}")
            passed.update(addresses)
