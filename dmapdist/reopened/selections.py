"""Sets of samples, as users give them: a mask, names or row numbers."""

from collections.abc import Set
from typing import Any

import numpy as np
import pandas as pd

from dmapdist.arrays import Array
from dmapdist.errors import InputError


def listed_samples(given: Any, names: pd.Index | None, count: int, what: str) -> Array | None:
    """The mask of the samples that ``given`` lists by name or by row. None if it is no such list."""
    if isinstance(given, Set):
        given = list(given)
    # A lazy mask must not be computed here.
    if getattr(getattr(given, "dtype", None), "kind", "") in ("b", "f"):
        return None
    entries = np.atleast_1d(np.asarray(given))
    if entries.ndim != 1:
        return None
    kind = pd.api.types.infer_dtype(entries) if len(entries) else "integer"
    if kind == "integer":
        rows = entries.astype(np.int64)
        if len(rows) == count > 2 and rows.min() >= 0 and rows.max() <= 1:
            return None  # meant as a mask
        if len(outside := rows[(rows < -count) | (rows >= count)]):
            raise InputError(f"{what} holds row {outside[0]}, and there are {count:,} samples.")
    elif kind in ("string", "datetime64", "datetime"):
        rows = _rows_of(entries, names, what)
    else:
        return None
    mask = np.zeros(count, bool)
    mask[rows] = True
    return mask


def _rows_of(entries: Array, names: pd.Index | None, what: str) -> Array:
    if names is None:
        raise InputError(f"No sample is called {str(entries[0])!r}: they have no names. Give {what} as rows or a mask.")
    wanted = pd.Index(entries.tolist() if entries.dtype.kind == "T" else entries).unique()
    if names.dtype.kind == "M":
        wanted = pd.DatetimeIndex(wanted)
    rows = np.flatnonzero(names.isin(wanted))
    found = names[rows]
    if len(unknown := wanted.difference(found, sort=False)):
        raise InputError(f"No sample is called {str(unknown[0])!r}. Unknown names in {what}: {len(unknown):,}.")
    if found.has_duplicates:
        raise InputError(
            f"Several samples are called {str(found[found.duplicated()][0])!r}. Give {what} as a boolean mask."
        )
    return rows
