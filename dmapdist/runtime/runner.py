"""Run batches of tasks on Dask's threads or on a cluster, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from dmapdist.progress import Stage

Handle = Any
"""A task's result where it was computed: on threads, the value itself."""


Result = TypeVar("Result")


class Routes(NamedTuple):
    """Between homes, in ascending order: those to which each sends, and those from which each receives."""

    destinations: list[list[int]]
    sources: list[list[int]]

    @classmethod
    def of(cls, sends: Sequence[Sequence[Any]]) -> "Routes":
        """``sends[p][q]`` is true if p has anything for q."""
        tables = sends, zip(*sends, strict=True)
        return cls(*([[home for home, any_ in enumerate(row) if any_] for row in table] for table in tables))

    @property
    def back(self) -> "Routes":
        return Routes(self.sources, self.destinations)


class Runner(ABC):
    """The defaults are for workers that see what the caller sees, and are never lost."""

    workers: int
    """Processes that hold data. One with the threads and memory of several others counts as that many."""
    threads: int
    """Tasks that can run at once, in all."""
    memory: int
    """The job's budget per worker, in bytes."""
    ceiling: float = float("inf")
    """The bytes that a job may not pass when it outgrows its plan. Workers have none, as they spill to disk."""
    in_process: bool
    """Tasks share the caller's memory."""

    @abstractmethod
    def map(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], homes: Sequence[int] | None = None
    ) -> list[Handle]:
        """Start a task per call. Handles among its arguments, also inside a list, arrive as values.

        Tasks with the same home prefer the same worker. By default the homes count up from 0.
        """

    @abstractmethod
    def gather(self, handles: Sequence[Handle]) -> list[Any]: ...

    @abstractmethod
    def run(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], stage: Stage | None = None
    ) -> list[Any]:
        """Run independent tasks wherever there is room, and fetch their results in order."""

    @abstractmethod
    def compute(self, collection: Any) -> None:
        """Compute a Dask collection for its side effects."""

    def hold(self, function: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> list[Handle]:
        """``map``, for results on which many more calls will build.

        Each call runs at most once, and perhaps not before the next ``gather``.
        """
        return self.map(function, calls)

    def exchange(self, letters: Sequence[Handle], routes: Routes) -> list[Handle]:
        """From each home's list, with an item for each of its destinations, to lists with one from each source.

        The handles must come from ``hold``.
        """
        items = [iter(sent) for sent in letters]
        return [[next(items[source]) for source in sources] for sources in routes.sources]

    def task(self, function: Callable[..., Any], *arguments: Any) -> Handle:
        """Start one task, at the first home."""
        return self.map(function, [arguments])[0]

    def fetch(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.gather([self.task(function, *arguments)])[0]

    def require(self, problem: Callable[[], str | None]) -> None:
        """Run a check on each worker, now and when others are taken on. It returns what is wrong, or None."""
        return None

    def survive(self, action: Callable[[], Result]) -> Result:
        """Run ``action``, and again with new workers and no older handles where Dask cannot make up for a loss."""
        return action()

    def expect(self, seconds: float) -> None:
        """Say how much work is ahead, in seconds on one core, so that a cluster which adapts can grow to suit it."""
        return None

    def note_progress(self) -> None:
        """Say that a checkpoint was saved, so that earlier losses do not count towards giving up."""
        return None

    def could_grow(self) -> bool:
        """Whether enough workers have joined to be worth raising ``WorkersChanged``."""
        return False

    @abstractmethod
    def settle(self) -> None:
        """After an error: drop all tasks and handles, and wait for the tasks that are running."""
