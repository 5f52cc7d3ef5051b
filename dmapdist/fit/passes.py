"""The memory of a pass over the input, which depends on how that is stored and not on the method."""

import math
from collections.abc import Sequence

import numpy as np
from dask.utils import format_bytes

from dmapdist.errors import ResourceError
from dmapdist.inputs.formats.slabs import HUGE_BYTES
from dmapdist.inputs.formats.zarr_stores import StoredArray
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.moments import WHOLE_COVARIANCE, tasks_for
from dmapdist.inputs.views import steps
from dmapdist.runtime.runner import Runner
from dmapdist.storage.places import found_in

_COPIES_OF_A_CHUNK = 2.3
"""As stored, as decoded, and the part that was asked for."""
_COPIES_OF_A_PIECE = 2
_COPIES_OF_A_STEP = 5
_COPIES_OF_MOMENTS, _SPARE_VECTORS = 4, 90
_BYTES_PER_ROW = 100
"""Weights, hashes and the result's columns besides the modes."""
_BYTES_PER_TEXT = 150


def require_room_to_read(points: Points, runner: Runner) -> None:
    if (needed := _decoding(points, runner)) > runner.memory:
        raise ResourceError(
            f"The input's chunks are so large that reading them needs about {format_bytes(int(needed))} of memory per "
            f"worker, and the limit is {format_bytes(runner.memory)}. Raise memory_limit, use fewer threads, or store "
            "the input in smaller chunks."
        )


def pass_memory(points: Points, runner: Runner, pieces: Sequence[slice] = (), n_modes: int = 0) -> float:
    """On one worker, for tasks that make the result's rows for these pieces, or else only read a step at a time."""
    threads = runner.threads / runner.workers
    widest = max([points.values, *_stored(points)], key=lambda array: math.prod(array.shape[1:]))
    task = _COPIES_OF_A_STEP * 8 * steps(widest.shape)[0].stop * math.prod(widest.shape[1:])
    if pieces:
        row = _COPIES_OF_A_PIECE * (points.features * points.dtype.itemsize + 8 * n_modes) + _BYTES_PER_ROW
        task, threads = task + pieces[0].stop * row, min(threads, len(pieces))
    return _decoding(points, runner) + threads * task + (_moments(points) if points.pending else 0)


def held_memory(points: Points) -> int:
    """What opening the input has loaded, such as labels and small tables."""
    arrays = [array for array in found_in(points, np.ndarray) if not isinstance(array, np.memmap)]
    return sum(array.size * _BYTES_PER_TEXT if array.dtype.kind in "OT" else array.nbytes for array in arrays)


def _stored(points: Points) -> list[StoredArray]:
    return found_in((points.values, points.weights), StoredArray)


def _decoding(points: Points, runner: Runner) -> float:
    largest = 0.0
    for array in _stored(points):
        chunk = math.prod(map(min, array.chunks, array.shape))
        at_once = min(runner.threads / runner.workers, math.prod(array.shape) / max(chunk, 1))
        size = chunk * array.dtype.itemsize
        largest = max(largest, size if size > HUGE_BYTES else size * at_once)
    return _COPIES_OF_A_CHUNK * largest


def _moments(points: Points) -> float:
    """Each task returns a covariance or, where that would be too large, its product with a block of vectors."""
    features = points.features
    size = 8 * features * (features if features <= WHOLE_COVARIANCE else 3 * (points.recipe.pca or 0) + _SPARE_VECTORS)
    return size * (min(tasks_for(size), len(steps(points.values.shape))) + _COPIES_OF_MOMENTS)
