"""Ordinary Dask tasks, which the scheduler places, and runs again after a loss."""

import itertools
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import distributed
from dask.utils import funcname
from distributed.client import ClosedClientError

from dmapdist.runtime.cluster.messages import run_sealed, seal
from dmapdist.runtime.cluster.watch import Watch

# Dask warns of graphs over 10 MB.
_GRAPH_BYTES = 4e6


class Tasks:
    """Those of one job, whose ``id`` is in every key. Calls are sealed, or the scheduler would unpickle each."""

    def __init__(self, watch: Watch, priority: float) -> None:
        self.id, self._numbers = uuid.uuid4().hex[:20], itertools.count()
        self._watch, self._client, self._priority = watch, watch.client, priority
        self._futures: weakref.WeakSet[distributed.Future] = weakref.WeakSet()

    def __contains__(self, future: distributed.Future) -> bool:
        return future in self._futures

    def name(self, what: str) -> str:
        return f"dmapdist_{what}-{self.id}{next(self._numbers)}"

    def start(
        self, function: Callable[..., Any], calls: Sequence[Sequence[Any]], workers: list[str], pinned: bool
    ) -> list[distributed.Future]:
        """On any of the ``workers`` or, unless ``pinned``, on another that steals them."""
        what, sealed = funcname(function).strip("_"), [self._seal(function, call) for call in calls]
        step, futures = max(int(_GRAPH_BYTES / max((len(call[0]) for call in sealed), default=1)), 1), []
        with self._watch.scheduler_alive():
            for start in range(0, len(sealed), step):
                some = sealed[start : start + step]
                keys, placement = [self.name(what) for _ in some], self._placement(workers, pinned)
                futures += self._client.map(run_sealed, *zip(*some, strict=True), key=keys, **placement)
        self._futures.update(futures)
        return futures

    def start_on(self, address: str, function: Callable[..., Any], *arguments: Any) -> distributed.Future:
        return self.start(function, [arguments], [address], pinned=True)[0]

    def compute(self, collection: Any, workers: list[str], pinned: bool) -> list[distributed.Future]:
        with self._watch.scheduler_alive():
            futures = self._client.compute([collection], **self._placement(workers, pinned))
        self._futures.update(futures)
        return futures

    def release(self) -> None:
        # Not client.cancel, which breaks the client's connection when it meets a task that has no future.
        with suppress(OSError, ClosedClientError):
            for future in list(self._futures):
                future.release()

    def _seal(self, function: Callable[..., Any], call: Sequence[Any]) -> tuple[bytes, range, list[distributed.Future]]:
        inputs: dict[distributed.Future, int] = {}

        def refer(future: distributed.Future) -> int | None:
            return inputs.setdefault(future, len(inputs)) if future in self else None

        return seal(function, call, [distributed.Future], refer), range(len(inputs)), list(inputs)

    def _placement(self, workers: list[str], pinned: bool) -> dict[str, Any]:
        return {"workers": workers, "allow_other_workers": not pinned, "priority": self._priority}
