"""A result's rows as a time series: its clock, which rows follow which, and whose dynamics that shows."""

import numpy as np

from dmapdist.arrays import Array
from dmapdist.checks import check
from dmapdist.errors import InputError, SettingsError
from dmapdist.reopened.fitted import Fitted
from dmapdist.reopened.session import Session
from dmapdist.runtime.tables import Derived, Table


def clock(fitted: Fitted) -> tuple[float, str]:
    """The time step and its units."""
    return float(fitted.result.attrs.get("time_step", 1)), str(fitted.result.attrs.get("time_units", "steps"))


def check_dynamics(fitted: Fitted, dynamics: str | None) -> None:
    check("dynamics", dynamics, dynamics in (None, "recorded"), "None or 'recorded'")
    if fitted.recipe.biased and dynamics is None:
        raise SettingsError(
            "This run was biased (kt=). Its weights restore the populations but not the clock, so times measured "
            "along it can be wrong by orders of magnitude. For the system's own rates, use transition_rate with "
            "diffusion=. For those of the biased run itself, pass dynamics='recorded'."
        )


def open_segments(session: Session) -> Table:
    """A number for each sample, which it shares with the next row only if that is one time step later."""
    fitted = session.fitted
    require_fitted_rows(session)
    if "segment" in fitted.result.variables:
        return session.table("segment")
    return Derived(np.zeros_like, session.table("weight"))


def require_fitted_rows(session: Session) -> None:
    session.require_whole(in_order=True)
    result = session.fitted.result
    # Format 1 has no record of the order but its labels.
    labels = () if "fit_row" in result else ("segment", "input_row")
    if not all(_rises(result[name].data) for name in labels if name in result.variables):
        raise InputError("The result's rows were reordered, so consecutive rows are no longer one time step apart.")


def _rises(labels: Array) -> bool:
    return bool((labels[1:] >= labels[:-1]).all())
