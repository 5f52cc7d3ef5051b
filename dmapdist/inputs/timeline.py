"""Find the runs of consecutive rows that are one time step apart."""

from dataclasses import dataclass

import dask.array
import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.views import steps

# Calendar months differ by a tenth, and a skipped row doubles the step.
STEP_TOLERANCE = 0.25
_LAZY_ROWS = 2**22


@dataclass(frozen=True)
class Timeline:
    edges: Array
    """The first row of each segment, then the number of rows."""
    step: float = 1.0
    """0 if no trajectory has two rows."""
    units: str = "steps"

    def label(self, dim: str) -> xr.Variable:
        count = int(self.edges[-1])
        rows = np.arange(count) if count <= _LAZY_ROWS else dask.array.arange(count, chunks=_LAZY_ROWS)
        number = self._number(rows) if isinstance(rows, np.ndarray) else rows.map_blocks(self._number)
        return xr.Variable(dim, number, {"long_name": "run of rows that are one time step apart", "units": "1"})

    def _number(self, rows: Array) -> Array:
        return np.searchsorted(self.edges, rows, "right") - 1


def find_timeline(count: int, time: xr.Variable | float | None, runs: list[xr.Variable]) -> Timeline:
    """Segments end where a label in ``runs`` changes, and where ``time`` does not advance by its usual step."""
    # Each range overlaps the next by a row, so that every consecutive pair is seen once.
    ranges = [slice(rows.start, rows.stop + 1) for rows in steps((count,))]
    if isinstance(time, xr.Variable):
        usual, units = _usual_step(time, runs, ranges[0])
    else:
        usual, units = (1.0, "steps") if time is None else (time, "")
    edges, total, pairs = [np.array([0])], 0.0, 0
    for rows in ranges:
        joined = _same_run(runs, rows, count)
        if isinstance(time, xr.Variable):
            advances = _advances(time, rows)[0]
            joined &= np.abs(advances - usual) <= STEP_TOLERANCE * usual
            total, pairs = total + advances[joined].sum(), pairs + int(joined.sum())
        edges.append(rows.start + 1 + np.flatnonzero(~joined))
    step = float(f"{total / pairs:.12g}") if pairs else usual
    return Timeline(np.concatenate([*edges, [count]]), float(step), units)


def _usual_step(clock: xr.Variable, runs: list[xr.Variable], rows: slice) -> tuple[float, str]:
    advances, units = _advances(clock, rows)
    advances = advances[_same_run(runs, rows, len(clock))]
    forward = np.sort(advances[advances > 0])
    if 2 * len(forward) < len(advances):
        raise InputError("Time does not increase from row to row. Sort the rows by trajectory, then by time.")
    return (forward[(len(forward) - 1) // 2] if len(forward) else 0.0), units


def _same_run(runs: list[xr.Variable], rows: slice, count: int) -> Array:
    same = np.ones(max(min(rows.stop, count) - rows.start - 1, 0), bool)
    for run in runs:
        values = run[rows].values
        same &= values[1:] == values[:-1]
    return same


def _advances(clock: xr.Variable, rows: slice) -> tuple[Array, str]:
    times = clock[rows].values
    if times.dtype.kind in "iuf":
        return np.diff(times.astype(np.float64)), str(clock.attrs.get("units", ""))
    try:
        if times.dtype.kind in "UST" or isinstance(next(iter(times), None), str):
            # Only ISO dates, since 01/02/2024 has two readings.
            times = pd.to_datetime(times.astype(object), format="ISO8601", utc=True).tz_localize(None).to_numpy()
        return np.asarray(pd.to_timedelta(np.diff(times)) / pd.Timedelta(days=1)), "days"
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Times must be numbers or dates such as 2024-01-31, and these begin with {str(times[0])!r}. "
            "If the rows are evenly spaced, give the step instead: time=1 (--time 1)."
        ) from error
