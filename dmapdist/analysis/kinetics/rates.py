"""Rates of transition between two sets of samples, in physical time."""

import math
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.analysis.kinetics.crossings import measured_rate
from dmapdist.analysis.kinetics.transitions import absorbing_chain, committor_table
from dmapdist.arrays import Array, Rows
from dmapdist.checks import check, check_whole, is_positive
from dmapdist.errors import SettingsError
from dmapdist.inputs.prepare.metrics import maps_rows
from dmapdist.progress import log
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.blocks_of_time import block_sums
from dmapdist.reopened.chains.chain import Chain
from dmapdist.reopened.chains.spectral import Spectral
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.refitting import with_resolved_rates
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Table

_LARGEST_ERROR = 0.5
"""Of a resolved rate, as a share of it. Two errors would otherwise reach 0."""
_FEWEST_CARRIERS = 16
"""The effective number of samples that carry the flux. With fewer, their gaps decide the rate."""
_LARGEST_JUMP = 0.3
"""The mean square of q's change in a reactive step. Past this, ε made the rates of double wells over 10% wrong."""
_MOST_CHANGES = 0.25
"""The rates there and back, per time step. Past this, over a tenth of the transitions fall between two rows."""


def transition_rate(
    result: Result,
    source: Any,
    sink: Any,
    *,
    lag: int | None = None,
    diffusion: float | None = None,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """Transitions from the mask ``source`` to the mask ``sink``, per unit of time since the source was last visited.

    Parameters
    ----------
    lag
        For unbiased trajectories, which are then the clock: a number of time steps, long enough that the answer no
        longer changes with it.
    diffusion
        For any samples, biased runs too: the diffusion constant D of overdamped motion in the result's points.

    Returns
    -------
    xarray.Dataset
        ``rate`` and its ``stderr``; ``passage_time``, its inverse, and ``passage_time_stderr``; ``unresolved``,
        where the data cannot tell; and each sample's ``flux``, which adds up to the transitions per unit of time.
    """
    fitted = Fitted.of(result, resources)
    _check_clock(fitted, lag, diffusion)
    masks = {"source": fitted.mask(source, "source"), "sink": fitted.mask(sink, "sink")}
    units = "" if diffusion else fitted.result.attrs.get("time_units", "steps")
    units = units or f"unit of time in {'diffusion' if diffusion else 'the input'}"

    def work(session: Session) -> xr.Dataset:
        if lag:
            session.require_whole(in_order=True)
        chain = absorbing_chain(session, masks)
        chances, between = committor_table(session, chain, masks)
        terms = _flux_terms(session, chain, chances, 4 if diffusion else 2)
        sums = block_sums(session, partial(np.sum, axis=0), terms, width=8)
        flux, _, squares, jumps = sums.whole
        if diffusion:
            speed = 2 * diffusion / fitted.epsilon
            rate, error = map(float, sums.jackknife(lambda found: speed * found[0] / found[1]))
            doubts = {
                "a few samples carry all the flux": flux**2 <= _FEWEST_CARRIERS * squares,
                "the kernel is too wide for the barrier": jumps > _LARGEST_JUMP * flux,
            }
        else:
            step = float(fitted.result.attrs.get("time_step", 1))
            (rate, share), (error, _) = measured_rate(session, chances, between, int(lag or 0))
            doubts = {"the rows are too far apart in time": rate > _MOST_CHANGES * (1 - share)}
            rate, error = max(rate, 0) / step, error / step
            speed = rate * share / flux if flux else 0.0
        # Rows that are no series may be sorted, which inflates the error. Their carriers show what they can tell.
        if lag or "segment" in fitted.result.variables:
            doubts["its error is over half its size"] = not error < _LARGEST_ERROR * rate
        if reasons := [reason for reason, holds in doubts.items() if holds]:
            log.warning("The rate is unresolved: %s.", ", and ".join(reasons))
        pieces, spec = session.pieces(8), Spec("share in the transitions per unit of time", {}, f"1/({units})")
        answer = session.answer(fitted.samples, pieces, {"flux": spec})
        answer.put(partial(_rows, terms, speed), [(piece, piece) for piece in pieces])
        summary = _summary(np.float64(rate), np.float64(error), bool(reasons), units)
        return answer.finish(summary, {}).reset_coords(list(summary))

    return in_session(work, with_resolved_rates(fitted, client, resources), client, resources, output, overwrite, 8)


def _check_clock(fitted: Fitted, lag: int | None, diffusion: float | None) -> None:
    recipe = fitted.recipe
    if (lag is None) == (diffusion is None):
        raise SettingsError("Give either lag=, for unbiased trajectories, or diffusion=, the diffusion constant.")
    if lag is not None:
        check_whole("lag", lag, 1)
        if recipe.biased or fitted.result.attrs.get("target", "sampled") != "sampled":
            raise SettingsError(
                "The weights describe another ensemble than the one that was run, so the trajectories do not keep "
                "its time. Give diffusion=, the diffusion constant, instead of lag=."
            )
        return
    check("diffusion", diffusion, is_positive(diffusion), "a positive number")
    if not fitted.kernel.has_epsilon:
        raise SettingsError(
            f"The steps of the {fitted.kernel.name} kernel have no length, so diffusion= cannot time them. "
            "Fit with kernel='gaussian'."
        )
    rescaled = recipe.standardize or maps_rows(recipe.metric) or any(step.NAME == "tica" for step in recipe.steps)
    if rescaled or recipe.delays:
        raise SettingsError(
            "diffusion= needs points in the input's own units, and these were rescaled or delayed. Where the features "
            "have different diffusion constants, fit with their inverses as feature_weights and give diffusion=1."
        )


def _flux_terms(session: Session, chain: Chain, chances: Table, order: int) -> Table:
    """Each sample's flux in a step, π(1 − q), its flux squared, and half its mean jump in q to an even ``order``."""
    stepped = chain.apply(
        Spectral.of(session.fitted, np.positive), Derived(partial(_powers, order), chances), 2 * order
    )
    return Derived(_terms, chances, stepped, session.table("stationary"))


def _powers(order: int, chances: Array) -> Array:
    """Of q and of 1 − q. Each sample uses the smaller, since moments about a value near 1 would cancel."""
    q = np.nan_to_num(chances[:, 0])
    return np.column_stack([side**power for side in (q, 1 - q) for power in range(1, order + 1)])


def _terms(chances: Array, stepped: Array, stationary: Array) -> Array:
    q, mass = chances[:, 0], stationary[:, 0]
    low, moments = np.minimum(q, 1 - q), np.where(chances < 0.5, *np.hsplit(stepped, 2)).T

    def jump(order: int) -> Array:
        total = np.ones(len(q))
        for power in range(1, order + 1):
            total = math.comb(order, power) * moments[power - 1] - low * total
        return mass * np.maximum(total, 0) / 2

    flux = jump(2)
    return np.nan_to_num(np.array([flux, mass * (1 - q), flux**2, jump(len(moments))]), copy=False).T


def _rows(terms: Table, speed: float, piece: slice) -> Rows:
    return {"flux": speed * terms[piece][:, 0]}


def _summary(rate: np.float64, error: np.float64, unresolved: bool, units: str) -> dict[str, xr.Variable]:
    with np.errstate(divide="ignore", invalid="ignore"):
        entries = {
            "rate": (rate, "rate of transitions from the source to the sink", f"1/({units})"),
            "stderr": (error, "standard error of the rate", f"1/({units})"),
            "passage_time": (1 / rate, "mean time from entering the source to reaching the sink", units),
            "passage_time_stderr": (error / rate / rate, "standard error of the passage time", units),
            "unresolved": (unresolved, "the data cannot tell the rate", "1"),
        }
    return {
        name: xr.Variable((), value, {"long_name": meaning, "units": unit})
        for name, (value, meaning, unit) in entries.items()
    }
