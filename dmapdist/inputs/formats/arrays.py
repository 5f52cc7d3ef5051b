"""Plain and labelled arrays, and groups of them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr
import zarr
from zarr.abc.store import Store

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.field_grid import FieldGrid, plain_attributes
from dmapdist.inputs.fields.meanings import time_dimension
from dmapdist.inputs.fields.members import MEMBER, member_dimension, member_labels
from dmapdist.inputs.formats.request import LAST_RESORT, Format, Opened, Request
from dmapdist.inputs.formats.zarr_stores import ABSENT_CHUNKS, StoredArray, checked, is_strict, open_zarr
from dmapdist.inputs.matching import find_features, listed, take_features
from dmapdist.inputs.points import Points, check_size
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.samples import INPUT_ROW
from dmapdist.inputs.views import View, in_steps, is_dask, map_rows, spool
from dmapdist.storage.appending import INGESTED

LOCAL_COPY = "dmapdist_local_copy"
"""In the encoding of a variable whose file was downloaded, so that workers cannot read it."""
_LAZY_LABELS = 2**22
_DASK_KEY = re.compile(r"-[0-9a-f]{32}$")


def read_group(group: Mapping[Any, Any], request: Request) -> Opened:
    variable = request.choose("variable", group) or only_candidate(group, request)
    array, rest = request.find(group, variable), replace(request, variable=None)
    if not isinstance(group, xr.Dataset):
        opened = read_array(array, rest)
        members = tuple(replace(one, variable=variable) for one in opened.members)
        return replace(opened, named=group, variable=variable, members=members)
    if INGESTED in array.attrs:
        return _read_ingested(group, request)
    return _read_labelled(array, {key: group[key] for key in group.variables}, rest, variable)


def _read_ingested(store: xr.Dataset, request: Request) -> Opened:
    array = store.set_coords(store.attrs["labels"])["points"]
    stored = Recipe.of(store)
    stored.reading.pop("rows", None)
    period = tuple(period or None for period in array.attrs[INGESTED]) or None
    array = array.drop_vars(INPUT_ROW, errors="ignore")  # the store's own rows are the input now
    points = replace(_labelled_points(array, array.dims[0], Request(request.name)), period=period, recipe=stored)
    return Opened(_take_columns(points, request), {key: store[key] for key in store.variables}, ingested=True)


def read_array(array: Any, request: Request) -> Opened:
    name = getattr(array, "name", None) if isinstance(array, xr.DataArray) else None
    if request.one_of_several and request.variable:
        request.find({name: array} if name else {}, request.variable)
    elif name != request.variable:
        request.refuse("variable", because="is a single array")
    if isinstance(array, xr.DataArray):
        return _read_labelled(array, dict(array.coords), request, request.variable)
    request.refuse("sample_dim", because="has no named dimensions")
    return Opened(_take_columns(_plain_points(array, request), request))


def _read_labelled(
    whole: xr.DataArray, named: dict[Any, xr.DataArray], request: Request, variable: str | None
) -> Opened:
    whole, samples = _with_samples(whole, request)
    array = whole
    for step in request.steps:
        array = step.select(array, str(samples), request.like is not None and not request.again)
    members = member_dimension(array, samples, request)
    for dim in (samples, members):
        if dim in array.indexes and not array.indexes[dim].equals(whole.indexes[dim]):
            named = {key: other.sel({dim: array[dim]}) if dim in other.dims else other for key, other in named.items()}
    # xarray names an array after the key of its Dask graph.
    name = None if whole.name is None or _DASK_KEY.search(str(whole.name)) else str(whole.name)

    def read(part: xr.DataArray, beside: dict[Any, xr.DataArray]) -> Opened:
        points = _labelled_points(part, samples, request)
        which = member_labels(part, request, members)
        labels = {
            key: xr.Variable(samples, np.broadcast_to(value, points.count), MEMBER) for key, value in which.items()
        }
        recipe = replace(points.recipe, reading=points.recipe.reading | ({"members": str(members)} if members else {}))
        points = replace(points, sample_labels=points.sample_labels | labels, recipe=recipe)
        quantity, axes = (name, whole.attrs.get("units")), frozenset(map(str, (*whole.dims, *whole.coords)))
        return Opened(_take_columns(points, request), beside, variable, quantity=quantity, axes=axes)

    if members is None:
        return read(array, named)
    array = array.assign_coords({members: array[members].values})
    if not array.indexes[members].is_unique:
        raise InputError(f"Several members of {request.name} have the same label along {members!r}.")
    each = tuple(
        read(array.isel({members: k}), {key: v.isel({members: k}, missing_dims="ignore") for key, v in named.items()})
        for k in range(array.sizes[members])
    )
    return replace(each[0], members=each)


def _take_columns(whole: Points, request: Request) -> Points:
    if request.columns is None:
        return whole
    names = whole.recipe.names
    given = np.arange(whole.features) if names is None else names
    columns = find_features(given, np.array(request.columns, object), request.name)
    points = take_features(whole, columns)
    if names is None and whole.recipe.grid is None:
        # Remember which columns these were, for new data of the same width.
        reading = {"positions": columns.tolist(), "width": whole.features}
        points = replace(points, recipe=replace(points.recipe, reading=reading))
    return points


def sliceable(array: Any, name: str) -> Any:
    """A NumPy array, a Dask array, or a stored array whose slices are read on demand."""
    if isinstance(array, xr.DataArray):
        array = array.variable
    if isinstance(array, xr.Variable) and LOCAL_COPY in array.encoding and array.ndim:
        return spool(in_steps(StoredArray(array, name)))
    if isinstance(array, xr.Variable):
        return array.data if array.chunks or array._in_memory else StoredArray(array, name)
    if isinstance(array, zarr.Array):
        return StoredArray(array, name)
    if is_dask(array) or isinstance(array, StoredArray | np.memmap | View):
        return array
    if scipy.sparse.issparse(array):
        raise InputError("Points must be dense. Reduce a sparse matrix with pca= in open_points.")
    if np.ma.is_masked(array):
        raise InputError(f"Row {np.argwhere(array.mask)[0, 0]:,} of {name} has a masked value.")
    return as_numpy(array, name)


def as_numpy(given: Any, name: str) -> Array:
    """NumPy would take any other object that can be indexed apart, an element at a time and perhaps without end."""
    item = given
    while isinstance(item, list | tuple) and item:
        item = item[0]
    is_array = any(hasattr(item, name) for name in ("__array_interface__", "__array__")) and not hasattr(item, "obsm")
    if not is_array and hasattr(item, "__getitem__") and not isinstance(item, Sequence):
        hint = (
            "Pass one of its arrays, such as X, or an entry of obsm." if hasattr(item, "obsm") else "Pass its numbers."
        )
        raise InputError(f"Cannot read {name} as an array: it is of the type {type(item).__name__}. {hint}")
    try:
        return np.asarray(given)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read {name} as an array: {error}") from error


def only_candidate(group: Mapping[Any, Any], request: Request) -> str:
    if "points" in group:
        return "points"
    bounds = {str(getattr(group[key], "attrs", {}).get("bounds")) for key in getattr(group, "coords", ())}
    taken = {*bounds, *request.weights, *request.labels}
    keys = [str(key) for key in group if key not in taken and not str(key).endswith(("_bnds", "_bounds"))]
    numeric = {key: group[key] for key in keys if np.dtype(getattr(group[key], "dtype", object)).kind in "biuf"}
    tables = [key for key, array in numeric.items() if len(array.shape) >= 2]
    # A mask or the cells' areas is not a series of samples.
    series = [key for key, array in numeric.items() if time_dimension(array)]
    candidates = [key for key in tables if key in series] or tables or series or list(numeric)
    if len(candidates) != 1:
        found = f"several ({listed(sorted(candidates))}); choose one with variable= (--variable)"
        raise InputError(f"Points need an array of numbers, and {request.name} has {found if candidates else 'none'}.")
    return candidates[0]


def _plain_points(array: Any, request: Request) -> Points:
    chunk_rows = (array.shards or array.chunks)[0] if isinstance(array, zarr.Array) and array.ndim else 1
    values, like = sliceable(array, request.name), request.like
    check_size(values.shape, request.name)
    if like and like.grid and values.shape[1:] == like.grid.shape:
        values = map_rows(values, partial(like.grid.features, gaps=request.gaps))
    elif len(values.shape) == 1 and (request.series or request.one_of_several):
        values = map_rows(values, partial(np.expand_dims, axis=1))
    return Points(values, chunk_rows=chunk_rows)


def _with_samples(array: xr.DataArray, request: Request) -> tuple[xr.DataArray, Any]:
    """The array, and its dimension that counts samples."""
    if request.sample_dim is not None and request.sample_dim not in array.dims:
        raise InputError(f"There is no dimension {request.sample_dim!r} in {request.name}. It has {array.dims}.")
    samples, like = request.choose("sample_dim", array.dims) or time_dimension(array), request.like
    if samples is None and like and any(set(array.dims) == set(grid.sizes) for _, grid, _ in like.fields()):
        samples = like.reading.get("sample_dim", "sample")
        array = array.expand_dims(samples)
    others = [dim for dim in array.dims if dim != (like.stacked if like else request.trajectory)]
    if (
        samples is None
        and len(others) != 2
        and array.ndim != 2
        and not (array.ndim == 1 and (request.series or request.one_of_several))
    ):
        raise InputError(
            f"Points must have two dimensions (sample, feature), a time dimension or a sample_dim= (--sample-dim), "
            f"and {request.name} has {array.dims}."
        )
    return array, samples or (others or array.dims)[0]


def _labelled_points(array: xr.DataArray, samples: Any, request: Request) -> Points:
    chunks = array.encoding.get("shards") or array.encoding.get("chunks") or array.encoding.get("chunksizes")
    chunk_rows = array.encoding.get("preferred_chunks", {}).get(samples, 1)
    chunk_rows = chunks[array.dims.index(samples)] if chunks and len(chunks) == array.ndim else chunk_rows
    array = array.transpose(samples, ...)
    if array.ndim > 2 and not array.size:
        raise InputError(f"There are no values in {request.name}, whose shape is {dict(array.sizes)}.")

    def labels(dimension: Any, renamed: str) -> dict[str, xr.Variable]:
        return {
            renamed if key == dimension else str(key): xr.Variable(renamed, _label_data(label), plain_attributes(label))
            for key, label in array.coords.variables.items()
            if label.dims == (dimension,) and not _is_stacked(array, key)
        }

    values, grid, feature_labels = sliceable(array, request.name), None, {}
    is_field = array.ndim > 2 or request.one_of_several
    if array.ndim == 1 and not is_field:
        values = map_rows(values, partial(np.expand_dims, axis=1))
    elif (
        array.size
        and array.dtype.kind in "biuf"
        and (is_field or (samples == time_dimension(array) and _has_holes(array)))
    ):
        # With gaps, the cells that have values are known only when all the sources have been seen.
        grid = FieldGrid.of(array[0]).whole() if request.gaps else FieldGrid.of(array[0])
        if not len(grid.cells):
            raise InputError(f"Every cell of the first sample in {request.name} is missing.")
        values = map_rows(values, partial(replace(grid, coords=_axes(grid)).features, gaps=request.gaps))
        feature_labels = grid.labels()
    else:
        feature_labels = labels(array.dims[1], "feature")
    names = feature_labels["feature"].values if "feature" in feature_labels and grid is None else None
    return Points(
        values,
        chunk_rows=chunk_rows,
        sample_dim=str(samples),
        sample_labels=labels(samples, str(samples)),
        feature_labels=feature_labels,
        recipe=Recipe(names, grid, reading={"sample_dim": str(samples)} if grid or request.sample_dim else {}),
    )


def _label_data(label: xr.Variable) -> Any:
    """A long stored label stays on disk."""
    long = (
        label.size > _LAZY_LABELS
        and LOCAL_COPY not in label.encoding
        and not label._in_memory
        and not label.chunks
        and label.dtype.kind in "biufM"
    )
    return (label.chunk(_LAZY_LABELS) if long else label).data


def _has_holes(array: xr.DataArray) -> bool:
    """An unstructured grid has land too. A Dask array is not computed only to find out."""
    return not array.chunks and bool(array[0].isnull().any())


def _axes(grid: FieldGrid) -> dict[str, xr.Variable]:
    return {name: label for name, label in grid.coords.items() if name in grid.sizes}


def _is_stacked(array: xr.DataArray, key: Any) -> bool:
    """The tuples of a MultiIndex, which no store can hold. Its levels are labels of their own."""
    return key in array.dims and key in array.xindexes and array.xindexes.is_multi(key)


def _read_arrays(source: Any, request: Request) -> Opened:
    if request.folder or isinstance(source, zarr.Group | Store | zarr.storage.StorePath):
        source = open_zarr(source, request)
    elif isinstance(source, zarr.Array):
        source = checked(source, is_strict(request))
    return (read_group if isinstance(source, Mapping) else read_array)(source, request)


ARRAYS = Format(
    "arrays", lambda _, request: request.folder or request.start is None, _read_arrays, (ABSENT_CHUNKS,), LAST_RESORT
)
