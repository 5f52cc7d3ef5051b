"""A result's samples in compact partitions on the workers, and tables in that order."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.choice import costs
from dmapdist.inputs.points import Points
from dmapdist.native.periodic import wrap
from dmapdist.reopened.session import Session
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.reordering import load_rows
from dmapdist.runtime.shuffle import (
    Arrange,
    Layout,
    Mailboxes,
    as_records,
    fetch_rows,
    plan_splits,
    post_rows,
    sort_samples,
)
from dmapdist.runtime.staging import StagedArray
from dmapdist.runtime.tables import Stored, Table

_SECONDS_PER_SAMPLE = 2e-6
_BYTES_PER_SAMPLE = 250
_SPREAD_ROWS = 2**14


@dataclass(frozen=True)
class _Column:
    """A table of one column, as an array of one dimension."""

    table: Stored
    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int]:
        return self.table.shape[:1]

    def __getitem__(self, rows: slice) -> Array:
        return self.table[rows][:, 0]


def held_bytes(session: Session) -> float:
    """Per worker, for the points and a few columns."""
    return session.fitted.count * (12 * session.fitted.features + _BYTES_PER_SAMPLE) / session.runner.workers


def count_partitions(session: Session) -> int:
    fitted = session.fitted
    costs.Cost("blocks", 0, held_bytes(session), 0).require(session.runner)
    return costs.count_partitions(
        session.runner, fitted.count * _SECONDS_PER_SAMPLE, 8 * fitted.count * fitted.features
    )


def spread_of(session: Session, name: str) -> Array:
    """Evenly spaced rows of one of the result's variables."""
    step = max(session.fitted.count * max(session.fitted.features // 256, 1) // _SPREAD_ROWS, 1)
    return np.vstack(session.each(partial(_every, step), session.table(name)))


def sort_result(session: Session, arrange: Arrange | None = None) -> Layout:
    period, partitions = session.fitted.period, count_partitions(session)
    sample = wrap(spread_of(session, "points"), period)
    points = Points(session.table("points"), _Column(session.table("weight")), session.pieces()[0].stop)
    splits = plan_splits(sample, np.ones(len(sample)), partitions)
    return sort_samples(session.runner, session.new_scratch(), points, period, splits, arrange)


def load_table(session: Session, layout: Layout, table: Table, width: int) -> Parts:
    pieces = session.pieces(width)
    readers: list[Callable[[], Array]] = [partial(table.__getitem__, piece) for piece in pieces]
    return load_rows(layout, session.scratch, pieces, readers, np.dtype((np.float64, (width,))))


def store_table(session: Session, layout: Layout, block: Parts, width: int) -> Stored:
    """The inverse of ``load_table``."""
    pieces = session.pieces(width)
    boxes = Mailboxes(session.scratch, uuid.uuid4().hex[:12], np.dtype([("row", "i8"), ("values", "f8", (width,))]))
    ranges = post_rows(layout, boxes, layout.space.map(as_records, boxes.dtype, layout.rows, block), pieces)
    target = session.new_array(session.fitted.count, width, pieces)
    session.runner.run(_in_row_order, [(target, boxes, *call) for call in zip(ranges, pieces, strict=True)])
    return Stored(target)


def _in_row_order(target: StagedArray, boxes: Mailboxes, ranges: Array, piece: slice) -> None:
    target[piece,] = fetch_rows(boxes, ranges, piece)["values"]


def _every(step: int, rows: Array) -> Array:
    return rows[::step].copy()
