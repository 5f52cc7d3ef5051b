"""Find what is behind lazy data, whatever their format, by going through all that a task would carry."""

import io
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
from xarray.backends import CachingFileManager
from zarr.storage import FsspecStore, LocalStore

from dmapdist.storage.locations import Location


def found_in(data: object, *kinds: type) -> list[Any]:
    """The objects of these kinds that the data refer to, without those inside them."""
    found = {}

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            """Anything but None ends the search below an item."""
            if isinstance(item, kinds):
                found[id(item)] = item
            return 0 if isinstance(item, (*kinds, np.ndarray)) else None

    with suppress(Exception):  # on threads, data need not pickle
        Finder(io.BytesIO()).dump(data)
    return list(found.values())


def places_behind(data: object) -> list[Location]:
    places = map(_place, found_in(data, Location, LocalStore, FsspecStore, CachingFileManager))
    return list({place.url: place for place in places if place}.values())


def _place(item: Any) -> Location | None:
    if isinstance(item, LocalStore):
        return Location.of(item.root)
    if isinstance(item, FsspecStore):
        filesystem = getattr(item.fs, "sync_fs", item.fs)
        options = {key: value for key, value in filesystem.storage_options.items() if key != "asynchronous"}
        return Location.of(filesystem.unstrip_protocol(item.path), options)
    if isinstance(item, CachingFileManager):
        return Location.of(path) if isinstance(path := item._args[0], str) else None
    return item
