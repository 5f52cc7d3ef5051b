"""A forecast's observable and start, from files."""

from functools import partial
from typing import Any

import dask.array
import numpy as np
import xarray as xr

from dmapdist.analysis.geometry.maps import Maps
from dmapdist.arrays import Array
from dmapdist.errors import SettingsError
from dmapdist.inputs.formats.dispatch import read_source
from dmapdist.inputs.formats.request import Request
from dmapdist.inputs.points import PREPARED
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.prepare.repeating import prepare_like
from dmapdist.inputs.views import steps
from dmapdist.reopened.fitted import Fitted


def read_observable(result: xr.Dataset, name: str | None, path: str | None, fallback: str) -> Any:
    """Without a ``path``, the result's own feature or label comes before the variable of that name in ``fallback``."""
    fitted = Fitted.of(result)
    if name is None:
        if path is not None or fitted.recipe.reduced or fitted.recipe.variables:
            raise SettingsError("Name the variable or column to forecast, with --observable.")
        return _fitted_data(fitted)
    if path is None and (name in result.variables or name in result.indexes.get("feature", ())):
        return name
    request = Request(variable=name, one_of_several=True, trajectory=fitted.recipe.stacked)
    try:
        found = read_source(path or fallback, request, None)[0].named[name]
    except SettingsError:  # a table has columns instead of variables
        table = read_source(path or fallback, Request(columns=(name,)), None)[0].points
        return table.read(slice(0, table.count))[0][:, 0]
    return found.chunk("auto") if isinstance(found, xr.DataArray) else found


def last_samples(result: xr.Dataset, path: str) -> xr.DataArray:
    """The last one, or each member's."""
    points, rows = prepare_like(result, path), np.array([-1])
    if (member := points.sample_labels.get(points.recipe.stacked or "")) is not None:
        rows = np.append(np.flatnonzero(member.values[1:] != member.values[:-1]), -1)
    values = np.vstack([points.read(slice(row, row + 1))[0] for row in (rows % points.count).tolist()])
    labels = {name: label[rows] for name, label in points.sample_labels.items()}
    return xr.DataArray(values, labels, (points.sample_dim, "feature"), attrs={"long_name": PREPARED})


def _fitted_data(fitted: Fitted) -> xr.DataArray:
    maps, samples = Maps.of_input(fitted, "data", ""), fitted.samples
    rows = steps((fitted.count, max(maps.width, fitted.features)))[0].stop
    points = dask.array.asarray(fitted.result["points"].data).rechunk((rows, -1))
    undo, sizes = partial(_undone, fitted.recipe, maps), maps.specs["data"].sizes
    flat = points.map_blocks(undo, chunks=(points.chunks[0], maps.width), meta=np.empty((0, 0), maps.dtype))
    return xr.DataArray(flat.reshape(-1, *sizes.values()), maps.labels, (samples.dim, *sizes))


def _undone(recipe: Recipe, maps: Maps, points: Array) -> Array:
    return maps.split(recipe.undo(points))["data"]
