"""Where the chain goes first, and how long it takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.analysis.answers import Rows, Spec
from dmapdist.analysis.chain import deliver, open_chain
from dmapdist.analysis.components import find_components
from dmapdist.analysis.fitted import Fitted, Result
from dmapdist.analysis.session import Client, Output, Session, open_session
from dmapdist.analysis.tables import Derived, Table
from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.progress import stage
from dmapdist.resources import Resources

_FREE, _SOURCE, _SINK, _CUT_OFF = range(4)


def committor(
    result: Result,
    source: Any,
    sink: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """The chance q of reaching ``sink`` before ``source``: q = Pq, with q = 0 and 1 on those two masks.

    It is NaN at samples from which neither can be reached.
    """
    fitted = Fitted.of(result, resources)
    masks = {"source": fitted.mask(source, "source"), "sink": fitted.mask(sink, "sink")}
    with open_session(fitted, client, resources, output, overwrite) as session:
        spec = Spec("chance of reaching the sink before the source", {})
        return _solve(session, masks, "committor", spec, _SINK, _chances, _committor_rows)


def passage_time(
    result: Result,
    sink: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """The mean time τ to reach the mask ``sink``: τ = ε + Pτ, with τ = 0 there.

    That is the diffusion's time, in which rates are measured. It is infinite where the sink cannot be reached.
    """
    fitted = Fitted.of(result, resources)
    masks = {"sink": fitted.mask(sink, "sink")}
    with open_session(fitted, client, resources, output, overwrite) as session:
        spec = Spec("mean time to reach the sink, not in physical time", {}, "units of epsilon")
        times, rows = partial(_times, fitted.epsilon), partial(_passage_rows, fitted.epsilon)
        return _solve(session, masks, "passage_time", spec, _FREE, times, rows)


def _solve(
    session: Session,
    masks: dict[str, Any],
    name: str,
    spec: Spec,
    paying: int,
    finish: Callable[[Array, Array], Array],
    make: Callable[[Array, Array, Array], Array],
) -> xr.DataArray:
    """Solve z = P(z on the free samples + 1 on the ``paying`` ones). ``finish`` turns z into the answer."""
    fitted, tables = session.fitted, {what: session.share(mask) for what, mask in masks.items()}
    for what, table in tables.items():
        if not session.total(np.vdot, table, session.table("weight")):
            raise InputError(f"{what} holds no sample with weight.")
    if len(tables) == 2 and (shared := int(session.total(np.vdot, *tables.values()))):
        raise InputError(f"source and sink have {shared:,} samples in common.")
    chain = open_chain(session)
    states: Table = Derived(_states, *reversed(tables.values()))
    if found := find_components(session, chain):
        components, count = found
        reached = session.total(partial(_absorbing_weight, count), components, states, session.table("weight")) > 0
        states = Derived(partial(_cut_off, reached), components, states)
    with stage("solve"):
        gap = max(1 - fitted.eigenvalues[found[1] - 1 if found else 0 :].max(initial=1 - 1e-4), 1e-9)
        solved = chain.absorb(Derived(partial(_is, _FREE), states), Derived(partial(_is, paying), states), gap)
    pieces = session.pieces()
    answer = session.answer(fitted.samples, pieces, {name: spec})
    deliver(session, answer, pieces, Derived(finish, solved, states), slice(0, 1), partial(_rows, name, make, states))
    return answer.finish({}, {})[name]


def _states(sink: Array, source: Array | float = 0.0) -> Array:
    return _SINK * sink + _SOURCE * source


def _is(state: int, states: Array) -> Array:
    return (states == state).astype(np.float64)


def _absorbing_weight(count: int, components: Array, states: Array, weights: Array) -> Array:
    return np.bincount(components[:, 0], (weights * (states != _FREE))[:, 0], count)


def _cut_off(reached: Array, components: Array, states: Array) -> Array:
    return np.where(reached[components] | (states != _FREE), states, _CUT_OFF)


def _chances(solved: Array, states: Array) -> Array:
    return np.where(states == _FREE, np.clip(solved, 0, 1), states == _SINK)


def _times(step: float, solved: Array, states: Array) -> Array:
    return np.where(states == _FREE, step * (1 + np.maximum(solved, 0)), 0)


def _committor_rows(chances: Array, _patched: Array, states: Array) -> Array:
    return np.where(states == _CUT_OFF, np.nan, chances)


def _passage_rows(step: float, times: Array, patched: Array, states: Array) -> Array:
    return np.where(states == _CUT_OFF, np.inf, times + step * patched[:, None])


def _rows(
    name: str, make: Callable[[Array, Array, Array], Array], states: Table, piece: slice, values: Array, patched: Array
) -> Rows:
    return {name: make(values, patched, states[piece])}
