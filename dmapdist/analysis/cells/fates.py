"""Fates: which of several terminal states each cell will reach."""

from collections.abc import Mapping
from functools import partial
from operator import getitem
from typing import Any

import numpy as np
import pandas as pd
import scipy.special
import xarray as xr

from dmapdist.analysis.cells.neighbours import neighbour_graph, node_of_each_row
from dmapdist.arrays import Array, Rows
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.formats.tables import column_values
from dmapdist.operators.directed import absorption
from dmapdist.operators.sparse import GraphRows
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Table


def fates(
    result: Result,
    terminals: Mapping[Any, Any],
    *,
    pseudotime: Any = None,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """The chance that a walk between neighbours, directed along pseudotime, first reaches each terminal state.

    Parameters
    ----------
    result
        A fit, or its path.
    terminals
        For each fate's name, its samples: a boolean mask, names or row numbers. Or what ``terminal_states`` gave.
    pseudotime
        A number per sample, of which only the order matters. By default that of ``terminal_states``. With neither,
        the walk has no direction, and for two fates the answer is the neighbour graph's committor.
    output, overwrite, client, resources
        As for ``diffusion_map``.

    Returns
    -------
    xarray.Dataset
        ``probability`` by sample and fate, and its ``entropy``, which is 0 once a fate is certain. Both are NaN at
        samples without a finite pseudotime, and at those that reach no terminal.
    """
    fitted = Fitted.of(result, resources)
    if isinstance(terminals, xr.Dataset) and "pseudotime" in terminals.variables:
        pseudotime = terminals["pseudotime"] if pseudotime is None else pseudotime
        terminals = {name: mask for name, mask in terminals.items() if mask.dtype == bool}
    if not isinstance(terminals, Mapping) or not terminals:
        raise SettingsError("terminals must map the name of each fate to its samples, as in {'red': mask}.")
    masks = {name: fitted.mask(cells, f"the terminal {name!r}") for name, cells in terminals.items()}
    times = np.zeros(fitted.count, bool) if pseudotime is None else fitted.values(pseudotime, "pseudotime", 1).array
    count = len(masks)

    def work(session: Session) -> xr.Dataset:
        states = Derived(_states, session.share(times), *(session.share(mask) for mask in masks.values()))
        _check_terminals(session, list(masks), states)
        layout, graph, mass = neighbour_graph(session)
        space = layout.space
        nodes = space.map(_on_nodes, graph.rows, mass, session.samples.load(layout, Derived(_coded, states), 2), count)
        mass, node_times, ends = (space.map(getitem, nodes, number) for number in range(3))
        chances = absorption(graph, mass, node_times, ends, fitted.tol)
        solved = session.samples.store(layout, space.map(_on_rows, graph.rows, chances), count)
        specs = {
            "probability": Spec("chance of reaching this terminal state first", {"fate": count}),
            "entropy": Spec("entropy of the fates", {}, "nats"),
        }
        pieces = session.pieces(count)
        answer = session.answer(fitted.samples, pieces, specs)
        answer.put(partial(_rows, solved, states), [(piece, piece) for piece in pieces])
        names = pd.Series(list(masks))
        return answer.finish({"fate": xr.Variable("fate", column_values(names))}, {})

    return in_session(work, fitted, client, resources, output, overwrite, count)


def _check_terminals(session: Session, names: list[Any], states: Table) -> None:
    shared, weights, timed = session.total(_tally, states, session.table("weight"), width=len(names))
    for first, second in np.argwhere(np.triu(shared, 1))[:1]:
        raise InputError(
            f"The terminals {names[first]!r} and {names[second]!r} have {shared[first, second]:,.0f} samples in common."
        )
    for name, weight, with_time in zip(names, weights.diagonal(), timed.diagonal(), strict=True):
        if not weight:
            raise InputError(f"The terminal {name!r} holds no sample with weight.")
        if not with_time:
            raise InputError(f"The terminal {name!r} has no finite pseudotime. The root may lie apart from it.")


def _states(times: Array, *masks: Array) -> Array:
    return np.hstack([np.where(np.isfinite(times), times, np.nan), *masks])


def _tally(states: Array, weights: Array) -> Array:
    rows = states[:, 1:].any(axis=1)
    masks, weights, timed = states[rows, 1:], weights[rows], np.isfinite(states[rows, :1])
    return np.stack([masks.T @ (masks * factor) for factor in (1, weights, weights * timed)])


def _coded(states: Array) -> Array:
    """The time, and the fate's number from 1."""
    return np.column_stack([states[:, 0], states[:, 1:] @ np.arange(1, states.shape[1])])


def _on_nodes(rows: GraphRows, mass: Array, coded: Array, count: int) -> tuple[Array, Array, Array]:
    """Mass, time and terminal shares. Copies of a point move as one, at the latest of their times."""
    nodes, size = node_of_each_row(rows), rows.inner.shape[0]
    times, ends = np.full(size, np.nan), np.zeros((size, count))
    np.fmax.at(times, nodes, coded[:, 0])
    terminal = np.flatnonzero(coded[:, 1])
    np.add.at(ends, (nodes[terminal], coded[terminal, 1].astype(int) - 1), 1)
    return np.bincount(nodes, mass[:, 0]), times, ends / np.maximum(ends.sum(axis=1, keepdims=True), 1)


def _on_rows(rows: GraphRows, values: Array) -> Array:
    return values[node_of_each_row(rows)]


def _rows(solved: Table, states: Table, piece: slice) -> Rows:
    times, masks = np.hsplit(states[piece], [1])
    chances = np.where(masks.any(axis=1, keepdims=True), masks, np.where(np.isnan(times), np.nan, solved[piece]))
    return {"probability": chances, "entropy": scipy.special.entr(chances).sum(axis=1)}
