"""Factors for the features, from the weights of their squared differences."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.checks import check
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.field_grid import FieldGrid
from dmapdist.inputs.fields.meanings import latitude_cosines
from dmapdist.inputs.formats.request import Opened
from dmapdist.inputs.matching import find_features, listed
from dmapdist.inputs.points import Points


def feature_scale(points: Points, weights: Any, opened: list[Opened]) -> Array:
    """With several variables, ``weights`` is for each of them, or is a dict by variable."""
    recipe = points.recipe
    if not recipe.variables or isinstance(weights, np.ndarray | list):
        found = _find(weights, recipe.grid, points.feature_labels, opened[0].named)
        return _roots(_per_feature(found, recipe.grid, recipe.names), points.features)
    each = weights if isinstance(weights, Mapping) else dict.fromkeys(recipe.variables, weights)
    check("feature_weights", list(each), set(each) <= set(recipe.variables), f"for some of {listed(recipe.variables)}")
    scale, named = np.ones(points.features), {one.variable: one.named for one in reversed(opened)}
    for name, grid, columns in recipe.fields():
        if name in each:
            found = _find(each[name], grid, grid.labels(), named.get(name, {}))
            scale[columns] = _roots(_per_feature(found, grid, None), len(grid.cells))
    return scale


def _find(weights: Any, grid: FieldGrid | None, labels: dict[str, xr.Variable], named: Mapping[Any, Any]) -> Any:
    if not isinstance(weights, str):
        return weights
    if weights != "coslat":
        if weights not in named:
            raise InputError(f"There is no variable {weights!r} in the input. It has: {listed(named)}.")
        return named[weights]
    # Models often leave their latitudes out of a field's coordinates.
    beside = {
        name: array
        for name, array in (named.items() if isinstance(named, dict) and grid else ())
        if grid and isinstance(array, xr.DataArray) and array.ndim and set(array.dims) <= set(grid.sizes)
    }
    cosines = latitude_cosines(labels | {name: array for name, array in beside.items() if name not in labels})
    return cosines if isinstance(cosines, xr.DataArray) else cosines.values


def _per_feature(weights: Any, grid: FieldGrid | None, names: Array | None) -> Any:
    if grid is not None and isinstance(weights, xr.DataArray):
        return grid.per_feature(weights, "The feature weights")
    if grid is not None and np.shape(weights) == grid.shape:
        return np.ravel(weights)[grid.cells]
    if isinstance(weights, dict | pd.Series) or (isinstance(weights, xr.DataArray) and weights.ndim == 1):
        labelled = not isinstance(weights, xr.DataArray) or weights.dims[0] in weights.coords
        weights = weights.to_series() if isinstance(weights, xr.DataArray) else pd.Series(weights)
        if labelled and names is not None:
            return weights.iloc[find_features(weights.index.to_numpy(), names, "feature_weights")]
    return weights


def _roots(weights: Any, features: int) -> Array:
    weights = np.asarray(weights)
    if weights.shape != (features,):
        raise SettingsError(f"There are {features:,} features, but their weights have the shape {weights.shape}.")
    if weights.dtype.kind not in "biuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise SettingsError("Feature weights must be finite numbers, and not negative.")
    return np.sqrt(weights.astype(np.float64))
