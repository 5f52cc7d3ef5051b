"""Where the chain goes first, and how long it takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array, Rows
from dmapdist.errors import InputError
from dmapdist.progress import stage
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.chains.chain import Chain, deliver, open_chain
from dmapdist.reopened.components import find_components
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.refitting import with_resolved_rates
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Table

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
    fitted = with_resolved_rates(Fitted.of(result, resources), client, resources)
    masks = {"source": fitted.mask(source, "source"), "sink": fitted.mask(sink, "sink")}

    def work(session: Session) -> xr.DataArray:
        states, solved = _solve(session, absorbing_chain(session, masks), masks, partial(_is, _SINK))
        spec = Spec("chance of reaching the sink before the source", {})
        return _deliver(session, "committor", spec, Derived(_chances, solved, states), states, np.nan, 0.0)

    return in_session(work, fitted, client, resources, output, overwrite)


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
    fitted = with_resolved_rates(Fitted.of(result, resources), client, resources)
    masks = {"sink": fitted.mask(sink, "sink")}

    def work(session: Session) -> xr.DataArray:
        spec = Spec("mean time to reach the sink, not in physical time", {}, "units of epsilon")
        slowness = [session.slowness] if session.slowness else []
        states, solved = _solve(session, absorbing_chain(session, masks), masks, partial(_is, _FREE), *slowness)
        times = Derived(partial(_times, fitted.epsilon), solved, states, *slowness)
        return _deliver(session, "passage_time", spec, times, states, np.inf, fitted.epsilon)

    return in_session(work, fitted, client, resources, output, overwrite)


def absorbing_chain(session: Session, masks: dict[str, Any]) -> Chain:
    """The modes say nothing of how faintly a mask of strays alone is linked, so for one the chain must be exact."""
    if not session.fitted.has_strays:
        return open_chain(session)
    columns = session.table("weight"), session.table("isolated")
    return open_chain(
        session, not all(session.total(_kept_weight, session.share(mask), *columns) for mask in masks.values())
    )


def committor_table(session: Session, chain: Chain, masks: dict[str, Any]) -> tuple[Table, Table]:
    """q, which is NaN where the chain reaches neither mask, and which samples lie outside both."""
    states, solved = _solve(session, chain, masks, partial(_is, _SINK))
    return Derived(_chances_or_nan, solved, states), Derived(partial(np.isin, test_elements=(_FREE, _CUT_OFF)), states)


def _solve(
    session: Session, chain: Chain, masks: dict[str, Any], source: Callable[..., Array], *factors: Table
) -> tuple[Table, Table]:
    """Each sample's state, and the z that solves z = P(z on the free samples + source)."""
    fitted, tables = session.fitted, {what: session.share(mask) for what, mask in masks.items()}
    for what, table in tables.items():
        if not session.total(np.vdot, table, session.table("weight")):
            raise InputError(f"{what} holds no sample with weight.")
    if len(tables) == 2 and (shared := int(session.total(np.vdot, *tables.values()))):
        raise InputError(f"source and sink have {shared:,} samples in common.")
    states: Table = Derived(_states, *reversed(tables.values()))
    if found := find_components(session):
        components, count = found
        reached = session.total(partial(_absorbing_weight, count), components, states, session.table("weight")) > 0
        states = Derived(partial(_cut_off, reached), components, states)
    with stage("solve"):
        gap = max(1 - fitted.eigenvalues[~fitted.unresolved].max(initial=1 - 1e-4), 1e-9)
        return states, chain.absorb(Derived(partial(_is, _FREE), states), Derived(source, states, *factors), gap)


def _deliver(
    session: Session, name: str, spec: Spec, values: Table, states: Table, unreachable: float, step: float
) -> xr.DataArray:
    """``step`` is what one step of the chain adds to the answer."""
    pieces = session.pieces()
    answer = session.answer(session.fitted.samples, pieces, {name: spec})
    deliver(session, answer, pieces, values, slice(0, 1), partial(_rows, name, states, unreachable, step))
    return answer.finish({}, {})[name]


def _kept_weight(mask: Array, weights: Array, isolated: Array) -> Array:
    return np.vdot(mask, weights * (isolated == 0))


def _states(sink: Array, source: Array | float = 0.0) -> Array:
    return _SINK * sink + _SOURCE * source


def _is(state: int, states: Array, factor: Array | float = 1.0) -> Array:
    return (states == state) * factor


def _absorbing_weight(count: int, components: Array, states: Array, weights: Array) -> Array:
    return np.bincount(components[:, 0], (weights * (states != _FREE))[:, 0], count)


def _cut_off(reached: Array, components: Array, states: Array) -> Array:
    return np.where(reached[components] | (states != _FREE), states, _CUT_OFF)


def _chances(solved: Array, states: Array) -> Array:
    return np.where(states == _FREE, np.clip(solved, 0, 1), states == _SINK)


def _chances_or_nan(solved: Array, states: Array) -> Array:
    return np.where(states == _CUT_OFF, np.nan, _chances(solved, states))


def _times(epsilon: float, solved: Array, states: Array, slowness: Array | float = 1.0) -> Array:
    return np.where(states == _FREE, epsilon * (slowness + np.maximum(solved, 0)), 0)


def _rows(
    name: str, states: Table, unreachable: float, step: float, piece: slice, values: Array, patched: Array
) -> Rows:
    return {name: np.where(states[piece] == _CUT_OFF, unreachable, values + step * patched[:, None])}
