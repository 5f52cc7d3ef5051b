"""Bring values that are stored in the input's row order into a layout's order."""

import uuid
from collections.abc import Callable

import numpy as np

from dmapdist.arrays import Array
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout, Mailboxes, post_rows
from dmapdist.storage.scratch import Scratch

_ROW = np.dtype([("row", np.int64)])


def load_rows(
    layout: Layout, scratch: Scratch, pieces: list[slice], readers: list[Callable[[], Array]], row_type: np.dtype
) -> Parts:
    """Each partition posts the rows it has, and each piece replies with what its reader gives for them.

    ``row_type`` is that of one row, such as ``np.dtype((np.float32, (16,)))``.
    """
    space, name = layout.space, uuid.uuid4().hex[:8]
    requests = Mailboxes(scratch, f"requests-{name}", _ROW)
    replies = Mailboxes(scratch, f"replies-{name}", np.dtype([("values", row_type)]))
    ranges = post_rows(layout, requests, space.map(np.ndarray.view, layout.rows, _ROW), pieces)
    calls = [
        (requests, replies, number, *call) for number, call in enumerate(zip(pieces, ranges, readers, strict=True))
    ]
    offsets = np.array(space.runner.run(_reply, calls))
    spans = Parts([offsets[:, number : number + 2] for number in range(space.count)])
    return space.map(_receive, replies, spans, layout.rows, pieces[0].stop)


def _reply(
    requests: Mailboxes, replies: Mailboxes, number: int, piece: slice, ranges: Array, read: Callable[[], Array]
) -> Array:
    rows = requests.fetch(ranges)["row"]
    records = np.empty(len(rows), replies.dtype)
    records["values"] = read()[rows - piece.start]
    return replies.post(number, records, np.repeat(np.arange(len(ranges)), np.diff(ranges)[:, 0]), len(ranges))


def _receive(replies: Mailboxes, ranges: Array, rows: Array, piece_rows: int) -> Array:
    received = replies.fetch(ranges)["values"]
    values = np.empty_like(received)
    values[np.argsort(rows // piece_rows, kind="stable")] = received
    return values
