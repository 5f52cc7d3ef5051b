"""What a kernel builds its operator from: the input of a fit, or the rows of a result."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.inputs.points import Points
from dmapdist.native.periodic import wrap
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.reordering import Posted, load_rows, post_rows
from dmapdist.runtime.runner import Runner
from dmapdist.runtime.shuffle import Arrange, Layout, plan_splits, sort_samples
from dmapdist.runtime.staging import StagedArray
from dmapdist.runtime.tables import Stored, Table
from dmapdist.storage.scratch import Scratch

# About the least that anything takes which needs the samples sorted.
_SECONDS_PER_SAMPLE = 2e-5


class Smoothed(NamedTuple):
    """A piece of new points, with what one step of the chain carries to them."""

    values: Array
    """(query, column). With slopes, a last axis holds the value and then its derivatives."""
    isolated: Array
    waiting: Array
    """The rows still to be done, in a compact order."""
    points: Array
    """Of those rows."""


@dataclass(frozen=True)
class Samples:
    runner: Runner
    scratch: Scratch
    points: Points
    period: Array
    tol: float
    partitions: int
    guide: Array
    """A spread of the points."""
    guide_counts: Array
    """The copies of each."""
    pieces: Callable[[int], list[slice]]
    """Of the rows, for tasks that hold this many values of each."""
    stored: Callable[[str], Stored] | None = None
    """A result's variables, by name. Without them a kernel must learn its state."""

    def sort(self, arrange: Arrange | None = None) -> Layout:
        """In compact partitions, by default of ``Tiles``."""
        self.runner.expect(_SECONDS_PER_SAMPLE * self.points.count)
        splits = plan_splits(wrap(self.guide, self.period), self.guide_counts, self.partitions)
        return sort_samples(
            self.runner, self.scratch.subfolder(uuid.uuid4().hex[:12]), self.points, self.period, splits, arrange
        )

    def load(self, layout: Layout, table: Table, width: int = 1) -> Parts:
        """A table's rows in the layout's order."""
        pieces = self.pieces(width)
        readers: list[Callable[[], Array]] = [partial(table.__getitem__, piece) for piece in pieces]
        return load_rows(layout, self.scratch, pieces, readers, np.dtype((np.float64, (width,))))

    def store(self, layout: Layout, block: Parts, width: int = 1) -> Stored:
        """The inverse of ``load``, in scratch space."""
        pieces, name = self.pieces(width), uuid.uuid4().hex[:12]
        target = StagedArray(self.scratch, name, (self.points.count, width), np.dtype(np.float64), pieces[0].stop)
        self.runner.run(
            _in_row_order, [(target, one) for one in post_rows(layout, self.scratch, pieces, _named, block)]
        )
        return Stored(target)


def _named(block: Array) -> Rows:
    return {"values": np.asarray(block, np.float64)}


def _in_row_order(target: StagedArray, posted: Posted) -> None:
    target[posted.piece,] = posted.fetch()["values"]
