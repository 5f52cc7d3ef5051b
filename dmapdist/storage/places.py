"""Find the files behind lazy data, whatever their format, by going through all that a task would carry."""

import io
from contextlib import suppress

import cloudpickle
import numpy as np
from xarray.backends import CachingFileManager
from zarr.storage import FsspecStore, LocalStore

from dmapdist.storage.locations import Location


def places_behind(data: object) -> list[Location]:
    finder = _PlaceFinder()
    with suppress(Exception):  # on threads, data need not pickle
        finder.dump(data)
    return list(finder.places.values())


class _PlaceFinder(cloudpickle.Pickler):
    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.places: dict[str, Location] = {}

    def persistent_id(self, item: object) -> int | None:
        """Anything but None ends the search below an item."""
        if isinstance(item, LocalStore):
            item = Location.of(item.root)
        elif isinstance(item, FsspecStore):
            filesystem = getattr(item.fs, "sync_fs", item.fs)
            options = {key: value for key, value in filesystem.storage_options.items() if key != "asynchronous"}
            item = Location.of(filesystem.unstrip_protocol(item.path), options)
        elif isinstance(item, CachingFileManager) and isinstance(path := item._args[0], str):
            item = Location.of(path)
        if isinstance(item, Location):
            self.places[item.url] = item
        return 0 if isinstance(item, Location | np.ndarray) else None
