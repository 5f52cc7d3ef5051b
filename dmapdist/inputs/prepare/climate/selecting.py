"""``sel=``: a region, a level or a period, by coordinate."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.checks import check
from dmapdist.errors import InputError
from dmapdist.inputs.matching import listed
from dmapdist.inputs.options import Option
from dmapdist.inputs.prepare.step import Step

_EAST = ("degrees_east", "degree_east", "degrees_e", "degree_e")
_EXPECTED = "a value, a list or a range for each of some coordinates, such as {'lat': slice(-30, 30)} or lat=-30..30"


def _clean(given: Any) -> dict[str, Any]:
    """A range becomes its ``start`` and ``stop``, and a date becomes text."""
    if isinstance(given, list | tuple) and all(isinstance(word, str) and "=" in word for word in given):
        pairs = (word.split("=", 1) for word in given)
        given = {name: [*map(_number, text.split(","))] if "," in text else _number(text) for name, text in pairs}
    check("sel", given, isinstance(given, Mapping) and len(given) > 0, _EXPECTED)
    found: dict[str, Any] = {}
    for name, wanted in given.items():
        if isinstance(wanted, str) and wanted.count("..") == 1:
            wanted = slice(*(_number(end.strip()) if end.strip() else None for end in wanted.split("..")))
        if isinstance(wanted, slice):
            check("sel", given, wanted.step is None, "without steps")
            wanted = {"start": wanted.start, "stop": wanted.stop}
        if isinstance(wanted, Mapping):
            check("sel", given, set(wanted) <= {"start", "stop"}, _EXPECTED)
            found[str(name)] = {end: _plain(wanted.get(end)) for end in ("start", "stop")}
        else:
            check("sel", given, wanted is not None and np.size(wanted) > 0, _EXPECTED)
            found[str(name)] = [*map(_plain, np.asarray(wanted))] if np.ndim(wanted) else _plain(wanted)
    return found


def _number(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _plain(value: Any) -> Any:
    value = value.values[()] if isinstance(value, xr.DataArray) else value
    if isinstance(value, np.datetime64):
        return str(value)
    if isinstance(value, date) or hasattr(value, "calendar"):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else value


class Selection(Step):
    NAME, ORDER = "sel", 0
    OPTIONS = (Option("sel", "a part of a field: lat=-30..30 level=500", "NAME=WHAT", many=True, clean=_clean),)

    def check_axes(self, names: set[str]) -> None:
        for name in self.given["sel"].keys() - names:
            raise InputError(f"sel names {name!r}, but the input's coordinates are: {listed(sorted(names))}.")

    def select(self, array: xr.DataArray, sample_dim: str, new_data: bool) -> xr.DataArray:
        for name, wanted in self.given["sel"].items():
            # One of several variables may lack a coordinate, and new data may have been cut already.
            if name not in (*array.coords, *array.dims) or not array[name].ndim:
                continue
            label = array[name]
            if label.ndim > 1:
                raise InputError(f"sel needs a coordinate along one dimension, and {name!r} has {label.dims}.")
            (dim,) = label.dims
            if dim == sample_dim and new_data:
                continue
            rows = _positions(label, wanted)
            if dim != sample_dim and not isinstance(wanted, dict | list) and len(rows) == 1:
                array = array.isel({dim: rows[0]})
            else:
                array = array.isel({dim: slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows})
        return array


def _positions(label: xr.DataArray, wanted: Any) -> Any:
    values, name = label.values, label.name
    try:
        parts = [_matching(label, one) for one in (wanted if isinstance(wanted, list) else [wanted])]
    except (KeyError, TypeError, ValueError):
        parts = [np.empty(0, int)]
    if not all(map(len, parts)):
        span = f"runs from {values[0]} to {values[-1]}" if len(values) else "is empty"
        shown = "{start}..{stop}".format(**wanted) if isinstance(wanted, dict) else wanted
        raise InputError(f"sel finds nothing for {name}={shown}. That coordinate {span}.")
    return np.concatenate(parts)


def _matching(label: xr.DataArray, wanted: Any) -> Any:
    """A range includes its ends, whichever way the coordinate runs. One of longitudes goes east from its start."""
    values = label.values
    start, stop = (wanted["start"], wanted["stop"]) if isinstance(wanted, dict) else (wanted, wanted)
    if values.dtype.kind not in "iuf":
        order = np.argsort(values, kind="stable")
        ends = (None if end is None else str(end) for end in (start, stop))
        return np.sort(xr.DataArray(order, {"at": values[order]}).sel(at=slice(*ends)).values)
    # Files keep the same grid in different precisions.
    slack, values = 1e-6 * float(np.abs(values).max()) * (values.dtype == np.float32), values.astype(np.float64)
    eastward = str(label.attrs.get("units")).lower() in _EAST or str(label.name).lower() in ("lon", "longitude")
    if eastward and None not in (start, stop) and abs(stop - start) < 360:
        return np.flatnonzero((values - start + slack) % 360 <= (stop - start) % 360 + 2 * slack)
    least, most = sorted([-np.inf if start is None else start, np.inf if stop is None else stop])
    return np.flatnonzero((values >= least - slack) & (values <= most + slack))
