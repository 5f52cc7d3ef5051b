"""Which coordinates are time, latitude and an ensemble's members: by their CF attributes first, and then by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError

_TIMES = ("time", "valid_time", "time_counter", "times", "t", "date")
_LATITUDES = ("latitude", "nav_lat", "lat")
_NORTH = ("degrees_north", "degree_north", "degrees_n", "degree_n", "degreesn", "degreen")
_MEMBERS = ("member", "members", "member_id", "ens", "ensemble", "ensemble_member", "realization", "number")


def holds_dates(label: xr.Variable) -> bool:
    """In any calendar, or as numbers since a date."""
    if label.dtype.kind == "O" and label.size:
        return hasattr(label[(0,) * label.ndim].values.item(), "calendar")
    return label.dtype.kind == "M" or " since " in str(label.attrs.get("units"))


def is_time(label: xr.Variable) -> bool:
    return label.attrs.get("axis") == "T" or label.attrs.get("standard_name") == "time" or holds_dates(label)


def time_dimension(array: Any) -> Any:
    dims = getattr(array, "dims", ())
    named = [dim for dim in dims if str(dim).lower() in _TIMES]
    if named or not isinstance(array, xr.DataArray):
        return next(iter(named), None)
    timed = {
        name: label.dims[0] for name, label in array.coords.variables.items() if label.ndim == 1 and is_time(label)
    }
    return next((dim for dim in dims if dim in timed), None) or next(iter(timed.values()), None)


def is_ensemble(name: Any, array: xr.DataArray) -> bool:
    label = array.coords.variables.get(name)
    return str(name).lower() in _MEMBERS or (label is not None and label.attrs.get("standard_name") == "realization")


def latitude_cosines(labels: Mapping[Any, Any]) -> Any:
    """Of the latitude among these variables, as a variable of the same kind."""
    declared = [
        name
        for name, label in labels.items()
        if label.attrs.get("standard_name") == "latitude" or str(label.attrs.get("units")).lower() in _NORTH
    ]
    named = [name for wanted in _LATITUDES for name in labels if str(name).lower() == wanted]
    if not declared + named:
        raise InputError("feature_weights='coslat' needs a latitude: a coordinate in degrees_north, or called lat.")
    latitude = labels[name := (declared + named)[0]]
    values = latitude.values
    if str(latitude.attrs.get("units")).startswith("radian"):
        values = np.degrees(values)
    # Rounding may put a pole a little beyond itself.
    if (np.abs(values) > 90.001).any() or (not declared and _counts(values)):
        raise InputError(
            f"feature_weights='coslat' needs a latitude in degrees, and {name!r} runs from {np.nanmin(values):g} to "
            f"{np.nanmax(values):g}, like an index. Give the true one the units degrees_north."
        )
    return latitude.copy(data=np.maximum(np.cos(np.radians(values.astype(np.float64))), 0))


def _counts(values: Array) -> bool:
    distinct = np.unique(values)
    return (
        values.dtype.kind in "iu" and len(distinct) > 1 and distinct[0] in (0, 1) and np.ptp(distinct) < len(distinct)
    )
