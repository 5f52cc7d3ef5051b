"""Sample weights from their logarithms or from a bias, and feature weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.biases import umbrella
from dmapdist.inputs.biases.coverage import require_one_ensemble
from dmapdist.inputs.formats.request import Opened
from dmapdist.inputs.matching import find_features, listed
from dmapdist.inputs.points import Points
from dmapdist.inputs.views import in_steps, map_rows

OPTIONS = umbrella.OPTIONS
"""Arguments that go with ``kt``."""


def unbiased(runs: list[Opened], kt: float, options: Mapping[str, Any]) -> list[Points]:
    """Each source with the weights that ``kt=`` gives it.

    The runs' points have the same features in the same order. Their ``weights`` hold the bias, if one is known.
    """
    if any(option.name in options for option in OPTIONS):
        return umbrella.weigh_windows(runs, kt, options)
    for run in runs:
        if run.points.weights is None:
            found = f" The input has: {listed(run.biases)}." if run.biases else ""
            raise SettingsError(f"Name the bias that kt= (--kt) undoes, with bias= (--bias).{found}")
    parts = [from_bias(run.points, kt) for run in runs]
    if len(parts) > 1:
        require_one_ensemble(parts)
    return parts


def from_logarithms(points: Points, divisor: float = 1.0) -> Points:
    """exp(weights / divisor), scaled so that the largest is 1, since the plain exponential may overflow."""
    largest = np.max([block.astype(np.float64).max(initial=-np.inf) for block in in_steps(points.weights)])
    if not np.isfinite(largest):
        raise InputError(f"Log-weights and biases must be finite or -inf, and the largest here is {largest}.")
    return replace(points, weights=map_rows(points.weights, partial(_exponential, float(largest), divisor)))


def from_bias(points: Points, kt: float) -> Points:
    """One biased run's weights exp(bias/kT), scaled to sum to its effective sample size.

    A bias is known only up to a constant for each run, so runs that are pooled must each be normalised.
    """
    weights = from_logarithms(points, kt).weights
    total, squares = np.sum([(block.sum(), block @ block) for block in in_steps(weights)], axis=0)
    return replace(points, weights=map_rows(weights, partial(np.multiply, total / squares)))


def feature_scale(points: Points, weights: Any) -> Array:
    """The factor for each feature that gives its squared differences these weights."""
    grid, labels = points.recipe.grid, points.feature_labels
    if isinstance(weights, str):  # "coslat": a name in the source has been looked up already
        latitude = next((labels[name] for name in labels if name.lower() in ("lat", "latitude", "nav_lat")), None)
        if latitude is None:
            raise InputError("feature_weights='coslat' needs a coordinate called lat or latitude, in degrees.")
        weights = np.maximum(np.cos(np.radians(latitude.values.astype(np.float64))), 0)
    elif grid is not None and isinstance(weights, xr.DataArray):
        weights = grid.per_feature(weights, "The feature weights")
    elif grid is not None and np.shape(weights) == grid.shape:
        weights = np.ravel(weights)[grid.cells]
    elif isinstance(weights, dict | pd.Series) or (isinstance(weights, xr.DataArray) and weights.ndim == 1):
        labelled = not isinstance(weights, xr.DataArray) or weights.dims[0] in weights.coords
        weights = weights.to_series() if isinstance(weights, xr.DataArray) else pd.Series(weights)
        if labelled and points.recipe.names is not None:
            weights = weights.iloc[find_features(weights.index.to_numpy(), points.recipe.names, "feature_weights")]
    weights = np.asarray(weights)
    if weights.shape != (points.features,):
        raise SettingsError(
            f"There are {points.features:,} features, but their weights have the shape {weights.shape}."
        )
    if weights.dtype.kind not in "biuf" or not (np.isfinite(weights) & (weights >= 0)).all():
        raise SettingsError("Feature weights must be finite numbers, and not negative.")
    return np.sqrt(weights.astype(np.float64))


def _exponential(largest: float, divisor: float, logarithms: Array) -> Array:
    return np.exp((logarithms.astype(np.float64) - largest) / divisor)
