"""Tall arrays whose partitions stay on the workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dmapdist.arrays import Array
from dmapdist.runtime.runner import Handle, Routes, Runner


@dataclass(frozen=True)
class Parts:
    """One handle, or one small value, per partition."""

    handles: list[Handle]


class Partitioned:
    """The solvers' ``Space`` over a runner. Partition ``p`` has home ``p``."""

    def __init__(self, runner: Runner, count: int) -> None:
        self.runner, self.count = runner, count
        self.numbers = Parts(list(range(count)))

    def map(self, function: Callable[..., Any], *arguments: Any) -> Parts:
        calls = [[_part(argument, number) for argument in arguments] for number in range(self.count)]
        return Parts(self.runner.hold(function, calls))

    def collect(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return self.runner.gather(self.map(function, *arguments).handles)

    def exchange(self, letters: Parts, routes: Routes) -> Parts:
        """As ``Runner.exchange``. Its cost to the client does not grow with the number of pairs."""
        return Parts(self.runner.exchange(letters.handles, routes))


def on_arrays(function: Callable[[Parts], Parts]) -> Callable[[Array], Array]:
    """For a space of one partition in this process."""
    return lambda block: function(Parts([block])).handles[0]


def _part(argument: Any, number: int) -> Any:
    if isinstance(argument, list):
        return [_part(item, number) for item in argument]
    return argument.handles[number] if isinstance(argument, Parts) else argument
