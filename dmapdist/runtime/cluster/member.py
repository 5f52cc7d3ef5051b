"""A worker's part in a crew: hold values, run each call once its inputs are here, and send results to peers.

Calls run on the worker's own threads, in turn with everyone's tasks. None ever waits there, so jobs cannot deadlock.
"""

import asyncio
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any

import distributed
from distributed.comm import Comm, connect
from distributed.core import Status

from dmapdist.runtime.allocator import reusing_memory
from dmapdist.runtime.cluster import messages
from dmapdist.runtime.cluster.messages import COLLECT, FREE, REPORT, RUN, SEND, Failure, Frames, LinkBroken, Round
from dmapdist.runtime.cluster.store import Store
from dmapdist.runtime.cluster.team import Team

_POLL_SECONDS = 0.25
# How long a member keeps a thread while it has calls ready, before others' tasks get a turn.
_TURN_SECONDS = 0.1
# A task that has not reached its worker by then never will.
_ARRIVAL_SECONDS = 30.0
# What waits to be sent cannot be spilled, so calls pause while it is more than this share of the budget.
_UNSENT_SHARE = 0.05

Key = int | tuple[int, int, int]
"""A handle's, or a letter's: its exchange, source and destination."""


def serve(name: str, team: Team, rank: int) -> None:
    """The task that keeps a member alive, until the client dismisses it, releases it or dies.

    It takes no thread from the worker, and an adaptive cluster does not retire a worker that has such a task.
    """
    worker = distributed.get_worker()
    task, member = worker.state.tasks[worker.get_current_task()], Member(worker, name, team, rank)
    distributed.secede()
    with reusing_memory():
        worker.handlers[name] = member.handle
        try:
            while task.state in ("executing", "long-running") and worker.status not in (Status.closing, Status.closed):
                if member.dismissed.wait(_POLL_SECONDS):
                    break
                member.store.make_room()
        finally:
            del worker.handlers[name]
            member.close()


async def await_start(name: str, keys: list[str], dask_worker: distributed.Worker) -> None:
    """Until the member is there, or its task, which has one of these keys, has come and gone."""
    started = time.monotonic()
    while name not in dask_worker.handlers:
        waited = time.monotonic() - started
        if waited > _ARRIVAL_SECONDS and not any(key in dask_worker.state.tasks for key in keys):
            return
        await asyncio.sleep(min(0.005 + waited / 10, _POLL_SECONDS))


def hand_over(name: str, key: int, value: Any) -> None:
    """A task that gives the member the result of another task."""
    handler: Any = distributed.get_worker().handlers[name]
    handler.__self__.accept(key, value)


class _Job:
    __slots__ = ("inputs", "missing", "order")

    def __init__(self, order: tuple) -> None:
        self.order, self.missing = order, 0
        self.inputs: list[Key] = order[3] if order[0] == RUN else [order[1]]
        if order[0] == COLLECT:
            _, _, exchange, home, sources = order
            self.inputs = [(exchange, source, home) for source in sources]


class Member:
    def __init__(self, worker: distributed.Worker, name: str, team: Team, rank: int) -> None:
        self.store = Store(worker, name, team.budgets[rank])
        self.dismissed = threading.Event()
        self._worker, self._name, self._team, self._rank = worker, name, team, rank
        self._loop: asyncio.AbstractEventLoop = worker.loop.asyncio_loop  # type: ignore[attr-defined]
        self._lock = threading.Condition()
        self._here: set[Key] = set()
        self._freed: set[Key] = set()
        self._uses: Counter[Key] = Counter()
        self._waiting: dict[Key, list[_Job]] = defaultdict(list)
        self._ready: list[_Job] = []
        """A stack, so that a partition goes as far as it can while it is in memory."""
        self._unfinished = self._turns = self._running = self._unsent_bytes = 0
        self._reports: dict[int, Any] = {}
        self._outboxes: dict[int, deque[tuple[Key, Frames]]] = defaultdict(deque)
        self._broken: str | None = None
        # The rest belongs to the event loop.
        self._changed = asyncio.Event()
        self._links: dict[int, Comm] = {}
        self._senders: set[asyncio.Task] = set()

    async def handle(self, comm: Comm, orders: Round | None = None, peer: str | None = None) -> Any:
        """A round, answered with reports or with why it failed; a peer's stream of values; or only a greeting."""
        if peer:
            return await self._receive(comm, peer)
        if not orders:
            return self._name
        try:
            others = messages.pass_on(list(orders[1:]), messages.FAN_OUT, self._ask)
            reports, own = await asyncio.gather(others, self._carry_out(orders[0][1]))
        except LinkBroken as error:
            return str(error)
        return messages.on_wire([(orders[0][0], own), *reports])

    def accept(self, key: Key, value: Any) -> None:
        self.store.put(key, value)
        with self._lock:
            self._here.add(key)
            jobs = self._waiting.pop(key, [])
            for job in jobs:
                job.missing -= 1
            self._schedule([job for job in jobs if not job.missing])

    def close(self) -> None:
        """Waits for the calls that are running, which may be writing to scratch space."""
        self._break("a worker has left the job")
        with self._lock:
            self._lock.wait_for(lambda: not self._running)
        self.store.close()
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._hang_up)

    async def _ask(self, rank: int, orders: Round) -> Any:
        return await getattr(self._worker.rpc(self._team.addresses[rank]), self._name)(orders=orders)

    async def _carry_out(self, frames: Frames) -> Frames:
        if (orders := messages.unpack(frames)) is None:
            self.dismissed.set()
            return frames
        jobs = [_Job(order) for order in orders if order[0] != FREE]
        freed = {order[1] for order in orders if order[0] == FREE}
        freed.update(letter for job in jobs if job.order[0] == COLLECT for letter in job.inputs)
        with self._lock:
            for job in jobs:
                for key in job.inputs:
                    self._uses[key] += 1
                    if key not in self._here:
                        self._waiting[key].append(job)
                        job.missing += 1
            self._freed.update(freed)
            self._unfinished += len(jobs)
            self.store.drop(self._unused(freed))
            self._schedule([job for job in jobs if not job.missing])
        while self._unfinished and not self._broken:
            await self._changed.wait()
            self._changed.clear()
        if self._broken:
            raise LinkBroken(self._broken)
        reports, self._reports = self._reports, {}
        return messages.pack(reports)

    def _unused(self, keys: Iterable[Key]) -> list[Key]:
        """Forget those that the client has let go and that no call here still needs."""
        unused = [key for key in keys if key in self._freed and key in self._here and not self._uses[key]]
        for key in unused:
            self._freed.remove(key)
            self._here.remove(key)
            del self._uses[key]
        return unused

    def _schedule(self, jobs: list[_Job]) -> None:
        """In the client's order, but calls last, since a peer may be waiting for the rest."""
        self._ready += sorted(jobs, key=lambda job: job.order[0] == RUN)[::-1]
        while self._may_work() and self._turns < min(self._worker.state.nthreads, self._running + len(self._ready)):
            self._turns += 1
            self._worker.executor.submit(self._take_turn)

    def _may_work(self) -> bool:
        return not self._broken and self._unsent_bytes <= _UNSENT_SHARE * self._team.budgets[self._rank]

    def _take_turn(self) -> None:
        deadline = time.monotonic() + _TURN_SECONDS
        while True:
            with self._lock:
                is_over = time.monotonic() > deadline and self._ready and self._ready[-1].order[0] == RUN
                if not self._may_work() or not self._ready or is_over:
                    self._turns -= 1
                    return self._schedule([])
                job = self._ready.pop()
                self._running += 1
            try:
                self._do(job)
                with self._lock:
                    self._uses.subtract(job.inputs)
                    unused = self._unused({*job.inputs, job.order[1]})
                self.store.drop(unused)
            except Exception as error:  # such as a spill file that cannot be read
                self._break(f"{self._worker.address} failed with {error!r}")
            with self._lock:
                self._running -= 1
                self._lock.notify_all()
                self._finish(1)

    def _do(self, job: _Job) -> None:
        self.store.make_room()
        kind, key, values = job.order[0], job.order[1], self.store.get(job.inputs)
        failure = next((value for value in values.values() if isinstance(value, Failure)), None)
        if kind == RUN:
            self.accept(key, failure or _call(job.order[2], values))
        elif kind == COLLECT:
            self.accept(key, failure or list(values.values()))
        elif kind == REPORT:
            self._reports[key] = values[key]
        elif kind == SEND:
            self._deliver(key, values[key], job.order[2])
        else:
            _, _, exchange, home, destinations = job.order
            for place, destination in enumerate(destinations):
                letter = failure or values[key][place]
                self._deliver((exchange, home, destination), letter, self._team.rank_of(destination))

    def _deliver(self, key: Key, value: Any, rank: int) -> None:
        if rank == self._rank:
            return self.accept(key, value)
        frames = messages.pack(value)
        with self._lock:
            self._unfinished += 1
            self._unsent_bytes += sum(map(len, frames))
            self._outboxes[rank].append((key, frames))
            if len(self._outboxes[rank]) == 1:
                self._loop.call_soon_threadsafe(self._start_sending, rank)

    def _finish(self, count: int) -> None:
        with self._lock:
            self._unfinished -= count
            if not self._unfinished:
                self._loop.call_soon_threadsafe(self._changed.set)

    def _break(self, reason: str) -> None:
        self._broken = self._broken or reason
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._changed.set)

    def _start_sending(self, rank: int) -> None:
        self._senders.add(sender := asyncio.create_task(self._send(rank)))
        sender.add_done_callback(self._senders.discard)

    async def _send(self, rank: int) -> None:
        """Values stay in the outbox until they are written, so each peer has one sender at a time."""
        outbox, address = self._outboxes[rank], self._team.addresses[rank]
        try:
            if rank not in self._links:
                self._links[rank] = await connect(address, **self._worker.connection_args)
                await self._links[rank].write({"op": self._name, "peer": self._worker.address, "reply": False})
            while True:
                with self._lock:
                    values = list(outbox)
                await self._links[rank].write(messages.on_wire(values))
                if (stream := getattr(self._links[rank], "stream", None)) and stream.writing():
                    await stream.write(b"")  # Dask's write only buffers
                with self._lock:
                    self._unsent_bytes -= sum(sum(map(len, outbox.popleft()[1])) for _ in values)
                    self._schedule([])
                    self._finish(len(values))
                    if not outbox:
                        return
        except Exception as error:
            self._break(f"{self._worker.address} cannot send to {address} ({error})")

    async def _receive(self, comm: Comm, peer: str) -> None:
        try:
            while not self._broken:
                await self._accept_message(comm)
        except Exception as error:
            self._break(f"{self._worker.address} lost its connection from {peer} ({type(error).__name__})")
        comm.abort()

    async def _accept_message(self, comm: Comm) -> None:
        for key, frames in await comm.read():
            self.accept(key, messages.unpack(frames))

    def _hang_up(self) -> None:
        for sender in self._senders:
            sender.cancel()
        for link in self._links.values():
            link.abort()


def _call(call: bytes, values: dict[Key, Any]) -> Any:
    try:
        return messages.run_sealed(call, values, values.values())
    except BaseException as error:
        return Failure.of(error)
