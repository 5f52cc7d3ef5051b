"""Choose the reader for a source."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import zarr

from dmapdist.errors import InputError
from dmapdist.inputs.formats import anndata, delimited, netcdf, numpy_files, parquet, plumed
from dmapdist.inputs.formats.arrays import read_array, read_group
from dmapdist.inputs.formats.request import Opened, Request
from dmapdist.inputs.formats.tables import read_frame
from dmapdist.inputs.formats.zarr_stores import checked, open_zarr
from dmapdist.storage.locations import Location

# Files are known by their first bytes, because names such as COLVAR.3 and data.nc4 say little.
_SIGNATURES = {
    b"\x93NUMPY": numpy_files.read_npy,
    b"PK\x03\x04": numpy_files.read_npz,
    b"PAR1": parquet.read_parquet,
    b"CDF\x01": netcdf.read_classic,
    b"CDF\x02": netcdf.read_classic,
    b"CDF\x05": netcdf.read_netcdf,
    b"\x89HDF": netcdf.read_netcdf,
}


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def read_source(source: Any, request: Request, storage_options: dict[str, Any] | None) -> Opened:
    if is_path(source):
        location = Location.of(source, storage_options)
        return _read_path(location, replace(request, name=str(location)))
    if isinstance(source, pd.DataFrame | pd.Series):
        return read_frame(pd.DataFrame(source), request)
    if hasattr(source, "obsm"):
        return anndata.read_anndata(source, request)
    return _read_arrays(checked(source, request.strict) if isinstance(source, zarr.Array) else source, request)


def _read_arrays(source: Any, request: Request) -> Opened:
    return (read_group if isinstance(source, Mapping) else read_array)(source, request)


def _read_path(location: Location, request: Request) -> Opened:
    if not location.exists():
        raise InputError(f"There is nothing at {location}.")
    suffix = os.path.splitext(location.path)[1].lower()
    if location.filesystem.isdir(location.path):
        if suffix in (".parquet", ".pq"):
            return parquet.read_parquet(location, request)
        if (location / "obsm").exists() and (location / "obs").exists():
            return anndata.read_zarr(location, request)
        return _read_arrays(open_zarr(location, request.strict), request)
    if suffix == ".h5ad":
        return anndata.read_h5ad(location, request)
    start = location.filesystem.cat_file(location.path, 0, 8)
    for signature, reader in _SIGNATURES.items():
        if start.startswith(signature):
            return reader(location, request)
    head = delimited.read_head(location, request)
    if any(line.split()[:2] == ["#!", "FIELDS"] for line in head):
        return plumed.read_colvar(location, request)
    return delimited.read_delimited(location, head, request)
