"""Weights for umbrella windows: runs under the restraints ½ κ (x − center)²."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array, check_finite
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.biases.mbar import Windows, shifts_without_blocks, solve
from dmapdist.inputs.formats.request import Opened
from dmapdist.inputs.matching import find_features
from dmapdist.inputs.options import Option
from dmapdist.inputs.points import Points
from dmapdist.inputs.views import in_steps, join_rows, spool, take_columns

BLOCKS = 32
"""Of time, for standard errors, which are then themselves known to an eighth."""
BLOCK_LABEL = "umbrella_block"
"""Each sample's window × BLOCKS + its block of time. The attribute ``shifts`` is ``shifts_without_blocks`` as JSON."""
_UNREACHABLE = 50.0
"""An energy in kT."""
_LARGEST_MISMATCH = 0.05
"""In kT, between a recorded bias and the restraint, which is typically 0.5. Rounded text stays below it."""


def _numbers(name: str, least: float, given: Any) -> list[Any]:
    try:
        values = np.array(given, np.float64, ndmin=1)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if not values.size or values.ndim > 2 or not (np.isfinite(values) & (values >= least)).all():
        sign = " and not negative" if least == 0 else ""
        raise SettingsError(f"{name} must be finite numbers{sign}, with one or a row for each window, not {given!r}.")
    return values.tolist()


def _row(word: str) -> list[list[float]]:
    return [[float(number) for number in word.split(",")]]


OPTIONS = (
    Option("centers", "of the umbrella windows, in the inputs' order; X,Y for two coordinates", "X", _row, True,
           partial(_numbers, "centers", -np.inf)),
    Option("kappa", "of the restraints kappa (x - center)^2 / 2, for all windows or for each", "K", _row, True,
           partial(_numbers, "kappa", 0.0)),
    Option("restrained", "the features that the centers refer to (default: all, or those that explain the bias)",
           many=True, clean=lambda names: np.ravel(names).tolist()),
    Option("restraint_period", "of those features, 0 for none (default: the input's, or 2 pi or 360 if a seam shows)",
           "P", float, True, partial(_numbers, "restraint_period", 0.0)),
)  # fmt: skip


def weigh_windows(runs: list[Opened], kt: float, options: Mapping[str, Any]) -> list[Points]:
    """Each source with its MBAR weights, and the label from which their errors follow."""
    if "centers" not in options or "kappa" not in options:
        raise SettingsError("Umbrella windows need both centers= and kappa= (--centers, --kappa).")
    parts, centers = [run.points for run in runs], np.array(options["centers"])
    centers = centers.reshape(len(centers), -1)
    spans = _find_windows(parts, len(centers))
    stiffness = _by_window(np.array(options["kappa"]), centers.shape) / kt
    recorded = [None if parts[part].weights is None else (parts[part].weights, rows) for part, rows in spans]
    for columns in _candidates(parts[0], centers.shape[1], options.get("restrained"), None not in recorded):
        values = [spool(_checked(take_columns(part.values, columns))) for part in parts]
        declared = [(parts[0].period and parts[0].period[column]) or 0.0 for column in columns]
        period = np.array(options.get("restraint_period", declared))
        if period.shape not in ((1,), (len(columns),)):
            raise SettingsError("restraint_period must be one number, or one for each restrained coordinate.")
        samples = [spool(_rows_of(values[part], rows)) for part, rows in spans]
        windows = _across_seams(Windows(samples, centers, stiffness, period * np.ones(len(columns))))
        if (wrong := _first_mismatch(windows, recorded, kt)) is None:
            break
    else:
        raise InputError(
            f"The bias that window {wrong} recorded is not kappa (x - center)² / 2 for any of the features tried. "
            "Check the order of centers, the factor ½ and the units of kappa, and that columns= holds x."
        )
    free, hessian = solve(windows)
    shifts = shifts_without_blocks(windows, free, hessian, BLOCKS)
    attributes = {"long_name": f"window × {BLOCKS} + block of time", "shifts": json.dumps(shifts.round(7).tolist())}
    logarithms = [spool(windows.weigh(free, own[rows])[0] for rows in windows.ranges(0, len(own))) for own in samples]
    largest = max(block.max() for own in logarithms for block in in_steps(own))
    for number, part in enumerate(parts):
        own = [window for window, span in enumerate(spans) if span[0] == number]
        weights = spool(np.exp(block - largest) for window in own for block in in_steps(logarithms[window]))
        label = xr.Variable(part.sample_dim, join_rows([_blocks(windows, window) for window in own]), attributes)
        parts[number] = replace(part, weights=weights, sample_labels=part.sample_labels | {BLOCK_LABEL: label})
    return parts


def _find_windows(parts: list[Points], count: int) -> list[tuple[int, slice]]:
    """The source and the rows of each window. Sources are split only if they are fewer than the windows."""
    spans = []
    for number, part in enumerate(parts):
        if not part.count:
            raise InputError(f"Input {number} has no rows, so it cannot be a window.")
        labels = [part.sample_labels[name].values for name in ("file", "trajectory") if name in part.sample_labels]
        ends = [1 + np.flatnonzero(label[1:] != label[:-1]) for label in labels if len(parts) < count]
        spans += [(number, slice(*pair)) for pair in pairwise(np.unique(np.concatenate([[0, part.count], *ends])))]
    if len(spans) != count:
        raise SettingsError(
            f"There are {count} centers, but {len(spans)} windows. Give one file or array for each, in the same order."
        )
    return spans


def _by_window(kappa: Array, shape: tuple[int, ...]) -> Array:
    if kappa.ndim == 1 and len(kappa) == shape[0]:
        if shape[0] == shape[1] and np.ptp(kappa):
            raise SettingsError("kappa could be by window or by coordinate. Give a row of coordinates for each window.")
        kappa = kappa[:, None]
    try:
        return np.broadcast_to(kappa, shape)
    except ValueError as error:
        raise SettingsError(f"kappa has the shape {kappa.shape}, which does not suit centers of {shape}.") from error


def _candidates(points: Points, axes: int, named: list[Any] | None, recorded: bool) -> list[Array]:
    """The sets of features that may be the restrained ones."""
    names = np.arange(points.features) if points.recipe.names is None else points.recipe.names
    if named is not None and len(named) == axes:
        return [find_features(names, np.array(named), "the windows")]
    if named is None and axes == points.features:
        return [np.arange(axes)]
    if named is None and axes == 1 and recorded:
        return list(np.arange(points.features)[:, None])
    raise SettingsError(f"The centers have {axes} coordinates. Name as many features with restrained= (--restrained).")


def _checked(values: Any) -> Iterator[Array]:
    start = 0
    for block in in_steps(values):
        check_finite(block, start, "a window")
        start += len(block)
        yield block.astype(np.float64)


def _rows_of(values: Any, rows: slice) -> Iterator[Array]:
    step = 2**20
    return (np.asarray(values[start : min(start + step, rows.stop)]) for start in range(rows.start, rows.stop, step))


def _across_seams(windows: Windows) -> Windows:
    """Arrays and tables declare no period. An angle shows by samples that lie a whole turn from their centers."""
    ends = np.array([[own.min(axis=0), own.max(axis=0)] for own in windows.samples])
    extent, period = np.ptp(ends, axis=(0, 1)), windows.period.copy()
    apart = np.abs(ends - windows.centers[:, None])
    beyond = windows.stiffness[:, None] * apart**2 / 2 > _UNREACHABLE
    for turn in (2 * np.pi, 360.0):
        seam = (beyond & (np.abs(apart - turn) < turn / 4)).any(axis=(0, 1))
        period[seam & (period == 0) & (extent < 1.001 * turn)] = turn
    return replace(windows, period=period)


def _first_mismatch(windows: Windows, recorded: list[Any], kt: float) -> int | None:
    """The first window whose recorded bias is not its restraint plus a constant, judged by its first rows."""
    for window, (own, bias) in enumerate(zip(windows.samples, recorded, strict=True)):
        if bias is not None:
            rows = own[next(windows.ranges(0, len(own)))]
            given = np.asarray(bias[0][bias[1].start : bias[1].start + len(rows)]) / kt
            if not np.std(given - windows.energies(rows)[:, window]) < _LARGEST_MISMATCH * max(np.std(given), 1):
                return window
    return None


def _blocks(windows: Windows, window: int) -> Array:
    count = len(windows.samples[window])
    places = (np.arange(rows.start, rows.stop) for rows in windows.ranges(0, count))
    return spool((window * BLOCKS + rows * BLOCKS // count).astype(np.int32) for rows in places)
