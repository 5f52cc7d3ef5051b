"""What a format is, what its reader is asked for, and what that hands back."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.matching import listed
from dmapdist.inputs.options import Option
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.prepare.step import Step

SPECIAL, USUAL, LAST_BINARY, TEXT, LAST_RESORT = range(5)
"""Ranks. Whether a file is in a format of text shows only on decoding it, which other files do not survive."""


class NoSuchVariable(InputError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Request:
    name: str = "the input"
    """For messages."""
    start: bytes | None = None
    """A file's first bytes, which say more than names such as COLVAR.3 do. None unless the source is a path."""
    suffix: str = ""
    """In lower case, with its dot."""
    folder: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of ``open_points`` that have a value. For new data, the formats' options of the earlier fit."""
    learnt: Mapping[str, Array] = field(default_factory=dict)
    """The ``recipe.learnt`` of the earlier fit, or else of the first source. A reader uses it instead of learning."""
    steps: tuple[Step, ...] = ()
    variable: str | None = None
    columns: tuple[str, ...] | None = None
    sample_dim: str | None = None
    labels: tuple[str, ...] = ()
    """Columns to keep beside the samples: those asked for, and the time and trajectory."""
    weights: tuple[str, ...] = ()
    """Columns that weights will be made of."""
    biased: bool = False
    trajectory: str | bool | None = None
    """As given, if that is a name or False."""
    one_of_several: bool = False
    """The variable is to stand beside others, so it gets a grid whatever its shape."""
    series: bool = False
    """An array of one dimension is one feature."""
    like: Recipe | None = None
    """The same data is wanted as in an earlier fit. Its names are hints, which a source may do without."""
    again: bool = False
    """The source is that fit's own input, and not new data."""

    @property
    def gaps(self) -> bool:
        """Missing values are handed on as NaN."""
        return any(step.TAKES_GAPS for step in self.steps)

    @property
    def is_file(self) -> bool:
        return self.start is not None and not self.folder

    def starts_with(self, *signatures: bytes) -> bool:
        return self.start is not None and self.start.startswith(signatures)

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
            raise NoSuchVariable(f"There is no variable {key!r} in {self.name}. It has: {listed(group)}.", key)
        return group[key]


@dataclass(frozen=True)
class Opened:
    points: Points
    named: Mapping[Any, Any] = field(default_factory=dict)
    """The source's other variables, which can serve as weights, times and labels."""
    variable: str | None = None
    """Which of them the points are."""
    biases: tuple[str, ...] = ()
    """Which of them the format itself declares to be biases."""
    ingested: bool = False
    """``ingest`` wrote them, so those called weights or log_weights are meant."""
    quantity: tuple[str | None, str | None] = (None, None)
    """The name and units of a labelled array. Only arrays that agree in these can follow one another."""
    axes: frozenset[str] = frozenset()
    """The dimensions and coordinates of a labelled array, before any selection."""
    members: "tuple[Opened, ...]" = ()
    """For an ensemble: each member, as a source of its own. The rest is then that of the first."""
    format: "Format | None" = None
    """Filled in for the reader."""


@dataclass(frozen=True)
class Format:
    """Each of these at the top of a module of this package is tried. A source is a ``Location`` or an object."""

    name: str
    claims: Callable[[Any, Request], bool]
    """Quick, and without importing an optional library."""
    read: Callable[[Any, Request], Opened]
    options: tuple[Option, ...] = ()
    rank: int = SPECIAL
    """Lower ranks are asked first."""


def natural_order(path: str) -> list[Any]:
    """A sort key that puts part.2 before part.10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]
