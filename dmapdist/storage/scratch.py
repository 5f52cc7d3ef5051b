"""Temporary files that tasks pass to one another: raw records, read back by range."""

from dataclasses import dataclass

import numpy as np

from dmapdist.arrays import Array
from dmapdist.storage.locations import Location


@dataclass(frozen=True)
class Scratch:
    location: Location

    def subfolder(self, name: str) -> "Scratch":
        folder = self.location / name
        folder.make_folder()
        return Scratch(folder)

    def write(self, name: str, records: Array) -> None:
        (self.location / name).write(np.ascontiguousarray(records).reshape(-1).view(np.uint8).data)

    def read(self, name: str, dtype: np.dtype, start: int, stop: int) -> Array:
        source = self.location / name
        if start == stop:
            return np.empty(0, dtype)
        span = {"start": int(start) * dtype.itemsize, "end": int(stop) * dtype.itemsize}
        with source.reached() as filesystem:
            return np.frombuffer(filesystem.cat_file(source.path, **span), dtype)
