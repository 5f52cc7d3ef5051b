"""Reweight the samples towards a target density p, by w p / ρ̂.

The corrected estimate ρ̂ = q · K(1/q), with q = K1, keeps the bias of second order. It is 1/(u v) for the
standard weights with α = 1, so it takes two products by whichever method the fit uses.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.collecting import per_sample
from dmapdist.inputs.points import Points
from dmapdist.runtime.runner import Runner
from dmapdist.runtime.staging import StagedArray, stage_array
from dmapdist.storage.scratch import Scratch

LogInverseDensity = Callable[..., Array]
"""−log ρ̂ for a piece, from the piece, its values and further arguments."""


@dataclass(frozen=True)
class Target:
    kind: str
    source: Any
    """log p: None, a function of the points, or an array that workers can slice."""
    token: str

    def log_density(self, piece: slice, values: Array) -> Array:
        if self.source is None:
            return np.zeros(len(values))
        given = self.source(values.astype(np.float64)) if callable(self.source) else self.source[piece]
        logs = np.asarray(given, np.float64)
        if logs.shape not in ((len(values),), (len(values), 1)):
            raise InputError(
                f"target must give one log density per point, not the shape {logs.shape} for {len(values)}."
            )
        if len(bad := np.flatnonzero(~(logs < np.inf))):
            raise InputError(f"Row {piece.start + bad[0]} has the target log density {logs.flat[bad[0]]}.")
        return logs.ravel()


def target_kind(target: Any) -> str | None:
    if isinstance(target, str) and target != "uniform":
        raise SettingsError(f"target must be 'uniform', a log density per sample, or a function, not {target!r}.")
    return target if target is None or isinstance(target, str) else "function" if callable(target) else "per sample"


def open_target(target: Any, points: Points, runner: Runner, scratch: Scratch) -> Target:
    kind = target_kind(target)
    assert kind
    if kind != "per sample":
        return Target(kind, target if callable(target) else None, tokenize(target))
    logs = per_sample(points, target, "target's log densities")
    return Target(kind, stage_array(logs, "target", np.dtype(np.float64), points, runner, scratch), tokenize(logs))


@dataclass(frozen=True)
class _Exponential:
    logs: StagedArray
    largest: float
    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logs.shape

    def __getitem__(self, rows: slice) -> Array:
        return np.exp(self.logs[rows] - self.largest)


def reweight(
    runner: Runner,
    scratch: Scratch,
    points: Points,
    pieces: list[slice],
    target: Target,
    inverse: LogInverseDensity,
    arguments: list[tuple],
) -> Points:
    logs = StagedArray(scratch, "log-weights", (points.count,), np.dtype(np.float64), pieces[0].stop)
    calls = [(points, piece, target, logs, inverse, *more) for piece, more in zip(pieces, arguments, strict=True)]
    largest = max(runner.run(_write_logs, calls))
    if largest == -np.inf:
        raise InputError("The target density is zero at every sample with weight.")
    return replace(points, weights=_Exponential(logs, largest))


def _write_logs(
    points: Points, piece: slice, target: Target, logs: StagedArray, inverse: LogInverseDensity, *arguments: Any
) -> float:
    values, weights = points.read(piece)
    with np.errstate(divide="ignore"):
        sums = np.log(weights) + target.log_density(piece, values) + inverse(piece, values, *arguments)
    logs[piece,] = sums
    return float(sums.max())
