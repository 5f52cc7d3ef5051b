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
from dmapdist.runtime.reordering import Posted, load_rows, post_rows
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.influence import influence, terms_from
from dmapdist.solvers.markov import Markov


def post_columns(
    fitting: Fitting, layout: Layout, markov: Markov, columns: Parts, extras: Parts | None
) -> tuple[list[tuple[Any, ...]], Rows]:
    """The arguments of ``rows_in_order`` for each piece, and what it would give for no rows."""
    variables: tuple = markov.weights, markov.stationary, columns, extras or {}
    posted = post_rows(layout, fitting.scratch, fitting.pieces, _variables, *variables)
    empty = _as_rows(np.empty(0, posted[0].boxes.dtype))
    return [(one, block_starts(fitting.labelled, one.piece)) for one in posted], empty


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
    piece: slice, _values: Array, _weights: Array, posted: Posted, starts: Array
) -> tuple[Rows, Evidence]:
    records = posted.fetch()
    rows = _as_rows(records)
    if "terms" not in (records.dtype.names or ()):
        return rows, Evidence()
    summary = summarise(
        piece, starts, rows["stationary"], rows["eigenvector"], lambda some: records["terms"][some].astype(float)
    )
    return rows, Evidence(sampling=summary)


def _as_extras(terms: Array) -> Rows:
    return {"terms": terms.astype(np.float32)}


def _variables(weights: Array, stationary: Array, columns: Columns, extras: Rows) -> Rows:
    return {"weight": weights[:, 0], "stationary": stationary[:, 0], **columns._asdict(), **extras}


def _as_rows(records: Array) -> Rows:
    return {
        name: np.ascontiguousarray(records[name]) for name in records.dtype.names or () if name not in ("row", "terms")
    }
