"""Move values between the input's order of rows and a layout's, through scratch files."""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout, Mailboxes
from dmapdist.storage.scratch import Scratch


class Posted(NamedTuple):
    """One piece's records, which a task fetches. They have the field ``row``, and one for each variable."""

    boxes: Mailboxes
    ranges: Array
    piece: slice

    def fetch(self) -> Array:
        """In the input's order."""
        records = self.boxes.fetch(self.ranges)
        order = np.empty(len(records), np.int64)
        order[records["row"] - self.piece.start] = np.arange(len(records))
        return records.take(order)


def post_rows(
    layout: Layout, scratch: Scratch, pieces: list[slice], make: Callable[..., Rows], *arguments: Any
) -> list[Posted]:
    """Send the variables that ``make`` gives for each partition back to the input's pieces."""
    space, name = layout.space, uuid.uuid4().hex[:12]
    types, offsets = zip(
        *space.collect(_post, scratch, name, space.numbers, layout.rows, pieces[0].stop, len(pieces), make, *arguments),
        strict=True,
    )
    boxes, starts = Mailboxes(scratch, name, types[0]), np.array(offsets)
    return [Posted(boxes, starts[:, number : number + 2], piece) for number, piece in enumerate(pieces)]


def record_type(variables: Rows) -> np.dtype:
    fields = [(name, values.dtype, values.shape[1:]) for name, values in variables.items()]
    return np.dtype([("row", np.int64), *fields], align=True)


def load_rows(
    layout: Layout, scratch: Scratch, pieces: list[slice], readers: list[Callable[[], Array]], row_type: np.dtype
) -> Parts:
    """Each partition posts the rows it has, and each piece replies with what its reader gives for them.

    ``row_type`` is that of one row, such as ``np.dtype((np.float32, (16,)))``.
    """
    space, requests = layout.space, post_rows(layout, scratch, pieces, dict)
    replies = Mailboxes(scratch, uuid.uuid4().hex[:12], np.dtype([("values", row_type)]))
    calls = [(replies, number, *call) for number, call in enumerate(zip(requests, readers, strict=True))]
    offsets = np.array(space.runner.run(_reply, calls))
    spans = Parts([offsets[:, number : number + 2] for number in range(space.count)])
    return space.map(_receive, replies, spans, layout.rows, pieces[0].stop)


def _post(
    scratch: Scratch, name: str, number: int, rows: Array, piece_rows: int, pieces: int,
    make: Callable[..., Rows], *arguments: Any,
) -> tuple[np.dtype, Array]:  # fmt: skip
    variables = make(*arguments)
    records = np.zeros(len(rows), record_type(variables))
    for field, values in (variables | {"row": rows}).items():
        records[field] = values
    del variables
    return records.dtype, Mailboxes(scratch, name, records.dtype).post(number, records, rows // piece_rows, pieces)


def _reply(replies: Mailboxes, number: int, request: Posted, read: Callable[[], Array]) -> Array:
    requests, ranges, piece = request
    rows = requests.fetch(ranges)["row"]
    records = np.empty(len(rows), replies.dtype)
    records["values"] = read()[rows - piece.start]
    return replies.post(number, records, np.repeat(np.arange(len(ranges)), np.diff(ranges)[:, 0]), len(ranges))


def _receive(replies: Mailboxes, ranges: Array, rows: Array, piece_rows: int) -> Array:
    received = replies.fetch(ranges)["values"]
    values = np.empty_like(received)
    values[np.argsort(rows // piece_rows, kind="stable")] = received
    return values
