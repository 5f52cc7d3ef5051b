"""Relaxation times in the trajectories' own time, with their standard errors."""

from typing import Any

import numpy as np
import xarray as xr

from dmapdist.analysis.dynamics.series import check_dynamics, clock
from dmapdist.analysis.dynamics.shift import find_processes, pair_sums, relaxation_times
from dmapdist.arrays import Array
from dmapdist.checks import check_whole
from dmapdist.reopened.blocks_of_time import BlockSums
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Session, in_session
from dmapdist.resources import Resources


def timescales(
    result: Result, lag: Any, *, dynamics: str | None = None, client: Client = None, resources: Resources | None = None
) -> xr.DataArray:
    """Relaxation times −lag × time step / ln|λ|, slowest first, from the eigenvalues λ of the shift matrix.

    ``lag`` is a number of time steps, or several, which adds a dimension. A time means something only where it
    exceeds the lag and no longer changes with it. The coordinate ``period`` is finite where a process oscillates,
    and ``stderr`` is the sampling error, from blocks of the trajectories.

    The times are those of the dynamics that was recorded, whatever the weights. A fit with ``kt=`` recorded a
    biased one, so it is refused unless ``dynamics="recorded"``.
    """
    fitted = Fitted.of(result, resources)
    lags = [check_whole("lag", one, 1) for one in np.ravel(lag).tolist() or [lag]]
    check_dynamics(fitted, dynamics)

    def work(session: Session) -> Array:
        return np.stack([_in_lags(pair_sums(session, one)) for one in lags], axis=1)

    time_step, units = clock(fitted)
    times, periods, errors = in_session(work, fitted, client, resources) * np.array(lags)[:, None] * time_step
    dims = ("lag", "process")
    coords = {
        "lag": ("lag", lags, {"long_name": "lag in time steps", "units": "1"}),
        "process": ("process", np.arange(1, fitted.n_modes + 1), {"long_name": "process number", "units": "1"}),
        "period": (dims, periods, {"long_name": "period of oscillation", "units": units}),
        "stderr": (dims, errors, {"long_name": "standard error", "units": units}),
    }
    found = xr.DataArray(times, coords, dims, "timescale", {"long_name": "relaxation time", "units": units})
    return found if np.ndim(lag) else found[0]


def _in_lags(sums: BlockSums) -> Array:
    """Times, periods and errors. They are NaN beyond the number of modes that the pairs tell apart."""
    roots, right, left = find_processes(sums.whole)

    def sizes(changed: Array) -> Array:
        # Quotients with the eigenvectors held fixed are right to first order, and keep each process's identity.
        now, across = np.einsum("ij,kij->kj", left, changed @ right.real + 1j * (changed @ right.imag))
        return np.abs(across / now)

    times, found = relaxation_times(roots, 1), np.full((3, len(right) - 1), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = sums.jackknife(sizes).stderr * times**2 / np.abs(roots)
        found[:, : len(roots)] = times, 2 * np.pi / np.abs(np.angle(roots)), np.where(times < np.inf, errors, np.nan)
    return found
