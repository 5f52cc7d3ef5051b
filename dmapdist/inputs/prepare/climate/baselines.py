"""``anomalies=`` and ``detrend=``: each feature less its mean for the time of year, and less its linear trend."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from dmapdist.arrays import Array, check_finite
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.options import Option, one_of
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.climate.dates import elapsed, kind_of_time, part_of_year, sample_times
from dmapdist.inputs.prepare.moments import Run, total
from dmapdist.inputs.prepare.step import Step
from dmapdist.inputs.views import map_rows

_LAST_DAY = 366


class _Baseline:
    """What both steps share. New data loses the fit's baseline, and not one of its own."""

    NAME: ClassVar[str]
    learnt: dict[str, Array]

    def check(self, points: Points) -> None:
        if any(points.period or ()):
            raise SettingsError(f"{self.NAME} cannot be used with periodic features, which have no mean.")
        if not points.count:
            raise InputError("There are no samples to take means of.")
        sample_times(points, self.NAME)

    def times(self, points: Points, as_in_the_fit: bool = True) -> xr.DataArray:
        times = sample_times(points, self.NAME)
        if as_in_the_fit and (kind := kind_of_time(times)) != (fitted := str(self.learnt["clock"][0])):
            raise InputError(f"The fit's {self.NAME} went by {fitted}, and the new data's times are in {kind}.")
        return times


class Anomalies(_Baseline, Step):
    NAME, ORDER = "anomalies", 20
    OPTIONS = (
        Option(
            "anomalies",
            "remove the mean of each month or dayofyear",
            "PART",
            clean=one_of("anomalies", "month", "dayofyear"),
        ),
    )

    def learn(self, points: Points, run: Run) -> dict[str, Array]:
        times, part = self.times(points, False), self.given["anomalies"]
        parts, which, counts = np.unique(part_of_year(times, part), return_inverse=True, return_counts=True)
        if np.median(counts) < 2:
            raise InputError(f"anomalies={part!r} needs two years or more: a mean of one sample would leave nothing.")
        sums = total(points.values, run, _sum_by_part, 8 * len(parts) * points.features, which, len(parts))
        sums /= counts[:, None]
        return {"parts": parts, "means": sums.astype(points.dtype), "clock": np.array([kind_of_time(times)])}

    def apply(self, points: Points, run: Run) -> Points:
        part, known = self.given["anomalies"], self.learnt["parts"]
        found = part_of_year(self.times(points, part == "dayofyear"), part)
        if _LAST_DAY not in known:  # the fit saw no leap year
            found = np.minimum(found, _LAST_DAY - 1)
        if len(unknown := np.setdiff1d(found, known)):
            raise InputError(f"The fit saw no sample with the {part} {unknown[0]}, so it has no mean to remove there.")
        values = map_rows(points.values, partial(_less_means, self.learnt["means"]), np.searchsorted(known, found))
        return replace(points, values=values)


class Detrending(_Baseline, Step):
    NAME, ORDER = "detrend", 30
    OPTIONS = (
        Option("detrend", "remove each feature's linear trend", parse=bool, clean=one_of("detrend", True, False)),
    )

    def learn(self, points: Points, run: Run) -> dict[str, Array]:
        times = self.times(points, False)
        days = elapsed(times)
        if not np.ptp(days):
            raise InputError("detrend needs samples at two times or more.")
        centred = days - days.mean()
        shares = np.array([np.full(len(days), 1 / len(days)), centred / (centred @ centred)])
        line = total(points.values, run, _weighted_sums, 16 * points.features, shares)
        return {"line": line, "middle": days.mean(keepdims=True), "clock": np.array([kind_of_time(times)])}

    def apply(self, points: Points, run: Run) -> Points:
        days, line = elapsed(self.times(points)) - self.learnt["middle"], self.learnt["line"].astype(points.dtype)
        return replace(points, values=map_rows(points.values, partial(_less_line, line), days.astype(points.dtype)))


def _checked(values: Any, rows: slice) -> Array:
    block = np.asarray(values[rows])
    check_finite(block, rows.start)
    return block


def _sum_by_part(values: Any, ranges: list[slice], which: Array, parts: int) -> Array:
    sums = np.zeros((parts, values.shape[1]))
    for rows in ranges:
        block = _checked(values, rows)
        for part in np.unique(which[rows]):
            sums[part] += block[which[rows] == part].sum(axis=0, dtype=np.float64)
    return sums


def _weighted_sums(values: Any, ranges: list[slice], shares: Array) -> Array:
    return np.asarray(sum(shares[:, rows] @ _checked(values, rows) for rows in ranges))


def _less_means(means: Array, block: Array, which: Array) -> Array:
    return block - means[which]


def _less_line(line: Array, block: Array, days: Array) -> Array:
    left = block - line[0]
    left -= days[:, None] * line[1]
    return left
