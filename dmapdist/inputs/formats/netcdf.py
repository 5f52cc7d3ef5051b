"""NetCDF files, which are open only while they are being read."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import DmapError, InputError
from dmapdist.extras import require
from dmapdist.inputs.formats.arrays import LOCAL_COPY, read_group
from dmapdist.inputs.formats.cf import decode
from dmapdist.inputs.formats.request import USUAL, Format, Opened, Request
from dmapdist.storage.locations import Location

_C_LIBRARY = threading.Lock()
"""It is not safe in threads, and xarray guards only some of its calls."""


@dataclass(frozen=True)
class _File:
    location: Location
    engine: str

    @contextmanager
    def open(self) -> Iterator[xr.Dataset]:
        options: dict[str, Any] = {"cache": False, "decode_cf": False, "create_default_indexes": False}
        with (
            _C_LIBRARY if self.engine == "netcdf4" else nullcontext(),
            xr.open_dataset(self.location.path, engine=self.engine, **options) as raw,
        ):
            yield raw


@dataclass(frozen=True)
class _Variable:
    file: _File
    name: Any

    def __getitem__(self, key: tuple[Any, ...]) -> Array:
        with self.file.open() as raw:
            return raw.variables[self.name][key].values


def _read(location: Location, request: Request, engine: str) -> Opened:
    if engine == "netcdf4":
        require("netCDF4", "netcdf", "Reading NetCDF 4")
    file = _File(location, engine) if location.is_local else _download(location, engine)
    try:
        with file.open() as raw:
            # Coordinates are wanted at once, and each would open the file again.
            sources = {
                name: variable.load() if variable.dims == (name,) and _is_short(variable) else _Variable(file, name)
                for name, variable in raw.variables.items()
            }
        for variable in () if location.is_local else raw.variables.values():
            variable.encoding[LOCAL_COPY] = True
        dataset = decode(raw, request.name, sources)
    except (PermissionError, DmapError):
        raise
    except (OSError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"Cannot read {location} as NetCDF. It may be cut short: {error}") from error
    return read_group(dataset, request)


def _is_short(variable: xr.Variable) -> bool:
    return variable.size < 2**24


def _download(location: Location, engine: str) -> _File:
    """The libraries want a path."""
    handle, path = tempfile.mkstemp(suffix=".nc")
    file = _File(Location.of(path), engine)
    weakref.finalize(file, os.remove, path)
    with open(handle, "wb") as copy, location.reached(), location.open() as original:
        shutil.copyfileobj(original, copy, 2**24)
    return file


def _is_classic(source: Any, request: Request) -> bool:
    return request.starts_with(b"CDF\x01", b"CDF\x02")


def _is_netcdf(source: Any, request: Request) -> bool:
    return request.starts_with(b"CDF\x05", b"\x89HDF") and request.suffix != ".h5ad"


# Unlike the C library, SciPy needs no extra and does not read a truncated file as zeros.
CLASSIC = Format("NetCDF 3", _is_classic, partial(_read, engine="scipy"), rank=USUAL)
NETCDF = Format("NetCDF 4", _is_netcdf, partial(_read, engine="netcdf4"), rank=USUAL)
