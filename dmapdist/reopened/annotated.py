"""An AnnData's cells, matched with a result's samples by name."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError

GENE = "gene"


def is_anndata(source: Any) -> bool:
    return hasattr(source, "obs_names") and hasattr(source, "X")


def expression_of(adata: Any, samples: pd.Index | None, what: str) -> tuple[Any, dict[str, xr.Variable]]:
    """``X`` with its rows in the samples' order, still sparse if it is, and the labels of its columns."""
    matrix = adata.X
    if matrix is None:
        raise InputError(f"{what} is an AnnData without X.")
    if adata.isbacked:
        matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix[...]
    if samples is not None and not adata.obs_names.equals(names := samples.astype(str)):
        matrix = matrix[rows_by_name(adata.obs_names, names, what)]
    return matrix, {GENE: xr.Variable(GENE, np.asarray(adata.var_names, object))}


def rows_by_name(given: pd.Index, wanted: pd.Index, where: str, remedy: str = "") -> Array:
    if given.has_duplicates:
        raise InputError(
            f"Several cells of {where} are called {given[given.duplicated()][0]!r}. "
            "Call obs_names_make_unique() before the fit."
        )
    rows = given.get_indexer(wanted)
    if (rows < 0).any():
        raise InputError(
            f"{np.count_nonzero(rows < 0):,} cells, such as {wanted[rows < 0][0]!r}, are not in {where}.{remedy}"
        )
    return rows
