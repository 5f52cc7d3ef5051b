"""Diffusion coordinates."""

from functools import partial

import numpy as np
import xarray as xr

from dmapdist.checks import check_time
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived


def embed(
    result: Result,
    t: float = 0.0,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """The coordinates exp(−rate × t) φ, in which Euclidean distance is the diffusion distance at time ``t``.

    They are lazy if the result is.
    """
    fitted = Fitted.of(result, resources)
    factors = np.exp(-fitted.rates * check_time(t))
    spec = Spec(f"diffusion coordinate at t = {t:g}", {"mode": fitted.n_modes})
    if output is None:
        vectors = fitted.result["eigenvector"]
        return vectors.copy(data=vectors.data * factors, deep=False).rename("embedding").assign_attrs(spec.attributes)

    def work(session: Session) -> xr.DataArray:
        scaled = Derived(partial(np.multiply, factors), session.table("eigenvector"))
        return session.deliver("embedding", spec, scaled, fitted.labels("mode"))

    return in_session(work, fitted, client, resources, output, overwrite)
