"""Make rows that are dear only once, and keep them in scratch space for the passes that follow."""

from dataclasses import replace
from typing import Any

from dmapdist.inputs.points import Points
from dmapdist.progress import stage
from dmapdist.runtime.runner import Runner
from dmapdist.runtime.staging import StagedArray
from dmapdist.storage.scratch import Scratch

_MOST_FEATURES = 1024
"""Wider rows, such as all distances in a protein, would take far more space than the files that they come from."""
_TASKS_PER_THREAD = 4


def resolve_once(points: Points, runner: Runner, scratch: Scratch) -> Points:
    """``points.resolved``. Costly rows are kept before their preparation, and again if that narrows them."""
    prepared = _keep(points, runner, scratch, "read").resolved(runner.run)
    return _keep(prepared, runner, scratch, "prepare") if prepared.features < points.features else prepared


def _keep(points: Points, runner: Runner, scratch: Scratch, name: str) -> Points:
    if not points.costly or points.features > _MOST_FEATURES:
        return points
    step = min(points.pieces()[0].stop, -(-points.count // (_TASKS_PER_THREAD * runner.threads)))
    kept = StagedArray(scratch, name, points.values.shape, points.dtype, step)
    calls = [(points.values, kept, slice(row, min(row + step, points.count))) for row in range(0, points.count, step)]
    with stage(name) as progress:
        runner.run(_copy, calls, progress)
    return replace(points, values=kept, delayed=None)


def _copy(values: Any, kept: StagedArray, rows: slice) -> None:
    kept[rows,] = values[rows]
