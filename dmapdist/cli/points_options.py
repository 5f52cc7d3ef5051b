"""Options that say how the input becomes points, from the declarations that ``open_points`` uses too."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

from dmapdist.inputs.options import Option


class _Declared:
    """The names of some options. Finding them imports the numerical libraries, so it waits until they are needed."""

    def __init__(self, finder: str) -> None:
        self._finder = finder

    def options(self) -> dict[str, Option]:
        return getattr(import_module("dmapdist.inputs.arguments"), self._finder)()

    def __iter__(self) -> Iterator[str]:
        return iter(self.options())


READING, FINDING = _Declared("reading_options"), _Declared("finding_options")
PREPARING, POINTS = _Declared("preparing_options"), _Declared("all_options")


def add_points_options(parser: argparse.ArgumentParser) -> None:
    add_reading_options(parser)
    group = parser.add_argument_group("preparation (stored in the result, and repeated by transform)")
    _when_chosen(parser, lambda: _add(group, PREPARING.options().values()))


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input", "Several files are several trajectories.")
    _when_chosen(parser, lambda: _add(group, READING.options().values()))


def add_finding_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input (default: read as the fit's was)")
    _when_chosen(parser, lambda: _add(group, FINDING.options().values()))


def _when_chosen(parser: Any, add: Callable[[], None]) -> None:
    """Only the command that runs pays for its options."""
    parse = parser.parse_known_args

    def add_and_parse(*arguments: Any) -> Any:
        parser.parse_known_args = parse
        add()
        return parse(*arguments)

    parser.parse_known_args = add_and_parse


def _add(group: Any, options: Iterable[Option]) -> None:
    for option in options:
        kind: dict[str, Any] = {"type": option.parse, "metavar": option.metavar}
        if option.parse is bool:
            kind = {"action": "store_true", "default": None}
        elif option.many:
            kind |= {"nargs": "+", "action": _Extend}
        group.add_argument("--" + option.name.replace("_", "-"), help=option.help.replace("%", "%%"), **kind)


class _Extend(argparse.Action):
    """A word may give several values."""

    def __call__(self, parser: object, namespace: argparse.Namespace, words: Any, option: str | None = None) -> None:
        values = [value for word in words for value in (word if isinstance(word, list) else [word])]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or []), *values])
