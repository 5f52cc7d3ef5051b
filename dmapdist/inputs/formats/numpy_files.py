"""NumPy's .npy and .npz files. Nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.formats.arrays import only_candidate, read_array
from dmapdist.inputs.formats.request import USUAL, Format, Opened, Request
from dmapdist.inputs.formats.zarr_stores import StoredArray
from dmapdist.inputs.views import spool, steps
from dmapdist.storage.locations import Location


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    by_column: bool
    dtype: np.dtype

    @classmethod
    def read(cls, stream: IO[bytes]) -> "_Header":
        old = np.lib.format.read_magic(stream) == (1, 0)
        return cls(*(np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream))

    def take(self, stream: IO[bytes], shape: tuple[int, ...]) -> Array:
        values = np.empty(shape, self.dtype)
        if values.size and stream.readinto(values.reshape(-1).view(np.uint8)) != values.nbytes:  # type: ignore[attr-defined]
            raise EOFError("the file ends early")
        return values


@dataclass(frozen=True)
class _NpyRows(_Header):
    location: Location
    offset: int

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:])
        with self.location.open() as stream:

            def take(first: int, shape: tuple[int, ...]) -> Array:
                stream.seek(self.offset + first * self.dtype.itemsize)
                return self.take(stream, shape)

            if not self.by_column:
                return take(start * width, (stop - start, *self.shape[1:]))
            columns = [take(column * self.shape[0] + start, (stop - start,)) for column in range(width)]
        return np.reshape(columns, (*self.shape[:0:-1], stop - start)).T


def read_npy(location: Location, request: Request) -> Opened:
    with location.open() as stream:
        try:
            header = _Header.read(stream)
        except ValueError as error:
            raise InputError(f"Cannot read {request.name}: {error}") from error
        rows = _NpyRows(header.shape, header.by_column, header.dtype, location, stream.tell())
    return read_array(StoredArray(rows, request.name), request)


def read_npz(location: Location, request: Request) -> Opened:
    archive = _Archive(location)
    variable = request.choose("variable", archive) or only_candidate(archive.headers, request)
    values: Any = request.find(archive, variable)
    names = archive.headers.get("columns")
    if names is not None and names.dtype.kind == "U" and names.shape == values.shape[1:] and values.ndim == 2:
        values = xr.DataArray(values, {"feature": archive["columns"].astype(object)}, ("sample", "feature"))
    return Opened(read_array(values, replace(request, variable=None)).points, archive, variable)


class _Archive(Mapping[str, Array]):
    """Unpacks a member when it is asked for, in bounded memory."""

    def __init__(self, location: Location) -> None:
        self.location, self.headers = location, {}
        with self._open() as archive:
            names = archive.namelist()
            for member in names:
                if member.endswith(".npy"):
                    with archive.open(member) as stream:
                        self.headers[member.removesuffix(".npy")] = _Header.read(stream)
        if any(name.endswith(("zarr.json", ".zarray")) for name in names):
            raise InputError(f"{location} is a zipped Zarr store. Unpack it, or pass a zarr.storage.ZipStore.")
        if not self.headers:
            raise InputError(f"{location} holds no NumPy arrays. If it is a workbook, save the sheet as CSV.")

    def __getitem__(self, name: str) -> Array:
        with self._open() as archive, archive.open(name + ".npy") as stream:
            header = self.headers[name]
            if header.by_column or header.dtype.hasobject or not header.shape:
                return np.lib.format.read_array(stream, allow_pickle=False)
            _Header.read(stream)
            return spool(header.take(stream, (r.stop - r.start, *header.shape[1:])) for r in steps(header.shape))

    def __contains__(self, name: object) -> bool:
        return name in self.headers

    def __iter__(self) -> Iterator[str]:
        return iter(self.headers)

    def __len__(self) -> int:
        return len(self.headers)

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with self.location.open() as stream, zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise InputError(f"Cannot read {self.location}: {error}") from error


NPY = Format(".npy", lambda _, request: request.starts_with(b"\x93NUMPY"), read_npy, rank=USUAL)
NPZ = Format(".npz", lambda _, request: request.starts_with(b"PK\x03\x04"), read_npz, rank=USUAL)
