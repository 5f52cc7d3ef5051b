"""What each mode looks like in the data."""

from dataclasses import replace
from typing import Any

import xarray as xr

from dmapdist.analysis.dynamics.lagged import data_moments, field_moments, lags_of
from dmapdist.checks import check
from dmapdist.errors import InputError
from dmapdist.inputs.prepare.repeating import on_grid
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Session, in_session
from dmapdist.resources import Resources


def patterns(
    result: Result, field: Any = None, *, lags: bool = False, client: Client = None, resources: Resources | None = None
) -> Any:
    """Each mode's regression pattern Σ π φ × field: the field's change per standard deviation of the mode.

    ``field`` has the samples along one dimension and any others after it, which the answer keeps. A cell that
    is missing at any sample with weight is NaN. By default it is the data that was fitted, on its own grid: a
    DataArray, or a Dataset for several variables. A periodic feature is cut where it is least likely.

    ``lags`` adds the dimension ``lag``: the field that many time steps before the sample, for each of the fit's
    delays. The coordinate ``explained_variance`` is each mode's share of the variance of ``field``, or else of the
    prepared data at all its delays.
    """
    check("lags", lags, lags in (True, False), "True or False")
    fitted = Fitted.of(result, resources)
    behind = lags_of(fitted)[: None if lags else 1]

    def work(session: Session) -> Any:
        if field is None:
            judged, moments = data_moments(session, behind, resources and resources.storage_options)
            slopes = moments.covariances.reshape(len(behind) * fitted.n_modes, -1)
            slopes = replace(fitted.recipe, delays=0).undo(slopes, differences=True)
            sizes, labels, units = {"feature": slopes.shape[1]}, fitted.input_labels, "as in the input"
        else:
            judged, values = field_moments(session, field, behind)
            if taken := set(values.dims) & ({"mode", "lag"} if lags else {"mode"}):
                raise InputError(f"field has a dimension called {taken.pop()!r}. Rename it.")
            slopes, sizes, labels = judged.covariances, values.sizes, values.labels
            units = values.attrs.get("units", "as in the field")
        slopes = slopes.reshape(len(behind), fitted.n_modes, *sizes.values()).swapaxes(0, 1)
        share = xr.Variable("mode", judged.explained_by_each(), {"long_name": "share of the variance", "units": "1"})
        labels = labels | fitted.labels("mode") | {"explained_variance": share}
        if lags:
            labels["lag"] = xr.Variable("lag", behind, {"long_name": "time steps behind the sample", "units": "1"})
        dims, attributes = ("mode", *["lag"] * lags, *sizes), {"long_name": "regression on the mode", "units": units}
        found = xr.DataArray(slopes if lags else slopes[:, 0], labels, dims, "pattern", attributes)
        return on_grid(fitted.result, found) if field is None else found

    return in_session(work, fitted, client, resources)
