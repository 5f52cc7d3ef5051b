"""AnnData: one matrix of ``obsm``, with the cells' names. The expression matrix is not touched."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr
import zarr
from zarr.abc.store import Store

from dmapdist.errors import InputError
from dmapdist.extras import require
from dmapdist.inputs.formats.arrays import read_array
from dmapdist.inputs.formats.request import USUAL, Format, Opened, Request
from dmapdist.inputs.formats.tables import column_values
from dmapdist.inputs.formats.zarr_stores import ABSENT_CHUNKS, checked, is_strict, open_node
from dmapdist.inputs.matching import listed
from dmapdist.inputs.views import in_steps, spool
from dmapdist.storage.locations import Location

CELL = "cell"


def read_anndata(adata: Any, request: Request) -> Opened:
    variable = _choose(adata.obsm, request)
    return _opened(adata.obsm[variable], variable, adata.obs_names, _asked(adata.obs, request), request)


def read_h5ad(location: Location, request: Request) -> Opened:
    h5py = require("h5py", "anndata", "Reading .h5ad")
    with location.open() as stream:
        try:
            file = h5py.File(stream, "r")
        except OSError as error:
            raise InputError(f"Cannot read {location} as .h5ad: {error}") from error
        with file:
            return _read_stored(file, request, h5py.Dataset, lambda matrix: spool(in_steps(matrix)))


def read_zarr(location: Any, request: Request) -> Opened:
    root = open_node(location, request.name)
    return _read_stored(root, request, zarr.Array, lambda matrix: checked(matrix, is_strict(request)))


def _read_stored(root: Any, request: Request, array_type: type, keep: Callable[[Any], Any]) -> Opened:
    read = require("anndata.io", "anndata", "Reading AnnData").read_elem
    obs = root.get("obs")
    if obs is None or "_index" not in obs.attrs:
        raise InputError(f"{request.name} is not in AnnData's current layout. Read and write it again with anndata.")
    variable = _choose(root.get("obsm", {}), request)
    matrix = root["obsm"][variable]
    named = {name: read(column) for name, column in _asked(obs, request).items()}
    values = keep(matrix) if isinstance(matrix, array_type) else read(matrix)
    return _opened(values, variable, read(obs[obs.attrs["_index"]]), named, request)


def _choose(obsm: Any, request: Request) -> str:
    variable = (request.choose("variable", list(obsm)) or "X_pca").removeprefix("obsm/")
    if variable not in obsm:
        raise InputError(
            f"There is no {variable!r} in the obsm of {request.name}. It has: {listed(sorted(obsm))}. "
            "Run scanpy.pp.pca first, or choose one with variable= (--variable)."
        )
    return variable


def _asked(obs: Any, request: Request) -> dict[str, Any]:
    """Only the columns that were named: cells are in no order, even if they have one called time."""
    return {name: request.find(obs, name) for name in (*request.labels, *request.weights)}


def _opened(values: Any, variable: str, names: Any, obs: dict[str, Any], request: Request) -> Opened:
    values = values.to_numpy() if isinstance(values, pd.DataFrame) else values
    points = read_array(values, replace(request, variable=None)).points
    labels = {CELL: xr.Variable(CELL, column_values(pd.Series(names)))}
    named = {name: column_values(pd.Series(column)) for name, column in obs.items()}
    return Opened(replace(points, sample_dim=CELL, sample_labels=labels), named, variable)


def is_anndata_zarr(source: Any, request: Request) -> bool:
    if not (request.folder or isinstance(source, zarr.Group | Store)):
        return False
    try:
        root = open_node(source, request.name)
    except InputError:
        return False
    return isinstance(root, zarr.Group) and all(isinstance(root.get(name), zarr.Group) for name in ("obs", "obsm"))


IN_MEMORY = Format("AnnData", lambda source, _: hasattr(source, "obsm"), read_anndata, rank=USUAL)
H5AD = Format(".h5ad", lambda _, request: request.suffix == ".h5ad" and not request.folder, read_h5ad, rank=USUAL)
ZARR = Format("AnnData Zarr", is_anndata_zarr, read_zarr, (ABSENT_CHUNKS,), USUAL)
