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


def read_source(source: Any, request: Request, storage_options: dict[str, Any] | None) -> Opened:
    if is_path(source):
        source = Location.of(source, storage_options)
        if not source.exists():
            raise InputError(f"There is nothing at {source}.")
        folder = source.filesystem.isdir(source.path)
        start = b"" if folder else source.filesystem.cat_file(source.path, 0, _START_BYTES)
        suffix = os.path.splitext(source.name)[1].lower()
        request = replace(request, name=str(source), suffix=suffix, folder=folder, start=start)
    kind = next(kind for kind in formats() if kind.claims(source, request))
    opened = kind.read(source, request)
    given = {option.name: request.options.get(option.name) for option in kind.options}
    stored = {name: str(value) if isinstance(value, Location) else as_stored(value) for name, value in given.items()}
    recipe = opened.points.recipe
    options = {name: value for name, value in stored.items() if value is not None} | recipe.options
    return replace(opened, points=replace(opened.points, recipe=replace(recipe, options=options)), format=kind)
