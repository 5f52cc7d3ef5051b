"""How a format or a step declares an argument, and how declarations are found."""

import json
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from dmapdist.checks import check


@dataclass(frozen=True)
class Option:
    """An argument of ``open_points``, a key of a job file's ``[points]``, and an option of the command line."""

    name: str
    help: str
    metavar: str = "NAME"
    parse: Callable[[str], Any] = str
    """From a word of the command line. ``bool`` makes a flag."""
    many: bool = False
    """The command line takes several words, and gives a list."""
    clean: Callable[[Any], Any] | None = None
    """Checks a value from any of the three, and gives it the one form that is used and stored."""
    path: bool = False
    """Text is a path or URL. In a job file it starts from the file's folder."""
    repeated: bool = True
    """A format reads new data with it too."""


def one_of(name: str, *choices: Any) -> Callable[[Any], Any]:
    """A ``clean`` for an option with few values."""

    def clean(value: Any) -> Any:
        check(name, value, value in choices, " or ".join(map(repr, choices)))
        return value

    return clean


def as_stored(value: Any) -> Any:
    """The value as JSON gives it back. None for an object that JSON cannot hold."""
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError):
        return None


def declared_in(package: str) -> Iterator[Any]:
    """Everything that the modules of a package and of its subpackages define."""
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        yield from vars(import_module(module.name)).values()
