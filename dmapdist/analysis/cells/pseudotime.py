"""Pseudotime: the diffusion's distance from a root."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.components import find_components
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived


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

    def work(session: Session) -> xr.DataArray:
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
        return session.deliver("pseudotime", spec, distances, {})

    return in_session(work, fitted, client, resources, output, overwrite)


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
