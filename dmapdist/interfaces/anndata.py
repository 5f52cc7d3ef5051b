"""Hand a result to scanpy."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.interfaces.scanpy_modes import scanpy_columns
from dmapdist.reopened.annotated import rows_by_name
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client
from dmapdist.resources import Resources

_NEIGHBORS = 15
# scanpy's pseudotime weighs a mode by μ/(1 − μ) only below 0.9994, and above that by 1.
_LARGEST_WEIGHT = 1000.0


def to_anndata(
    result: Result,
    adata: Any,
    *,
    key_added: str | None = None,
    client: Client = None,
    resources: Resources | None = None,
) -> Any:
    """Write the modes into ``adata``, joined by cell name, so that ``scanpy.pl.diffmap`` and ``scanpy.tl.dpt`` work.

    Sets ``obsm["X_diffmap"]`` (column 0 is the constant mode), ``uns["diffmap_evals"]``, ``uns["dmapdist"]`` and
    ``obs["diffmap_isolated"]``. If ``adata`` has no neighbour graph, it gets one of the diffusion coordinates.
    With ``key_added``, only ``obsm`` and ``uns`` are set, under that key. Separate pieces of the data are each fitted
    again, with ``client`` and ``resources``. Returns ``adata``.
    """
    fitted = Fitted.of(result, resources)
    result, rows = fitted.result, _rows_of_cells(fitted, adata.obs_names)
    modes, weights, pieces = scanpy_columns(fitted, client, resources)
    # Pseudotime is normalised, so scaling every weight alike keeps it right.
    scaled = weights * min(_LARGEST_WEIGHT / weights.max(), 1)
    evals = np.concatenate([[1], scaled / (1 + scaled)])
    settings = {name: result.attrs[name] for name in ("epsilon", "kernel", "method", "alpha") if name in result.attrs}
    settings |= {"eigenvalue": fitted.eigenvalues, "rate": fitted.rates}
    adata.obsm[key_added or "X_diffmap"] = np.column_stack([np.ones(len(rows)), modes[rows]])
    if key_added:
        adata.uns[key_added] = settings | {"evals": evals}
        return adata
    adata.uns["diffmap_evals"], adata.uns["dmapdist"] = evals, settings
    adata.obs["diffmap_isolated"] = result["isolated"].values[rows]
    if not has_own_graph(adata):
        _add_neighbors(adata, modes[rows] * (weights / (1 + weights)), pieces[rows])
    return adata


def has_own_graph(adata: Any) -> bool:
    """And not one that ``to_anndata`` added, which lies in the modes of an earlier fit."""
    return "neighbors" in adata.uns and adata.uns["neighbors"].get("params", {}).get("method") != "dmapdist"


def _rows_of_cells(fitted: Fitted, cells: pd.Index) -> Array:
    names, count = fitted.result.indexes.get(fitted.samples.dim), fitted.count
    if names is None and count != len(cells):
        raise InputError(f"The result has {count:,} samples without names, and the AnnData {len(cells):,} cells.")
    if names is None or names.astype(str).equals(cells):
        return np.arange(count)
    remedy = " Subset the AnnData, or place them with dmapdist.transform."
    return rows_by_name(names.astype(str), cells, "the result", remedy)


def _add_neighbors(adata: Any, coordinates: Array, pieces: Array) -> None:
    order = np.argsort(pieces, kind="stable")
    blocks = [_graphs(coordinates[rows]) for rows in np.split(order, np.flatnonzero(np.diff(pieces[order])) + 1)]
    back = np.argsort(order)
    for key, parts in zip(("distances", "connectivities"), zip(*blocks, strict=True), strict=True):
        adata.obsp[key] = scipy.sparse.csr_matrix(scipy.sparse.block_diag(parts, "csr")[back][:, back])
    adata.uns["neighbors"] = {
        "connectivities_key": "connectivities",
        "distances_key": "distances",
        "params": {
            "n_neighbors": min(_NEIGHBORS, len(pieces)), "method": "dmapdist", "metric": "euclidean",
            "use_rep": "X_diffmap",
        },
    }  # fmt: skip


def _graphs(coordinates: Array) -> tuple[Any, Any]:
    """One piece's distances and connectivities."""
    count, size = len(coordinates), min(_NEIGHBORS, len(coordinates))
    distances, found = KDTree(coordinates).query(coordinates, range(1, size + 1), workers=-1)
    # Among copies, a cell need not be its own first neighbour.
    others = np.argsort(found == np.arange(count)[:, None], axis=1, kind="stable")[:, :-1]
    distances, found = (np.take_along_axis(array, others, 1).ravel() for array in (distances, found))
    starts = np.arange(count + 1) * (size - 1)
    links = scipy.sparse.csr_matrix((np.ones(len(found), np.float32), found, starts), (count, count))
    links = links + _bridges(links, coordinates)
    return scipy.sparse.csr_matrix((distances, found, starts), (count, count)), links.maximum(links.T)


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
