"""An AnnData's expression matrix, in memory, ``.h5ad`` or Zarr. A stored one stays where it is."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd
import scipy.sparse
import zarr

from dmapdist.errors import InputError
from dmapdist.extras import require
from dmapdist.inputs.compressed import Compressed, transposed
from dmapdist.inputs.formats.anndata import H5AD, IN_MEMORY, ZARR
from dmapdist.inputs.formats.cells.matrices import HdfArray, cells_by_genes, counts_step, open_hdf5, require_projection
from dmapdist.inputs.formats.request import Format, Opened, Request
from dmapdist.inputs.formats.tables import column_values
from dmapdist.inputs.formats.zarr_stores import ABSENT_CHUNKS, StoredArray, checked, is_strict
from dmapdist.inputs.matching import listed
from dmapdist.inputs.views import is_sparse
from dmapdist.storage.locations import Location

_ID_COLUMNS = ("gene_ids", "gene_id", "symbol", "gene_symbols", "gene_symbol", "feature_name")
"""Where ``var`` usually has the genes' other names."""


def _wanted(request: Request) -> str | None:
    """The matrix that was asked for: X, raw or a layer's path. None for one of ``obsm``."""
    if step := counts_step(request):
        layer = step.given.get("layer", "X")
        return layer if layer == "X" else f"layers/{layer}"
    variable = request.variable or (request.like.reading.get("variable") if request.like else None)
    return variable if variable == "X" or str(variable).startswith("layers/") else None


def _choose(request: Request, available: list[str]) -> str:
    if counts_step(request):
        request.refuse("variable", because="is read for its counts. Choose them with layer= (--layer)")
    wanted = str(_wanted(request))
    # A query often has its counts in X, where its reference needed a layer.
    for key in (wanted, wanted.removeprefix("layers/"), *(["X"] if request.like and counts_step(request) else [])):
        if key in available:
            return key
    names = [key.removeprefix("layers/") for key in available]
    raise InputError(
        f"There is no matrix {wanted.removeprefix('layers/')!r} in {request.name}. It has: {listed(names)}."
    )


def _opened(values: Any, key: str, cells: Any, var: pd.DataFrame, named: Mapping[str, Any], request: Request) -> Opened:
    if is_sparse(values):
        require_projection(request)
    ids = next((var[column] for column in _ID_COLUMNS if column in var), None)
    points = cells_by_genes(values, request, cells, var.index, ids)
    return Opened(points, {name: column_values(pd.Series(column)) for name, column in named.items()}, key)


def _asked(obs: Any, request: Request) -> dict[str, Any]:
    return {name: request.find(obs, name) for name in (*request.labels, *request.weights)}


def _read_object(adata: Any, request: Request) -> Opened:
    if adata.isbacked and adata.is_view:
        raise InputError("This is a part of an AnnData that is backed by a file. Call to_memory() on it first.")
    available = [f"layers/{name}" for name in adata.layers] + ["raw"] * (adata.raw is not None)
    key = _choose(request, ["X"] * (adata.isbacked or adata.X is not None) + available)
    owner = adata.raw if key == "raw" else adata
    if adata.isbacked and key in ("X", "raw"):
        location = Location.of(adata.filename)
        with open_hdf5(location) as file:
            values = _stored_matrix(file["raw/X" if key == "raw" else key], partial(HdfArray.of, location), request)
    else:
        values = owner.X if key in ("X", "raw") else adata.layers[key.removeprefix("layers/")]
        values = Compressed.of(values, request.name) if scipy.sparse.issparse(values) else values
    return _opened(values, key, adata.obs_names, owner.var, _asked(adata.obs, request), request)


def _read_h5ad(location: Location, request: Request) -> Opened:
    with open_hdf5(location) as file:
        return _read_stored(file, partial(HdfArray.of, location), request)


def _read_zarr(location: Location, request: Request) -> Opened:
    def lazy(array: zarr.Array) -> StoredArray:
        return StoredArray(checked(array, is_strict(request)), f"{array.path} in {request.name}")

    return _read_stored(zarr.open_group(location.store(True), mode="r", use_consolidated=False), lazy, request)


def _read_stored(root: Any, lazy: Callable[[Any], Any], request: Request) -> Opened:
    read, obs = require("anndata.io", "anndata", "Reading AnnData").read_elem, root.get("obs")
    if obs is None or "_index" not in obs.attrs:
        raise InputError(f"{request.name} is not in AnnData's current layout. Read and write it again with anndata.")
    layers = [f"layers/{name}" for name in root.get("layers", ())]
    key = _choose(request, ["X"] * ("X" in root) + layers + ["raw"] * ("raw/X" in root))
    matrix, var = (root["raw/X"], root["raw/var"]) if key == "raw" else (root[key], root["var"])
    named = {name: read(column) for name, column in _asked(obs, request).items()}
    return _opened(
        _stored_matrix(matrix, lazy, request), key, read(obs[obs.attrs["_index"]]), read(var), named, request
    )


def _stored_matrix(node: Any, lazy: Callable[[Any], Any], request: Request) -> Any:
    layout = node.attrs.get("encoding-type")
    if layout not in ("csr_matrix", "csc_matrix"):
        return lazy(node)
    require_projection(request)
    shape, parts = tuple(map(int, node.attrs["shape"])), [lazy(node[name]) for name in ("data", "indices", "indptr")]
    if layout == "csr_matrix":
        return Compressed(parts[0], parts[1], parts[2], shape, request.name)
    return transposed(Compressed(parts[0], parts[1], parts[2], shape[::-1], request.name))


def _claims(kind: Format, source: Any, request: Request) -> bool:
    return _wanted(request) is not None and kind.claims(source, request)


OBJECT = Format("AnnData's matrix", partial(_claims, IN_MEMORY), _read_object)
FILE = Format(".h5ad's matrix", partial(_claims, H5AD), _read_h5ad)
STORE = Format("AnnData Zarr's matrix", partial(_claims, ZARR), _read_zarr, (ABSENT_CHUNKS,))
