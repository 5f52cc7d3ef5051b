"""Diffusion coordinates, and distances in them."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.analysis.answers import Spec
from dmapdist.analysis.components import find_components
from dmapdist.analysis.fitted import Fitted, Result
from dmapdist.analysis.session import Client, Output, Session, open_session
from dmapdist.analysis.tables import Derived, Table
from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_time
from dmapdist.errors import InputError
from dmapdist.resources import Resources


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
    with open_session(fitted, client, resources, output, overwrite) as session:
        scaled = Derived(partial(np.multiply, factors), session.table("eigenvector"))
        return _deliver(session, "embedding", spec, scaled, fitted.labels("mode"))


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

    ``root`` is a row number, a label along the samples' dimension, or a boolean mask, whose samples' mean
    position is used. Samples that the chain cannot reach from it get NaN.
    """
    fitted = Fitted.of(result, resources)
    mask = _root_mask(fitted, root)
    with open_session(fitted, client, resources, output, overwrite) as session:
        is_root, vectors = session.share(mask), session.table("eigenvector")
        count = session.total(np.sum, is_root)
        if not count:
            raise InputError("root holds no sample.")
        centre = session.total(_sum_over, is_root, vectors) / count
        rates = np.maximum(fitted.rates, fitted.result["rate_tolerance"].values)
        factors = fitted.epsilon / np.expm1(fitted.epsilon * rates)
        distances = Derived(partial(_distances, centre, factors), vectors)
        if found := find_components(session):
            components, n_components = found
            (reached,) = np.nonzero(session.total(partial(_roots_in, n_components), is_root, components))
            if len(reached) > 1:
                raise InputError(f"root has samples in {len(reached)} parts of the data that are not connected.")
            # The modes that tell components apart are constant within one, and their noise would be magnified.
            factors[: n_components - 1] = 0
            distances = Derived(partial(_within, reached[0]), distances, components)
        spec = Spec("diffusion pseudotime: distance from the root", {}, "units of epsilon")
        return _deliver(session, "pseudotime", spec, distances, {})


def _deliver(session: Session, name: str, spec: Spec, table: Table, labels: dict[str, xr.Variable]) -> xr.DataArray:
    pieces = session.pieces()
    answer = session.answer(session.fitted.samples, pieces, {name: spec})
    answer.put(partial(_rows, name, table), [(piece, piece) for piece in pieces])
    return answer.finish(labels, {})[name]


def _root_mask(fitted: Fitted, root: Any) -> Any:
    if np.ndim(root):
        return fitted.mask(root, "root")
    root = root.values[()] if isinstance(root, xr.DataArray) else root
    mask, dim = np.zeros(fitted.count, bool), fitted.samples.dim
    if isinstance(root, Integral) and not isinstance(root, bool):
        if not -fitted.count <= int(root) < fitted.count:
            raise InputError(f"root is row {root}, and there are {fitted.count:,} samples.")
        mask[int(root)] = True
    elif dim in fitted.result.indexes and root in fitted.result.indexes[dim]:
        mask[fitted.result.indexes[dim].get_loc(root)] = True
    else:
        raise InputError(f"No sample is called {root!r}. Give a row number, a label along {dim!r}, or a boolean mask.")
    return mask


def _sum_over(mask: Array, vectors: Array) -> Array:
    return mask[:, 0] @ vectors


def _roots_in(count: int, mask: Array, components: Array) -> Array:
    return np.bincount(components[:, 0], mask[:, 0], count)


def _distances(centre: Array, factors: Array, vectors: Array) -> Array:
    return np.sqrt(np.square(vectors - centre) @ np.square(factors))[:, None]


def _within(component: int, distances: Array, components: Array) -> Array:
    return np.where(components == component, distances, np.nan)


def _rows(name: str, table: Table, piece: slice) -> Rows:
    return {name: table[piece]}
