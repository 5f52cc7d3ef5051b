"""Put input that tasks cannot read for themselves into scratch space."""

from dataclasses import dataclass, replace
from typing import Any

import dask.array
import numpy as np

from dmapdist.arrays import Array
from dmapdist.inputs.points import Points
from dmapdist.runtime.runner import Runner
from dmapdist.storage.scratch import Scratch


@dataclass(frozen=True)
class StagedArray:
    """An array in scratch files of ``step`` rows each."""

    scratch: Scratch
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    step: int

    def __getitem__(self, rows: slice) -> Array:
        width = int(np.prod(self.shape[1:]))
        parts = [
            self.scratch.read(
                f"{self.name}-{first // self.step}",
                self.dtype,
                max(rows.start - first, 0) * width,
                min(rows.stop - first, self.step) * width,
            )
            for first in range(rows.start - rows.start % self.step, rows.stop, self.step)
        ]
        return np.concatenate(parts).reshape(-1, *self.shape[1:])

    def __setitem__(self, where: tuple[slice, ...], values: Array) -> None:
        self.scratch.write(f"{self.name}-{where[0].start // self.step}", np.asarray(values, self.dtype))


def stage_whole(scratch: Scratch, name: str, values: Array) -> StagedArray:
    staged = StagedArray(scratch, name, values.shape, values.dtype, len(values))
    staged[slice(0, len(values)),] = values
    return staged


def stage_points(points: Points, runner: Runner, scratch: Scratch) -> Points:
    """Points that are small to send. A Dask array is computed once, and no array enters a task graph."""
    return replace(
        points.unlabelled(),
        values=stage_array(points.values, "values", points.dtype, points, runner, scratch),
        weights=stage_array(points.weights, "weights", np.dtype(np.float64), points, runner, scratch),
    )


def stage_array(array: Any, name: str, dtype: np.dtype, points: Points, runner: Runner, scratch: Scratch) -> Any:
    """For an array with a row for each of the points."""
    lazy, pieces = isinstance(array, dask.array.Array), points.pieces(runner.threads)
    if not lazy and (runner.in_process or not isinstance(array, np.ndarray)):
        return array
    target = StagedArray(scratch, name, array.shape, dtype, pieces[0].stop)
    if lazy:
        chunks = (target.step, *array.shape[1:])
        runner.compute(dask.array.store(array.rechunk(chunks), target, lock=False, compute=False))  # type: ignore[arg-type]
    else:
        for piece in pieces:
            target[piece,] = array[piece]
    return target
