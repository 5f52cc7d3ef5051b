"""Check at the start that every worker reaches the job's files."""

import io
import uuid
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import fsspec
import numpy as np
from xarray.backends import CachingFileManager
from zarr.storage import FsspecStore, LocalStore

from dmapdist.inputs.points import Points
from dmapdist.runtime.runner import Runner
from dmapdist.storage.locations import Location

_MOST_PLACES = 16


class _Place(NamedTuple):
    filesystem: fsspec.AbstractFileSystem
    path: str
    name: str


def require_shared(runner: Runner, folder: Location, role: str, remedy: str) -> None:
    """Each worker must read what the client has just written there, and write there itself."""
    if runner.in_process:
        return
    token = folder / f"token-{uuid.uuid4().hex[:12]}"
    token.write(token.name.encode())
    runner.require(partial(_sharing_problem, token, f"the {role} folder {folder}", remedy))


def require_readable(runner: Runner, points: Points) -> None:
    """Otherwise a worker would report missing chunks or, with ``absent_chunks="fill"``, read fill values."""
    if runner.in_process:
        return
    finder = _PlaceFinder()
    finder.dump(points.unlabelled())
    if finder.places:
        runner.require(partial(_reading_problem, list(finder.places.values())[:_MOST_PLACES]))


class _PlaceFinder(cloudpickle.Pickler):
    """Finds the files behind points, whatever their format, by going through all that a task would carry."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.places: dict[str, _Place] = {}

    def persistent_id(self, item: object) -> int | None:
        """Anything but None ends the search below an item."""
        if isinstance(item, LocalStore):
            item = Location(str(item.root))
        elif isinstance(item, CachingFileManager) and isinstance(path := item._args[0], str):
            item = Location.of(path)
        if isinstance(item, Location):
            self.places[item.path] = _Place(item.filesystem, item.path, str(item))
        elif isinstance(item, FsspecStore):
            url = item.fs.unstrip_protocol(item.path)
            self.places[item.path] = _Place(_blocking(item.fs), item.path, str(Location(url)))
        elif not isinstance(item, np.ndarray):
            return None
        return 0


def _blocking(filesystem: Any) -> fsspec.AbstractFileSystem:
    """Zarr's filesystems are asynchronous."""
    return getattr(filesystem, "sync_fs", None) or type(filesystem)(
        **filesystem.storage_options | {"asynchronous": False}
    )


def _sharing_problem(token: Location, what: str, remedy: str) -> str | None:
    try:
        if token.read() != token.name.encode():
            return f"cannot see {what}. {remedy}"
        token.sibling(f"-{uuid.uuid4().hex[:12]}").write(b"")
    except Exception as error:  # each store has its own
        return f"cannot use {what} ({error}). {remedy}"
    return None


def _reading_problem(places: list[_Place]) -> str | None:
    remedy = "Put it on a shared disk or in an object store."
    for filesystem, path, name in places:
        try:
            if not filesystem.exists(path):
                return f"cannot see the input {name}. {remedy}"
        except Exception as error:  # each store has its own
            return f"cannot read the input {name} ({error}). {remedy}"
    return None
