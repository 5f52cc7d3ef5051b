"""Turn what users have into ``Points``."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr
import zarr

from dmapdist.errors import InputError, SettingsError
from dmapdist.storage.locations import Location
from dmapdist.storage.points import Points
from dmapdist.storage.zarr_input import StoredArray, checked, open_zarr


def open_points(
    source: Any,
    *,
    variable: str | None = None,
    sample_dim: str | None = None,
    weights: Any = None,
    absent_chunks: str = "error",
    storage_options: dict[str, Any] | None = None,
) -> Points:
    """Say, lazily, how data becomes points.

    Parameters
    ----------
    source
        A Zarr path or URL, or a NumPy, Dask, Zarr or xarray array, or an xarray Dataset.
    variable
        The array to use, where a group has several with two dimensions.
    sample_dim
        The dimension that counts samples. By default the first.
    weights
        One non-negative number per sample, or the name of such a variable in the source.
    absent_chunks
        ``"fill"`` declares that a chunk absent from a Zarr store holds the fill value.
    storage_options
        fsspec options for a URL.
    """
    if absent_chunks not in ("error", "fill"):
        raise SettingsError(f"absent_chunks must be 'error' or 'fill', not {absent_chunks!r}.")
    name, strict = "the input", absent_chunks == "error"
    if isinstance(source, str | os.PathLike):
        location = Location.of(source, storage_options)
        source, name = open_zarr(location, strict), str(location)
    elif isinstance(source, zarr.Array):
        source = checked(source, strict)

    others: Mapping[Any, Any] = {}
    if isinstance(source, Mapping):
        others, source = source, _choose_variable(source, variable, name)
    elif variable is not None:
        raise SettingsError(f"variable={variable!r} was given, but {name} is a single array.")
    elif isinstance(source, xr.DataArray):
        others = source.coords
    if isinstance(weights, str):
        weights = _named(others, weights, name)

    if isinstance(source, xr.DataArray):
        return with_weights(_labelled_points(source, sample_dim, name), weights)
    if sample_dim is not None:
        raise SettingsError(f"sample_dim={sample_dim!r} was given, but {name} has no named dimensions.")
    chunk_rows = (source.shards or source.chunks)[0] if isinstance(source, zarr.Array) and source.ndim else 1
    return with_weights(Points(_sliceable(source, name), chunk_rows=chunk_rows), weights)


def with_weights(points: Points, weights: Any) -> Points:
    if weights is None:
        return points
    if points.weights is not None:
        raise SettingsError("Weights were given twice: to open_points and to the fit.")
    if isinstance(weights, xr.DataArray):
        ours = points.sample_labels.get(points.sample_dim)
        theirs = weights.coords.variables.get(points.sample_dim)
        if ours is not None and theirs is not None and not ours.equals(theirs):
            raise InputError(f"The weights and the points have different labels along {points.sample_dim!r}.")
        weights = weights.variable
    return replace(points, weights=_sliceable(weights, "the weights"))


def _choose_variable(group: Mapping[Any, Any], variable: str | None, name: str) -> Any:
    if variable is not None:
        return _named(group, variable, name)
    tables = sorted(str(key) for key in group if group[key].ndim == 2)
    if len(tables) == 1 or "points" in tables:
        return group["points" if "points" in tables else tables[0]]
    found = f"several ({', '.join(tables)}); choose one with variable= (--variable)" if tables else "none"
    raise InputError(f"Points need an array with two dimensions, and {name} has {found}.")


def _named(group: Mapping[Any, Any], key: str, name: str) -> Any:
    if key not in group:
        raise InputError(f"There is no variable {key!r} in {name}. It has: {', '.join(map(str, group)) or 'none'}.")
    return group[key]


def _labelled_points(array: xr.DataArray, sample_dim: str | None, name: str) -> Points:
    if array.ndim != 2:
        raise InputError(f"Points must have two dimensions (sample, feature), not {array.dims}.")
    if sample_dim is not None and sample_dim not in array.dims:
        raise InputError(f"There is no dimension {sample_dim!r} in {name}. It has {array.dims}.")
    samples = sample_dim or array.dims[0]
    chunk_rows = (array.encoding.get("shards") or array.encoding.get("chunks") or (1, 1))[array.dims.index(samples)]
    array = array.transpose(samples, ...)

    def labels(dimension: Any, renamed: str) -> dict[str, xr.Variable]:
        return {
            renamed if key == dimension else str(key): xr.Variable(renamed, label.data, label.attrs)
            for key, label in array.coords.variables.items()
            if label.dims == (dimension,)
        }

    values = _sliceable(array.variable, name)
    return Points(
        values, None, chunk_rows, str(samples), labels(samples, str(samples)), labels(array.dims[1], "feature")
    )


def _sliceable(array: Any, name: str) -> Any:
    """A NumPy array, a Dask array, or a ``StoredArray``."""
    if isinstance(array, xr.Variable):
        return array.data if array.chunks or array._in_memory else StoredArray(array, name)
    if isinstance(array, zarr.Array):
        return StoredArray(array, name)
    if hasattr(array, "__dask_graph__") and hasattr(array, "chunks"):
        return array
    if scipy.sparse.issparse(array):
        raise InputError("Points must be dense. Reduce a sparse matrix first, for instance by PCA.")
    if np.ma.is_masked(array):
        raise InputError(f"Row {np.argwhere(array.mask)[0, 0]:,} of {name} has a masked value.")
    try:
        return np.asarray(array)
    except ValueError as error:
        raise InputError(f"Cannot read {name} as an array: {error}") from error
