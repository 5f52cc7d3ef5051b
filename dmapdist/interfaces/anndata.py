"""Hand a result to scanpy."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from dmapdist.arrays import Array
from dmapdist.errors import InputError

_NEIGHBORS = 15
# scanpy's pseudotime weighs a mode by μ/(1 − μ) only below 0.9994, and above that by 1.
_LARGEST_WEIGHT = 1000.0


def to_anndata(result: xr.Dataset, adata: Any) -> Any:
    """Write the modes into ``adata``, joined by cell name, so that ``scanpy.pl.diffmap`` and ``scanpy.tl.dpt`` work.

    Sets ``obsm["X_diffmap"]`` (column 0 is the constant mode), ``uns["diffmap_evals"]``, ``uns["dmapdist"]`` and
    ``obs["diffmap_isolated"]``. If ``adata`` has no neighbour graph, it gets one of the diffusion coordinates.
    Returns ``adata``.
    """
    rows = _rows_of_cells(result, adata.obs_names)
    modes, eigenvalues = result["eigenvector"].values[rows], result["eigenvalue"].values
    weights = eigenvalues / np.maximum(1 - eigenvalues, 1e-12)
    # Pseudotime is normalised, so scaling every weight alike keeps it right.
    weights *= min(_LARGEST_WEIGHT / weights.max(), 1)
    adata.obsm["X_diffmap"] = np.column_stack([np.ones(len(modes)), modes])
    adata.uns["diffmap_evals"] = np.concatenate([[1], weights / (1 + weights)])
    adata.obs["diffmap_isolated"] = result["isolated"].values[rows]
    settings = {name: result.attrs[name] for name in ("epsilon", "kernel", "method", "alpha") if name in result.attrs}
    adata.uns["dmapdist"] = settings | {"eigenvalue": eigenvalues, "rate": result["rate"].values}
    if adata.uns.get("neighbors", {}).get("params", {}).get("method", "") == "dmapdist" or "neighbors" not in adata.uns:
        _add_neighbors(adata, modes * eigenvalues)
    return adata


def _rows_of_cells(result: xr.Dataset, cells: pd.Index) -> Array:
    dim, count = result["eigenvector"].dims[0], result["eigenvector"].shape[0]
    if dim not in result.coords:
        if count != len(cells):
            raise InputError(f"The result has {count:,} samples without names, and the AnnData {len(cells):,} cells.")
        return np.arange(count)
    names = pd.Index([str(name) for name in result[dim].values])
    if names.equals(cells):
        return np.arange(count)
    if names.has_duplicates:
        raise InputError(
            f"Several cells are called {names[names.duplicated()][0]!r}. Call obs_names_make_unique() before the fit."
        )
    rows = names.get_indexer(cells)
    if (rows < 0).any():
        raise InputError(
            f"{np.count_nonzero(rows < 0):,} cells, such as {cells[rows < 0][0]!r}, are not in the result. "
            "Subset the AnnData, or place them with dmapdist.transform."
        )
    return rows


def _add_neighbors(adata: Any, coordinates: Array) -> None:
    count, size = len(coordinates), min(_NEIGHBORS, len(coordinates))
    distances, found = KDTree(coordinates).query(coordinates, range(1, size + 1), workers=-1)
    # Among copies, a cell need not be its own first neighbour.
    others = np.argsort(found == np.arange(count)[:, None], axis=1, kind="stable")[:, :-1]
    distances, found = (np.take_along_axis(array, others, 1).ravel() for array in (distances, found))
    starts = np.arange(count + 1) * (size - 1)
    links = scipy.sparse.csr_matrix((np.ones(len(found), np.float32), found, starts), (count, count))
    adata.obsp["distances"] = scipy.sparse.csr_matrix((distances, found, starts), (count, count))
    links = links + _bridges(links, coordinates)
    adata.obsp["connectivities"] = links.maximum(links.T)
    adata.uns["neighbors"] = {
        "connectivities_key": "connectivities",
        "distances_key": "distances",
        "params": {"n_neighbors": size, "method": "dmapdist", "metric": "euclidean", "use_rep": "X_diffmap"},
    }


def _bridges(links: Any, coordinates: Array) -> Any:
    """The shortest link from each other part of the graph to the largest, or scanpy would call it unreachable."""
    part = connected_components(links, directed=False)[1]
    largest = part == np.bincount(part).argmax()
    inside, outside = np.flatnonzero(largest), np.flatnonzero(~largest)
    distances, nearest = KDTree(coordinates[inside]).query(coordinates[outside])
    order = np.argsort(distances)
    closest = order[np.unique(part[outside][order], return_index=True)[1]]
    ends = (outside[closest], inside[nearest[closest]])
    return scipy.sparse.csr_matrix((np.ones(len(closest), np.float32), ends), links.shape)
