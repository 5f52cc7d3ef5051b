"""Let a task that runs alone share its loops among the threads that would sit idle."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import TypeVar

Result = TypeVar("Result")

# Waking a thread costs about a quarter as much as this many multiplications.
_LEAST_WORK = 1e6
_lent: ContextVar[tuple[Executor | None, int]] = ContextVar("lent", default=(None, 1))


@contextmanager
def lend(pool: Executor, threads: int) -> Iterator[None]:
    """``threads`` counts the caller's own."""
    token = _lent.set((pool, threads))
    try:
        yield
    finally:
        _lent.reset(token)


def in_shares(function: Callable[[slice], Result], count: int, work: float, unit: int = 1) -> list[Result]:
    """Call it on slices that cover ``count`` items and start at multiples of ``unit``. It must release the GIL.

    ``work`` is roughly the number of multiplications in all.
    """
    pool, threads = _lent.get()
    units = -(-count // unit)
    shares = int(min(threads, work / _LEAST_WORK, units))
    if pool is None or shares < 2:
        return [function(slice(0, count))]
    ends = [min(units * share // shares * unit, count) for share in range(shares + 1)]
    own, *others = (slice(*span) for span in pairwise(ends))
    futures = [pool.submit(function, part) for part in others]
    try:
        with lend(pool, 1):
            first = function(own)
    finally:
        wait(futures)
    return [first, *(future.result() for future in futures)]
