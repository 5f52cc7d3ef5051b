"""Time-lagged independent components, each scaled by its correlation over the lag.

That is the kinetic map of Noé and Clementi (J. Chem. Theory Comput. 11, 2015): directions that forget within the
lag shrink to nothing, however wide they were.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
import xarray as xr

from dmapdist.arrays import Array, check_finite
from dmapdist.checks import check_whole
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.options import Option
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.moments import Run, run_here, total
from dmapdist.inputs.prepare.step import Step
from dmapdist.inputs.views import is_dask, map_rows

_MOST_FEATURES = 6000
"""Two covariance matrices of this size take 600 MB."""
_VALUES_AT_ONCE = 2**16
_REDUNDANT = 1e-9
"""Combinations of standardised features with less variance are rounding error, as after an alignment."""


class Tica(Step):
    NAME, ORDER = "tica", 60
    OPTIONS = (
        Option("tica", "keep the N slowest linear combinations", "N", int, clean=partial(check_whole, "tica", least=1)),
        Option("tica_lag", "in time steps (default: 1)", "N", int, clean=partial(check_whole, "tica_lag", least=1)),
    )

    @property
    def lag(self) -> int:
        return self.given.get("tica_lag", 1)

    def check(self, points: Points) -> None:
        if "tica" not in self.given:
            raise SettingsError("tica_lag= needs tica= (--tica), the number of components.")
        if np.diff(_edges(points)).max(initial=0) <= self.lag:
            raise InputError(f"No two samples of one trajectory are tica_lag={self.lag:,} time steps apart.")

    def learn(self, points: Points, run: Run) -> dict[str, Array]:
        period = np.array([length or 0.0 for length in points.period or [None] * points.features])
        width = points.features + int(np.count_nonzero(period))
        if width > _MOST_FEATURES:
            raise SettingsError(f"tica takes at most {_MOST_FEATURES:,} features, not {width:,}. Give pca= too.")
        # Sums about a row of the data do not cancel as sums about zero would.
        origin = _unrolled(period, np.asarray(points.values[0:1], np.float64))[0]
        held_here = isinstance(points.weights, np.ndarray) or is_dask(points.weights)
        arguments = points.weights, _edges(points), self.lag, period, origin
        now, changes = total(points.values, run_here if held_here else run, _pair_sums, 16 * width**2, *arguments)
        if not now[0, 0] > 0:
            raise InputError(f"No sample with weight has another tica_lag={self.lag:,} time steps after it.")
        mean = now[0, 1:] / now[0, 0]
        now, later = (sums[1:, 1:] / now[0, 0] - np.outer(mean, mean) for sums in (now, now - changes))
        correlations, axes = _slowest(now, later, self.given["tica"])
        loadings = now @ axes
        variances, kept = (_by_feature(period, part) for part in (np.diag(now), np.square(loadings).sum(axis=1)))
        return {
            "period": period,
            "mean": origin + mean,
            "components": axes * correlations,
            "correlation": correlations,
            "loadings": loadings,
            "kept_variance": np.divide(kept, variances, out=np.zeros_like(kept), where=variances > 0),
        }

    def apply(self, points: Points, run: Run) -> Points:
        arrays = (self.learnt[name] for name in ("period", "mean", "components"))
        values = map_rows(points.values, partial(_project, *arrays))
        names = np.array([f"TIC{i + 1}" for i in range(values.shape[1])], object)
        return replace(points, values=values, feature_labels={"feature": xr.Variable("feature", names)}, period=None)

    def undo(self, values: Array, differences: bool) -> Array:
        period, mean = self.learnt["period"], self.learnt["mean"]
        found = values / self.learnt["correlation"] @ self.learnt["loadings"].T + mean
        return _rolled(period, found, mean) - (_rolled(period, mean[None], mean) if differences else 0)


def _edges(points: Points) -> Array:
    return points.timeline.edges if points.timeline else np.array([0, points.count])


def _unrolled(period: Array, block: Array) -> Array:
    """An angle becomes its cosine, and its sine joins the end of the row."""
    if not period.any():
        return block
    angles = block[:, period > 0] * (2 * np.pi / period[period > 0]).astype(np.result_type(block.dtype, np.float32))
    block = np.hstack([block, np.sin(angles)])
    block[:, np.flatnonzero(period)] = np.cos(angles)
    return block


def _rolled(period: Array, unrolled: Array, mean: Array) -> Array:
    """Angles come back within half a period of their mean."""
    places, block = np.flatnonzero(period), unrolled[:, : len(period)].copy()
    centre = np.arctan2(mean[len(period) :], mean[places])
    turns = np.angle((unrolled[:, places] + 1j * unrolled[:, len(period) :]) * np.exp(-1j * centre))
    block[:, places] = (centre + turns) * period[places] / (2 * np.pi)
    return block


def _by_feature(period: Array, values: Array) -> Array:
    return np.bincount(np.append(np.arange(len(period)), np.flatnonzero(period)), values)


def _project(period: Array, mean: Array, components: Array, block: Array) -> Array:
    from dmapdist.native.projection import project  # numba is slow to import, and every command loads this file

    block = np.require(_unrolled(period, block), np.result_type(block.dtype, np.float32), ["C", "W"])
    out = np.empty((len(block), components.shape[1]), block.dtype)
    project(block, np.array(mean), np.array(components.T, order="C"), out)
    return out


def _pair_sums(
    values: Any, ranges: list[slice], weights: Any, edges: Array, lag: int, period: Array, origin: Array
) -> Array:
    """Products of [1, x] with itself at both ends of each pair, and of its change. A pair has its start's weight."""
    sums = np.zeros((2, len(origin) + 1, len(origin) + 1))
    for rows in ranges:
        block = np.asarray(values[rows.start : min(rows.stop + lag, edges[-1])])
        check_finite(block, rows.start)
        starts = np.arange(rows.start, rows.start + len(block) - lag)
        if not len(starts):
            continue
        pairs = 1.0 * (edges[np.searchsorted(edges, starts, "right")] > starts + lag)
        if weights is not None:
            given = np.asarray(weights[starts[0] : starts[-1] + 1], np.float64)
            if not (np.isfinite(given) & (given >= 0)).all():
                raise InputError("Weights must be finite, and not negative.")
            pairs *= given
        # Parts that stay in the cache, unless the lag is longer.
        step = max(_VALUES_AT_ONCE // len(origin), len(origin), lag)
        for first in range(0, len(pairs), step):
            part, own = block[first : first + step + lag], pairs[first : first + step]
            x = np.ones((len(part), len(origin) + 1))
            np.subtract(_unrolled(period, part), origin, out=x[:, 1:])
            changes, ends = x[lag:] - x[:-lag], np.zeros(len(x))
            ends[:-lag] = own
            ends[lag:] += own
            changes *= np.sqrt(own)[:, None]
            x *= np.sqrt(ends)[:, None]
            sums[0] += x.T @ x
            sums[1] += changes.T @ changes
    return sums


def _slowest(now: Array, later: Array, count: int) -> tuple[Array, Array]:
    """The largest correlations, and their axes with unit variance."""
    spread = np.sqrt(np.maximum(np.diag(now), 0))
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    variances, directions = scipy.linalg.eigh(now * np.outer(scale, scale))
    kept = variances > _REDUNDANT
    if count > kept.sum():
        raise SettingsError(f"tica={count} is more than the {kept.sum()} directions in which the features vary.")
    whitening = scale[:, None] * directions[:, kept] / np.sqrt(variances[kept])
    correlations, rotation = scipy.linalg.eigh(whitening.T @ later @ whitening)
    axes = whitening @ rotation[:, : -count - 1 : -1]
    loadings = scale[:, None] * (now @ axes)
    return correlations[: -count - 1 : -1], axes * np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(count)])
