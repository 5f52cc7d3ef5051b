"""NetCDF files, through xarray, which unpacks scaled values and masks the missing ones."""

from typing import Any

import xarray as xr

from dmapdist.errors import InputError
from dmapdist.extras import require
from dmapdist.inputs.formats.arrays import read_group
from dmapdist.inputs.formats.request import USUAL, Format, Opened, Request
from dmapdist.storage.locations import Location


def read_classic(location: Location, request: Request) -> Opened:
    # Unlike the C library, SciPy needs no extra and does not read a truncated file as zeros.
    return _read(location, request, "scipy")


def read_netcdf(location: Location, request: Request) -> Opened:
    require("netCDF4", "netcdf", "Reading NetCDF 4")
    return _read(location, request, "netcdf4")


def _read(location: Location, request: Request, engine: str) -> Opened:
    if not location.is_local:
        raise InputError(f"NetCDF is read from a file system, and {location} is a URL. Copy it to one first.")
    options: dict[str, Any] = {"engine": engine, "cache": False, "decode_timedelta": False}
    try:
        try:
            dataset = xr.open_dataset(location.path, **options)
        except ValueError:
            # "months since 1960" is common, and has no exact dates. Its numbers still order the samples.
            dataset = xr.open_dataset(location.path, decode_times=False, **options)
    except PermissionError:
        raise
    except (OSError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"Cannot read {location} as NetCDF. It may be cut short: {error}") from error
    return read_group(dataset, request)


def _is_netcdf(source: Any, request: Request) -> bool:
    return request.starts_with(b"CDF\x05", b"\x89HDF") and request.suffix != ".h5ad"


CLASSIC = Format("NetCDF 3", lambda _, request: request.starts_with(b"CDF\x01", b"CDF\x02"), read_classic, rank=USUAL)
NETCDF = Format("NetCDF 4", _is_netcdf, read_netcdf, rank=USUAL)
