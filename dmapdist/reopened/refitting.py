"""Solve a result's operator again, where its stored modes cannot answer a question."""

from typing import Any

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.fit.diffusion_map import diffusion_map
from dmapdist.progress import log
from dmapdist.reopened.fitted import Fitted
from dmapdist.reopened.session import Client
from dmapdist.resources import Resources
from dmapdist.solvers.accuracy import ROUNDING

MOST_MODES = 400
"""That a function solves for by itself."""


def refit(
    fitted: Fitted, n_modes: int, client: Client, resources: Resources | None, rows: Array | None = None
) -> Fitted | None:
    """With up to ``n_modes`` modes, of all samples or of the separate piece at ``rows``. None if it has no mode."""
    result, attributes, kernel = fitted.result, fitted.result.attrs, fitted.kernel
    log.info("refit: %d modes of %d samples", n_modes, fitted.count if rows is None else len(rows))
    part = result if rows is None else result.isel({fitted.samples.dim: rows})
    settings: dict[str, Any] = {
        "kernel": kernel,
        "epsilon": fitted.epsilon if kernel.has_epsilon else "auto",
        "alpha": None if attributes["alpha"] == "sinkhorn" else attributes["alpha"],
        "period": [length or None for length in fitted.period] if fitted.period.any() else None,
        "weights": part["weight"].data,
        "tol": fitted.tol,
        "seed": attributes["seed"],
    }
    size, source = attributes["min_cluster_size"], kernel.stored_input(part)
    # A piece has its own default size, and may be too small for that, or for so many modes.
    size, n_modes = size if rows is None or size == 1 else None, min(n_modes, part["weight"].size - 1)
    while n_modes:
        try:
            again = diffusion_map(
                source, n_modes=n_modes, min_cluster_size=size, client=client, resources=resources, **settings
            )
        except InputError:
            size, n_modes = 1, n_modes // 2 if size == 1 else n_modes
        else:
            dim = fitted.samples.dim
            return Fitted(
                again.rename_dims({"sample": dim} if dim != "sample" else {}).assign_coords(Fitted(part).labels(dim))
            )
    return None


def with_resolved_rates(fitted: Fitted, client: Client, resources: Resources | None) -> Fitted:
    """Such that a rate is unresolved only if it is 0 to rounding. In format 1, slow rates were unresolved too."""
    loose = fitted.result["rate_tolerance"].values * fitted.epsilon > 2 * ROUNDING
    again = refit(fitted, fitted.n_modes, client, resources) if (loose & fitted.unresolved).any() else None
    return again or fitted


def with_smooth_modes(fitted: Fitted, smooth: int, client: Client, resources: Resources | None) -> Fitted:
    """With this many modes besides those that only tell groups apart, as far as ``MOST_MODES`` allows."""
    while fitted.n_modes - fitted.separating < smooth:
        known = max(fitted.separating, fitted.result.attrs.get("piece_count", 1))
        wanted = max(known + smooth, 2 * fitted.n_modes if fitted.separating == fitted.n_modes else 0)
        more = refit(fitted, wanted, client, resources) if wanted <= MOST_MODES else None
        if more is None or more.n_modes <= fitted.n_modes:
            break
        fitted = more
    return fitted
