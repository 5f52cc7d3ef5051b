"""Which workers a job uses, and what share each gets, where they differ in threads and memory."""

import math
from dataclasses import dataclass
from typing import Any

from distributed.system import MEMORY_LIMIT

from dmapdist.resources import Resources

# A worker is left out from the start if it has less than this, and less than half of the largest one's.
_AMPLE_BYTES = 1e9


@dataclass(frozen=True)
class Team:
    """Plans are made for equal workers, so a large one counts as several *shares* of equal threads and memory."""

    addresses: list[str]
    budgets: list[int]
    """The bytes that the job may use on each."""
    shares: list[int]
    """The rank, which is the place in ``addresses``, of each share's worker."""
    threads: int
    memory: int
    """Of one share."""
    too_small: dict[str, int]
    """The memory of those left out for lack of it."""

    def rank_of(self, home: int) -> int:
        return self.shares[home % len(self.shares)]


def choose_team(workers: dict[str, dict[str, Any]], resources: Resources, more_than: float = 0) -> Team | None:
    """The team with the most threads, of those whose shares have ample memory and ``more_than`` that many bytes."""
    limits = {
        address: worker["memory_limit"] or MEMORY_LIMIT // (2 * len(workers)) for address, worker in workers.items()
    }
    budgets = {address: min(limit, resources.memory_bytes or limit) for address, limit in limits.items()}
    threads = {address: worker["nthreads"] for address, worker in workers.items()}
    sizes = {budgets[address] // count for address in workers for count in range(1, threads[address] + 1)}
    ample = min(_AMPLE_BYTES, max(budgets.values(), default=0) / 2)
    teams = [_team(budgets, threads, size, resources.max_workers) for size in sizes]
    teams = [team for team in teams if team.memory > more_than and team.memory >= ample]
    return max(teams, key=lambda team: (team.threads, team.memory), default=None)


def _team(budgets: dict[str, int], threads: dict[str, int], bytes_per_thread: int, most: int | None) -> Team:
    usable = {address: min(threads[address], budgets[address] // max(bytes_per_thread, 1)) for address in budgets}
    chosen = sorted(filter(usable.get, usable), key=lambda address: (-usable[address], address))[:most]
    unit = math.gcd(*(usable[address] for address in chosen))
    counts = [usable[address] // unit for address in chosen]
    return Team(
        chosen,
        [budgets[address] for address in chosen],
        [rank for turn in range(counts[0]) for rank, count in enumerate(counts) if turn < count],
        unit * sum(counts),
        min(budgets[address] // count for address, count in zip(chosen, counts, strict=True)),
        {address: budgets[address] for address in budgets if not usable[address]},
    )
