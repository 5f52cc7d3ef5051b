"""Points to fit: a lazy table of samples by features, with weights and labels."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.prepare.moments import Run, run_here
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.timeline import Timeline
from dmapdist.inputs.views import Delayed

PREPARED = "sample coordinates"
"""The ``long_name`` of a result's points, which need no preparation again."""
_PIECE_ROWS = 2**19
_PIECE_BYTES = 2**25
_MOST_READS = 4
_MOST_ROWS = 10**11


def check_size(shape: Iterable[int], name: str) -> None:
    """A few bytes of metadata can declare any size."""
    if (largest := max(shape, default=0)) > _MOST_ROWS:
        raise InputError(f"There are {largest:,} rows or columns in {name}, and the limit is {_MOST_ROWS:,}.")


@dataclass(frozen=True)
class Points:
    """What ``open_points`` returns. Nothing is read until a job needs it."""

    values: Any
    """(sample, feature): anything with ``shape`` and ``dtype`` whose row slices convert to NumPy."""
    weights: Any = None
    """(sample,), likewise; None for equal weights."""
    chunk_rows: int = 1
    """Reads are cheapest at multiples of this."""
    sample_dim: str = "sample"
    sample_labels: dict[str, xr.Variable] = field(default_factory=dict)
    feature_labels: dict[str, xr.Variable] = field(default_factory=dict)
    """Coordinates along the dimension ``feature``."""
    period: tuple[float | None, ...] | None = None
    """Periods that the source itself declares, used when the fit is given none."""
    timeline: Timeline | None = None
    """For rows in time order."""
    recipe: Recipe = field(default_factory=Recipe)
    address: str | None = None
    """Where the input is stored, if in one place."""
    origin: "Points | None" = None
    """These points before the recipe scaled, projected or delayed them."""
    delayed: Delayed | None = None
    """With delays: ``values`` as a view of its undelayed ``source``."""
    pending: "Callable[[Points, Run], Points] | None" = None
    """Finishes a recipe that needs passes over the data. Until then these are the points before the recipe."""
    costly: bool = False
    """Rows are dear to make, as from compressed trajectories, so a fit keeps them in scratch space."""
    reread: "Callable[[dict[str, Array]], Points] | None" = None
    """Where the format learnt something: reads the same sources with what it learnt from others."""

    def __post_init__(self) -> None:
        shape = self.values.shape
        if len(shape) != 2:
            hint = " For one feature, use points[:, None]." if len(shape) == 1 else ""
            raise InputError(f"Points must have two dimensions (sample, feature), not the shape {shape}.{hint}")
        if any(math.isnan(size) for size in shape):
            raise InputError("The Dask array has unknown chunk sizes. Call compute_chunk_sizes() on it first.")
        check_size(shape, "the points")
        if shape[1] == 0:
            raise InputError("The points have no features.")
        for name, array in (("Points", self.values), ("Weights", self.weights)):
            if array is not None and np.dtype(array.dtype).kind not in "biuf":
                raise InputError(f"{name} must be real numbers, not {array.dtype}.")
        if self.weights is not None and tuple(self.weights.shape) != (shape[0],):
            raise InputError(f"There are {shape[0]:,} samples, but the weights have the shape {self.weights.shape}.")

    @property
    def count(self) -> int:
        return int(self.values.shape[0])

    @property
    def features(self) -> int:
        return int(self.values.shape[1])

    @property
    def dtype(self) -> np.dtype:
        """The type in which rows are read: float32 where that loses nothing."""
        return np.dtype(np.float32 if np.can_cast(self.values.dtype, np.float32) else np.float64)

    def pieces(self, at_least: int = 1) -> list[slice]:
        """Equal ranges, each a good size for one task. They are whole chunks unless those are few and huge."""
        rows = min(_PIECE_ROWS, _PIECE_BYTES // (self.features * 8), max(-(-self.count // at_least), 2**14))
        rows = max(round(rows / self.chunk_rows), 1) * self.chunk_rows
        if rows > 2 * _PIECE_ROWS and (parts := at_least * rows // self.count) > 1:
            # Decoding a huge chunk a few times costs less than leaving threads idle.
            rows = -(-rows // min(parts, _MOST_READS) // _PIECE_ROWS) * _PIECE_ROWS
        return [slice(start, min(start + rows, self.count)) for start in range(0, self.count, rows)]

    def resolved(self, run: Run = run_here) -> "Points":
        """These points after any passes that their preparation needs. ``run`` executes a batch of tasks."""
        return self.pending(self, run) if self.pending else self

    def unlabelled(self) -> "Points":
        """Small enough to send with a task, unless the values themselves are in memory."""
        return Points(
            self.values, self.weights, self.chunk_rows, self.sample_dim, period=self.period, pending=self.pending
        )

    def read(self, rows: slice) -> tuple[Array, Array]:
        """The rows' values, and their weights as given."""
        if self.pending:
            raise RuntimeError("Call resolved() on these points before reading them.")
        values = np.require(self.values[rows], self.dtype, ["C", "W", "E"])
        if self.weights is None:
            return values, np.ones(len(values))
        return values, np.require(self.weights[rows], np.float64, ["C", "W", "E"])
