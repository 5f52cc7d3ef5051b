"""Temporary files that tasks pass to one another: raw records, read back by range."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from dmapdist.arrays import Array
from dmapdist.storage.locations import Location


@dataclass(frozen=True)
class Scratch:
    location: Location

    def write(self, name: str, records: Array) -> None:
        """Write a whole file. A task that runs twice never exposes half of one."""
        target = self.location / name
        data = np.ascontiguousarray(records).reshape(-1).view(np.uint8).data
        if not target.is_local:
            target.filesystem.pipe_file(target.path, bytes(data))
            return
        partial = f"{target.path}.{uuid.uuid4().hex}"
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, target.path)

    def read(self, name: str, dtype: np.dtype, start: int, stop: int) -> Array:
        source = self.location / name
        if start == stop:
            return np.empty(0, dtype)
        span = {"start": int(start) * dtype.itemsize, "end": int(stop) * dtype.itemsize}
        return np.frombuffer(source.filesystem.cat_file(source.path, **span), dtype)


@contextmanager
def open_scratch(location: Location) -> Iterator[Scratch]:
    """A new folder at ``location``, removed at the end."""
    if location.is_local:
        os.makedirs(location.path, mode=0o700)
    try:
        yield Scratch(location)
    finally:
        location.remove()
