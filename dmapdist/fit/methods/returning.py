"""Send each partition's per-sample variables back to the input's order."""

from functools import partial
from typing import Any

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.fit.error_bars import block_starts, summarise
from dmapdist.fit.fitting import Evidence, Fitting
from dmapdist.fit.methods.columns import Columns
from dmapdist.fit.survey import given_weights
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.reordering import load_rows
from dmapdist.runtime.shuffle import Layout, Mailboxes, as_records, fetch_rows, post_rows
from dmapdist.solvers.influence import influence, terms_from
from dmapdist.solvers.markov import Markov


def post_columns(
    fitting: Fitting, layout: Layout, markov: Markov, columns: Parts, extras: Parts | None
) -> tuple[list[tuple[Any, ...]], Rows]:
    """The arguments of ``rows_in_order`` for each piece, and what it would give for no rows."""
    space = layout.space
    records = space.map(_records, layout.rows, markov.weights, markov.stationary, columns, extras or {})
    boxes = Mailboxes(fitting.scratch, "rows", space.collect(getattr, records, "dtype")[0])
    ranges = zip(post_rows(layout, boxes, records, fitting.pieces), fitting.pieces, strict=True)
    return [(boxes, spans, block_starts(fitting.labelled, piece)) for spans, piece in ranges], _as_rows(
        np.empty(0, boxes.dtype)
    )


def error_terms(fitting: Fitting, layout: Layout, markov: Markov, vectors: Parts) -> Parts:
    """The error bars' terms, which travel back to the input's order with the rows."""
    space, given = layout.space, None
    with stage("error bars"):
        if earlier := fitting.untargeted:
            readers: list[Any] = [
                partial(given_weights, earlier.points, earlier.survey.total_weight, piece) for piece in fitting.pieces
            ]
            given = load_rows(layout, fitting.scratch, fitting.pieces, readers, np.dtype((np.float64, (1,))))
        columns = influence(space, markov.kernel, markov.weights, markov.scaling.u, markov.scaling.v, vectors, given)
        return space.map(_as_extras, space.map(terms_from, columns, markov.weights, given))


def rows_in_order(
    piece: slice, _values: Array, _weights: Array, boxes: Mailboxes, ranges: Array, starts: Array
) -> tuple[Rows, Evidence]:
    records = fetch_rows(boxes, ranges, piece)
    rows = _as_rows(records)
    if "terms" not in (records.dtype.names or ()):
        return rows, Evidence()
    summary = summarise(
        piece, starts, rows["stationary"], rows["eigenvector"], lambda some: records["terms"][some].astype(float)
    )
    return rows, Evidence(sampling=summary)


def _as_extras(terms: Array) -> Rows:
    return {"terms": terms.astype(np.float32)}


def _records(rows: Array, weights: Array, stationary: Array, columns: Columns, extras: Rows) -> Array:
    fields = {
        "row": rows,
        "weight": weights[:, 0],
        "stationary": stationary[:, 0],
        **columns._asdict(),
        **extras,
    }
    dtype = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in fields.items()], align=True)
    return as_records(dtype, *fields.values())


def _as_rows(records: Array) -> Rows:
    return {
        name: np.ascontiguousarray(records[name]) for name in records.dtype.names or () if name not in ("row", "terms")
    }
