"""Pseudotime: the diffusion's distance from a root."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.components import find_components
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.refitting import refit, with_resolved_rates, with_smooth_modes
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Table


def pseudotime(
    result: Result,
    root: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """The distance from ``root`` in the coordinates ε μ/(1 − μ) φ, which sum the diffusion over all times.

    ``root`` is one or more row numbers or labels along the samples' dimension, or a boolean mask. Of several, the mean
    position is used. Samples that the chain cannot reach from it get NaN.

    Where the data has separate pieces, the modes are those of the root's piece alone, which is fitted again. So it
    is where most modes only tell groups apart, and more are needed to order the samples within one.
    """
    fitted = with_resolved_rates(Fitted.of(result, resources), client, resources)
    mask = fitted.mask(root, "root")
    rows = in_session(partial(_reached_rows, mask), fitted, client, resources)
    if rows is None:
        fitted = with_smooth_modes(fitted, -(-fitted.n_modes // 2), client, resources)
    else:
        values, piece = np.full(fitted.count, np.nan), refit(fitted, fitted.n_modes, client, resources, rows)
        values[rows] = (
            pseudotime(piece.result, np.asarray(mask)[rows], client=client, resources=resources) if piece else 0
        )

    def work(session: Session) -> xr.DataArray:
        spec = Spec("diffusion pseudotime: distance from the root", {}, "units of epsilon")
        return session.deliver(
            "pseudotime", spec, _distances_from(session, mask) if rows is None else session.share(values), {}
        )

    return in_session(work, fitted, client, resources, output, overwrite)


def _reached_rows(mask: Any, session: Session) -> Array | None:
    """Those of the root's component. None if the stored modes are its own: the others are at most islands."""
    is_root = session.share(mask)
    if not session.total(np.sum, is_root):
        raise InputError("root holds no sample.")
    if not (found := find_components(session)):
        if session.fitted.unresolved.any():
            raise InputError("A barrier is too high for its rate to be resolved in float64. Raise epsilon.")
        return None
    components, count = found
    (reached,) = np.nonzero(session.total(partial(_roots_in, count), is_root, components))
    if len(reached) > 1:
        raise InputError(f"root has samples in {len(reached)} parts of the data that are not connected.")
    if reached[0] == 0 and not session.fitted.unresolved.any():
        return None
    return np.flatnonzero(np.concatenate(session.each(partial(np.equal, reached[0]), components)))


def _distances_from(session: Session, mask: Any) -> Table:
    fitted, is_root, vectors = session.fitted, session.share(mask), session.table("eigenvector")
    centre = session.total(_sum_over, is_root, vectors) / session.total(np.sum, is_root)
    factors = fitted.epsilon / np.expm1(fitted.epsilon * fitted.rates)
    distances = Derived(partial(_distances, centre, factors), vectors)
    return Derived(_off_islands, distances, session.table("island")) if "island" in fitted.result else distances


def _sum_over(mask: Array, vectors: Array) -> Array:
    return mask[:, 0] @ vectors


def _roots_in(count: int, mask: Array, components: Array) -> Array:
    return np.bincount(components[:, 0], mask[:, 0], count)


def _distances(centre: Array, factors: Array, vectors: Array) -> Array:
    return np.sqrt(np.square(vectors - centre) @ np.square(factors))[:, None]


def _off_islands(distances: Array, islands: Array) -> Array:
    return np.where(islands > 0, np.nan, distances)
