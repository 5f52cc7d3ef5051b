"""Tools that are called as scanpy's are: they take an AnnData, and write their answer into it."""

from typing import Any

import scipy.sparse

from dmapdist.analysis.cells.walk_matrix import walk_matrix
from dmapdist.checks import check_whole
from dmapdist.errors import InputError, SettingsError
from dmapdist.fit.diffusion_map import diffusion_map
from dmapdist.inputs.matching import listed
from dmapdist.inputs.sources import open_points
from dmapdist.interfaces.anndata import has_own_graph, to_anndata
from dmapdist.reopened.fitted import Fitted
from dmapdist.reopened.session import in_session

_MOST_GENES = 50
"""As in scanpy, more genes than this are replaced by as many principal components."""


def diffmap(
    adata: Any,
    n_comps: int = 15,
    *,
    use_rep: str | None = None,
    n_pcs: int | None = None,
    neighbors_key: str | None = None,
    key_added: str | None = None,
    transition_key: str | None = None,
    random_state: int = 0,
    copy: bool = False,
    **settings: Any,
) -> Any:
    """In place of ``scanpy.tl.diffmap``. It writes what ``to_anndata`` does, and returns None unless ``copy``.

    Parameters
    ----------
    adata
        The cells.
    n_comps
        The number of columns, of which the first is the constant mode.
    use_rep, n_pcs
        A key of ``obsm`` or ``"X"``, and how many of its columns to use. By default ``X_pca``, or else ``X``, of
        which principal components are taken if it has over 50 genes.
    neighbors_key
        Use the connectivities that ``scanpy.pp.neighbors`` stored under this key. Without it, ``use_rep``, ``n_pcs``
        and ``kernel``, scanpy's default graph is used if there is one.
    key_added
        Write ``obsm[key_added]`` and ``uns[key_added]`` instead of the usual keys.
    transition_key
        Store the transition matrix between neighbours in ``obsp`` under this key. CellRank looks for ``"T_fwd"``.
    random_state
        The fit's ``seed``.
    copy
        Leave ``adata`` as it is, and return a copy.
    settings
        Others of ``diffusion_map``. The default ``kernel`` here is the adaptive one.
    """
    check_whole("n_comps", n_comps, 2)
    if n_pcs is not None:
        check_whole("n_pcs", n_pcs, 0)
    own_graph = use_rep is not None or n_pcs is not None or "kernel" in settings
    if own_graph and neighbors_key is not None:
        raise SettingsError("neighbors_key names a finished graph, so use_rep, n_pcs and kernel cannot go with it.")
    graph = None if own_graph else _connectivities(adata, neighbors_key)
    source, kernel = (_points(adata, use_rep, n_pcs), "adaptive") if graph is None else (graph, "precomputed")
    settings = {"kernel": kernel, "seed": random_state, **settings}
    result = diffusion_map(source, n_modes=n_comps - 1, **settings)
    adata = adata.copy() if copy else adata
    client, resources = settings.get("client"), settings.get("resources")
    to_anndata(result, adata, key_added=key_added, client=client, resources=resources)
    if transition_key is not None:
        matrix = in_session(walk_matrix, Fitted.of(result), client, resources)
        adata.obsp[transition_key] = scipy.sparse.csr_matrix(matrix)
    return adata if copy else None


def _connectivities(adata: Any, key: str | None) -> Any:
    if key is None:
        if not has_own_graph(adata):
            return None
        key = "neighbors"
    name = adata.uns.get(key, {}).get("connectivities_key", "connectivities")
    if key not in adata.uns or name not in adata.obsp:
        raise InputError(f"The AnnData has no graph under {key!r}. Run scanpy.pp.neighbors, or give use_rep=.")
    return scipy.sparse.csr_array(adata.obsp[name])


def _points(adata: Any, use_rep: str | None, n_pcs: int | None) -> Any:
    if use_rep == "X" or (use_rep is None and (n_pcs == 0 or "X_pca" not in adata.obsm)):
        if use_rep is None and n_pcs != 0 and adata.n_vars > _MOST_GENES:
            return open_points(adata, variable="X", pca=n_pcs or min(_MOST_GENES, adata.n_obs - 1))
        return adata.X.toarray() if scipy.sparse.issparse(adata.X) else open_points(adata, variable="X")
    key = use_rep or "X_pca"
    if key not in adata.obsm:
        raise InputError(f"There is no {key!r} in the AnnData's obsm. It has: {listed(adata.obsm)}.")
    matrix = adata.obsm[key]
    if n_pcs and n_pcs > matrix.shape[1]:
        raise SettingsError(f"n_pcs is {n_pcs}, and {key} has only {matrix.shape[1]} columns.")
    matrix = matrix.toarray() if scipy.sparse.issparse(matrix) else getattr(matrix, "values", matrix)
    return matrix[:, : n_pcs or None]
