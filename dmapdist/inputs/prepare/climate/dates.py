"""The samples' times, as days and as parts of the year, in any calendar."""

import re

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.fields.meanings import is_time
from dmapdist.inputs.points import Points

_MONTHS_SINCE = re.compile(r"months? since \d+-(\d+)")


def sample_times(points: Points, purpose: str) -> xr.DataArray:
    """Numbers or dates."""
    labels = points.sample_labels
    names = [points.recipe.reading.get("time"), "time", *(name for name, label in labels.items() if is_time(label))]
    names += [name for name in labels if name.lower() in ("date", "t", "year")]
    name = next((name for name in names if name in labels), None)
    if name is None:
        raise InputError(f"{purpose} needs each sample's time, and the data has none. Name it with time= (--time).")
    values = labels[name].values
    if values.dtype.kind in "UT" or isinstance(next(iter(values), None), str):
        try:
            values = pd.to_datetime(values.astype(object), format="ISO8601").tz_localize(None).to_numpy()
        except ValueError as error:
            raise InputError(f"{purpose} needs dates such as 2024-01-31, not {str(values[0])!r}.") from error
    if pd.isna(values).any():
        raise InputError(f"{purpose} needs each sample's time, and row {pd.isna(values).argmax():,} has none.")
    return xr.DataArray(values, attrs=labels[name].attrs)


def part_of_year(times: xr.DataArray, part: str) -> Array:
    """The ``month`` or ``dayofyear``, from 1."""
    if times.dtype.kind not in "iuf":
        return np.asarray(getattr(times.dt, part).values)
    if part == "month" and (since := _MONTHS_SINCE.match(str(times.attrs.get("units")))):
        return (np.floor(times.values).astype(int) + int(since[1]) - 1) % 12 + 1
    raise InputError(f"anomalies={part!r} needs dates, and the times are plain numbers such as {times.values[0]}.")


def elapsed(times: xr.DataArray) -> Array:
    """Dates as days since 1970, and numbers as they are."""
    values = times.values
    if values.dtype.kind in "iuf":
        return values.astype(np.float64)
    if values.dtype.kind in "Mm":
        return (values - values.dtype.type(0, "D")) / np.timedelta64(1, "D")
    origin = values[0].replace(year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0)
    return np.array([(value - origin).total_seconds() for value in values]) / 86400


def kind_of_time(times: xr.DataArray) -> str:
    """Times of one kind can be compared."""
    if times.dtype.kind in "iufm":
        return f"numbers of {times.attrs.get('units', 'no unit')}"
    calendar = times.dt.calendar
    return "the standard calendar" if calendar.endswith(("gregorian", "standard")) else f"the {calendar} calendar"
