"""Choose the reader for a source."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import Format, Opened, Request
from dmapdist.inputs.options import as_stored, declared_in
from dmapdist.storage.locations import Location

_START_BYTES = 4096


@cache
def formats() -> list[Format]:
    found = {item for item in declared_in(__package__) if isinstance(item, Format)}
    return sorted(found, key=lambda kind: (kind.rank, kind.name))


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def read_source(source: Any, request: Request, storage_options: dict[str, Any] | None) -> list[Opened]:
    """Its one table, or one for each member of an ensemble."""
    if is_path(source):
        source = Location.of(source, storage_options)
        if not source.exists():
            raise InputError(f"There is nothing at {source}.")
        folder = source.is_folder()
        start = b"" if folder else source.read(0, _START_BYTES) or b""
        suffix = os.path.splitext(source.name)[1].lower()
        request = replace(request, name=str(source), suffix=suffix, folder=folder, start=start)
    kind = next(kind for kind in formats() if kind.claims(source, request))
    opened = kind.read(source, request)
    given = {option.name: request.options.get(option.name) for option in kind.options}
    stored = {name: str(value) if isinstance(value, Location) else as_stored(value) for name, value in given.items()}
    options = {name: value for name, value in stored.items() if value is not None}

    def filled_in(one: Opened) -> Opened:
        recipe = replace(one.points.recipe, options=options | one.points.recipe.options)
        return replace(one, points=replace(one.points, recipe=recipe), format=kind)

    return [filled_in(one) for one in opened.members or [opened]]
