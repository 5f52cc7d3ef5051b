"""What each mode looks like in the data."""

from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.prepare.repeating import on_grid
from dmapdist.reopened.fitted import Fitted, Result, unprepared
from dmapdist.reopened.session import Client, Session, in_session
from dmapdist.resources import Resources


def patterns(
    result: Result, field: Any = None, *, client: Client = None, resources: Resources | None = None
) -> xr.DataArray:
    """Each mode's regression pattern Σ π φ × field: the field's change per standard deviation of the mode.

    ``field`` has the samples along one dimension and any others after it, which the answer keeps. A cell that
    is missing at any sample with weight is NaN. By default it is the data that was fitted, on its own grid.
    """
    fitted = Fitted.of(result, resources)
    values = fitted.values("points" if field is None else field, "field", most_dims=32)
    if "mode" in values.dims:
        raise InputError("field has a dimension called 'mode'. Rename it.")

    def work(session: Session) -> Array:
        tables = session.table("stationary"), session.table("eigenvector"), session.share(values.array)
        return session.total(_moments, *tables, width=values.width)

    sums = in_session(work, fitted, client, resources)
    # Modes have mean 0 only to within tol, which a field with a large mean would magnify.
    slopes = sums[1:, 1:] - np.outer(sums[1:, 0], sums[0, 1:]) / sums[0, 0]
    attributes = {"long_name": "regression on the mode", "units": values.attrs.get("units", "as in the field")}
    if field is None:
        slopes, labels = unprepared(fitted.recipe, slopes), fitted.input_labels
    else:
        slopes, labels = slopes.reshape(-1, *values.sizes.values()), values.labels
    found = xr.DataArray(slopes, labels | fitted.labels("mode"), ("mode", *values.dims), "pattern", attributes)
    return on_grid(fitted.result, found) if field is None else found


def _moments(stationary: Array, vectors: Array, field: Array) -> Array:
    """Σ π [1, φ] [1, field]."""
    weighted = np.hstack([stationary, stationary * vectors]).T
    field = field if stationary.all() else np.where(stationary > 0, field, 0)
    return np.column_stack([weighted.sum(axis=1), weighted @ field])
