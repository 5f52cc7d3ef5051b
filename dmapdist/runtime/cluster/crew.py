"""The client's side of a crew: workers that hold a solver's partitions and exchange rows among themselves.

A solve makes thousands of short calls, and as Dask tasks each would cost the scheduler milliseconds. Here a call is
only noted. When a result is wanted, one *round* gives every member its list of orders, and brings their reports back.
"""

import asyncio
import itertools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import distributed
from dask.utils import funcname

from dmapdist.errors import WorkersChanged
from dmapdist.runtime.cluster import member, messages
from dmapdist.runtime.cluster.messages import COLLECT, FREE, POST, REPORT, RUN, SEND, Failure, LinkBroken, Round
from dmapdist.runtime.cluster.tasks import Tasks
from dmapdist.runtime.cluster.team import Team
from dmapdist.runtime.cluster.watch import Watch
from dmapdist.runtime.runner import Routes

_GREETING_SECONDS, _PARTING_SECONDS = 5.0, 2.0


class Held:
    """The handle of a value that members hold, for as long as it lives."""

    __slots__ = ("crew", "key", "ranks")

    def __init__(self, crew: "Crew", rank: int) -> None:
        self.crew, self.key, self.ranks = crew, next(crew.keys), [rank]
        crew.held.add(self.key)

    def __del__(self) -> None:
        self.crew.held.discard(self.key)
        self.crew.orders.extend((rank, (FREE, self.key)) for rank in self.ranks)


def has_held(calls: Sequence[Sequence[Any]]) -> bool:
    found: list[Held] = []

    def note(handle: Held) -> int:
        found.append(handle)
        return handle.key

    messages.seal(len, calls, [Held], note)
    return bool(found)


class WorkerTraceback(Exception):
    """Where on a worker an error was raised."""


class Crew:
    def __init__(self, name: str, team: Team, watch: Watch, tasks: Tasks) -> None:
        self.keys = itertools.count()
        self.held: set[int] = set()
        self.orders: deque[tuple[int, tuple]] = deque()
        """With their ranks. Any leading part is complete in itself, so Ctrl-C may fall anywhere."""
        self._name, self._team, self._watch, self._tasks, self._client = name, team, watch, tasks, watch.client
        self._members = [
            tasks.start_on(address, member.serve, name, team, rank) for rank, address in enumerate(team.addresses)
        ]
        self._adopted: weakref.WeakKeyDictionary[distributed.Future, Held] = weakref.WeakKeyDictionary()
        self._hand_overs: list[tuple[distributed.Future, int, int]] = []
        self._one_round_at_a_time = asyncio.Lock()
        self._started = self._direct = False
        self._greeting: asyncio.Task | None = None
        self._latest = ""

    def map(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], homes: Sequence[int]) -> list[Held]:
        self._latest = funcname(function).strip("_")
        return [self._note(function, call, self._team.rank_of(home)) for call, home in zip(calls, homes, strict=True)]

    def exchange(self, letters: Sequence[Held], routes: Routes) -> list[Held]:
        number, results = next(self.keys), [Held(self, self._team.rank_of(home)) for home in range(len(letters))]
        posts = [
            (sent.ranks[0], (POST, sent.key, number, home, routes.destinations[home]))
            for home, sent in enumerate(letters)
        ]
        collections = [
            (result.ranks[0], (COLLECT, result.key, number, home, routes.sources[home]))
            for home, result in enumerate(results)
        ]
        self.orders.extend(posts + collections)
        return results

    def gather(self, handles: Sequence[Held]) -> list[Any]:
        """Carry out all that has been noted."""
        self.orders.extend((handle.ranks[0], (REPORT, handle.key)) for handle in handles)
        try:
            if not self._started:
                self._watch.wait(self._start(), "the workers to have a thread free", self._team.addresses)
            if tasks := self._start_hand_overs():
                self._watch.gather(tasks, self._team.addresses)
            reports = self._watch.wait(self._round(), f"the workers to finish {self._latest}", self._team.addresses)
        except LinkBroken as error:
            self._watch.check(self._team.addresses)
            raise WorkersChanged(f"Lost a worker, or the way to one: {error}.") from error
        values = {key: value for _, frames in reports for key, value in messages.unpack(frames).items()}
        results = [values[handle.key] for handle in handles]
        for result in results:
            if isinstance(result, Failure):
                raise result.error from WorkerTraceback(result.trace)
        return results

    def catch_up(self) -> None:
        """Let the members free what the client has let go. A loss matters only once they are needed again."""
        if self._started and self.orders:
            with suppress(WorkersChanged):
                self.gather([])

    def dismiss(self) -> None:
        """See the members off, so that a cluster which is closed straight after the job has no task running."""

        async def last_round() -> None:
            ranks = reversed(range(len(self._members)))
            await self._pass_on([(rank, messages.pack(None)) for rank in ranks])
            while not all(task.done() for task in self._members):
                await asyncio.sleep(0.005)

        if self._started and self._watch.present.keys() >= set(self._team.addresses):
            with suppress(Exception):
                self._client.sync(last_round, callback_timeout=_PARTING_SECONDS)

    def close(self) -> None:
        for task in self._members:
            task.release()

    def _note(self, function: Callable[..., Any], call: Sequence[Any], rank: int) -> Held:
        inputs: dict[int, None] = {}

        def refer(given: Held | distributed.Future) -> int | None:
            handle = given if isinstance(given, Held) else self._adopt(given, rank)
            if handle is None:
                return None
            if handle.crew is not self:
                raise WorkersChanged("The workers that held a result have been replaced.")
            if rank not in handle.ranks:
                # A value that many need spreads from those that have it, as a tree.
                sender = handle.ranks[(len(handle.ranks) - 1) // messages.FAN_OUT]
                self.orders.append((sender, (SEND, handle.key, rank)))
                handle.ranks.append(rank)
            inputs[handle.key] = None
            return handle.key

        sealed = messages.seal(function, call, (Held, distributed.Future), refer)
        result = Held(self, rank)
        self.orders.append((rank, (RUN, result.key, sealed, list(inputs))))
        return result

    def _adopt(self, future: distributed.Future, rank: int) -> Held | None:
        if future not in self._adopted and future in self._tasks:
            handle = Held(self, rank)
            self.held.remove(handle.key)  # Dask can make it again
            self._hand_overs.append((future, handle.key, rank))
            self._adopted[future] = handle
        return self._adopted.get(future)

    def _start_hand_overs(self) -> list[distributed.Future]:
        tasks = [
            self._tasks.start_on(self._team.addresses[rank], member.hand_over, self._name, key, future)
            for future, key, rank in self._hand_overs
        ]
        self._hand_overs.clear()
        return tasks

    async def _start(self) -> None:
        try:
            keys = [task.key for task in self._members]
            await self._client.run(member.await_start, self._name, keys, workers=self._team.addresses)
        except OSError as error:
            raise LinkBroken(repr(error)) from error
        self._started = True
        if self._watch.is_on_workers_network:
            self._greeting = asyncio.create_task(self._greet())

    async def _greet(self) -> None:
        """Rounds go through the scheduler unless, and until, every member has answered the client directly."""
        with suppress(Exception):
            greetings = (getattr(self._client.rpc(address), self._name)() for address in self._team.addresses)
            answers = await asyncio.wait_for(asyncio.gather(*greetings), _GREETING_SECONDS)
            self._direct = set(answers) == {self._name}

    async def _round(self) -> Round:
        async with self._one_round_at_a_time:
            by_rank = defaultdict(list)
            while self.orders:
                rank, order = self.orders.popleft()
                by_rank[rank].append(order)
            # The last ranks pass the orders on, because the first has the calls that cannot be shared out.
            orders = [(rank, messages.pack(by_rank[rank])) for rank in sorted(by_rank, reverse=True)]
            return await self._pass_on(orders)

    async def _pass_on(self, orders: Round) -> Round:
        return await messages.pass_on(orders, messages.FAN_OUT if self._direct else 1, self._ask)

    async def _ask(self, rank: int, orders: Round) -> Any:
        address = self._team.addresses[rank]
        if self._direct:
            return await getattr(self._client.rpc(address), self._name)(orders=orders)
        if self._client.scheduler is None:
            raise LinkBroken("the client is closed")
        return await self._client.scheduler.proxy(worker=address, msg={"op": self._name, "orders": orders})
