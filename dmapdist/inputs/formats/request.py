"""What a reader is asked for, and what it hands back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.matching import listed
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.recipe import Recipe


@dataclass(frozen=True)
class Request:
    name: str = "the input"
    """For messages."""
    variable: str | None = None
    columns: tuple[str, ...] | None = None
    sample_dim: str | None = None
    labels: tuple[str, ...] = ()
    """Columns to keep beside the samples: those asked for, and the time and trajectory."""
    weights: tuple[str, ...] = ()
    """Columns that weights will be made of."""
    biased: bool = False
    strict: bool = True
    """A missing Zarr chunk is an error."""
    series: bool = False
    """An array of one dimension is one feature."""
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    like: Recipe | None = None
    """The same data is wanted as in an earlier fit. Its names are hints, which a source may do without."""

    def refuse(self, *arguments: str, because: str) -> None:
        for argument in arguments:
            if getattr(self, argument) is not None:
                raise SettingsError(f"{argument}={getattr(self, argument)!r} was given, but {self.name} {because}.")

    def choose(self, argument: str, available: Any) -> Any:
        """The argument as given, or else as in the earlier fit if that is among the available."""
        hint = self.like.reading.get(argument) if self.like else None
        return getattr(self, argument) or (hint if hint in available else None)

    def find(self, group: Mapping[Any, Any], key: str) -> Any:
        if key not in group:
            raise InputError(f"There is no variable {key!r} in {self.name}. It has: {listed(group)}.")
        return group[key]


@dataclass(frozen=True)
class Opened:
    points: Points
    named: Mapping[Any, Any] = field(default_factory=dict)
    """The source's other variables, which can serve as weights, times and labels."""
    variable: str | None = None
    """Which of them the points are."""
    biases: tuple[str, ...] = ()
    """Which of them the format itself declares to be the bias."""
    ingested: bool = False
    """``ingest`` wrote them, so those called weights or log_weights are meant."""


def natural_order(path: str) -> list[Any]:
    """A sort key that puts part.2 before part.10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]
