"""Fits over a range of ε, and what they say about the bias."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import SettingsError
from dmapdist.fit.diffusion_map import diffusion_map
from dmapdist.fit.opening import prepare_once
from dmapdist.fit.settings import Settings
from dmapdist.inputs.prepare.metrics import maps_rows
from dmapdist.inputs.sources import as_points
from dmapdist.resources import Resources


def sweep(
    points: Any, epsilons: Sequence[float], *, output: str | os.PathLike[str] | None = None, **settings: Any
) -> xr.Dataset:
    """``diffusion_map`` at each ε, as one Dataset with a rising ``epsilon`` dimension.

    ``rate_bias`` estimates each rate's distance from its limit as ε → 0, by extrapolating the parabola through
    it and its two neighbours in the sweep; with two values of ε, the line. It magnifies sampling noise, so space
    the values by factors of about 2, and distrust it where samples have few neighbours.

    With ``output``, a folder, each fit is stored there as ``epsilon-VALUE.zarr`` and the Dataset is lazy.
    """
    if "epsilon" in settings or np.ndim(epsilons) != 1 or not len(epsilons) or "auto" in list(epsilons):
        raise SettingsError("Give the values of epsilon as a list of numbers, in epsilons.")
    for epsilon in (given := np.asarray(epsilons).tolist()):
        Settings(epsilon=epsilon)
    if len(set(given)) < len(given):
        raise SettingsError("epsilons has a value twice.")
    kernel = Settings(kernel=settings.get("kernel", "auto")).kernel_object
    needs_features = (
        settings.get("period") is not None or settings.get("like") is not None or callable(settings.get("target"))
    )
    if not maps_rows(kernel.metric) and not needs_features:
        weights = settings.pop("weights", None)
        points = as_points(points, weights)
        points = prepare_once(
            points, settings.get("tol", Settings.tol), settings.get("client"), settings.get("resources") or Resources()
        )
    widths, fits = np.sort(np.array(given, np.float64)), []
    for epsilon in widths.tolist():
        place = None if output is None else f"{os.fspath(output).rstrip('/')}/epsilon-{epsilon!r}.zarr"
        fit = diffusion_map(points, epsilon=epsilon, output=place, **settings)
        fits.append(
            fit.drop_dims(["sinkhorn_step", "lanczos_step", "landmark"], errors="ignore").assign(
                method=fit.attrs["method"]
            )
        )
    varying = [name for name, values in fits[0].items() if name != "points" and _depends_on_epsilon(values)]
    attributes = {"long_name": "the kernel's variance", "units": "squared units of the data"}
    swept = xr.concat(
        fits, xr.Variable("epsilon", widths, attributes),
        data_vars=varying, coords="minimal", compat="override", join="override", combine_attrs="drop_conflicts",
    )  # fmt: skip
    swept.attrs.pop("epsilon", None)
    swept["method"].attrs = {"long_name": "how the kernel was applied", "units": "1"}
    described = {"long_name": "estimated rate less its limit as epsilon -> 0", "units": swept["rate"].attrs["units"]}
    return swept.assign(rate_bias=(("epsilon", "mode"), _bias(widths, swept["rate"].values), described))


def _depends_on_epsilon(variable: xr.DataArray) -> bool:
    """All but the preparation of the input."""
    learnt = str(variable.name).startswith(("learnt_", "lead_in_"))
    return not (learnt or any("feature" in str(dim) or "pca" in str(dim) for dim in variable.dims))


def _bias(widths: Array, rates: Array) -> Array:
    bias, count = np.full_like(rates, np.nan), min(len(widths), 3)
    for index in range(len(widths) if count > 1 else 0):
        near = np.arange(count) + np.clip(index - 1, 0, len(widths) - count)
        bias[index] = rates[index] - np.linalg.solve(np.vander(widths[near] / widths[index]), rates[near])[-1]
    return bias
