"""Free energies: histograms under the stationary law."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.checks import check_whole
from dmapdist.errors import SettingsError
from dmapdist.reopened.blocks_of_time import block_sums
from dmapdist.reopened.fitted import Fitted, Result, Values
from dmapdist.reopened.session import Client, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Table, split_columns

_MOST_BINS = 10**8
_BINS_AT_ONCE = 2**18


def free_energy(
    result: Result,
    coordinates: Any = None,
    bins: Any = 50,
    *,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """−log of the stationary histogram, in kT. Empty bins are infinite.

    The coordinate ``stderr`` is the sampling error, from blocks of consecutive rows. It is NaN in empty bins.

    Parameters
    ----------
    coordinates
        One or a few values per sample, or a list of such, or of names of features. By default the points.
    bins
        A number of bins or their edges, for all coordinates or for each. Unequal bins are rescaled to their
        mean size, so that the answer follows the density.
    """
    fitted = Fitted.of(result, resources)
    coordinates = "points" if coordinates is None else coordinates
    listed = isinstance(coordinates, list | tuple) and 0 < len(coordinates) < min(fitted.count, 32)
    given = [fitted.values(one, "coordinates") for one in (coordinates if listed else [coordinates])]
    names = [name for values in given for name in _axis_names(values)]
    if len({*names, "stderr"}) <= len(names):
        names = [f"coordinate_{axis}" for axis in range(len(names))]

    def work(session: Session) -> tuple[list[Array], Array, Array]:
        tables = [session.share(values.array, "the coordinates") for values in given]
        edges = bin_edges(session, tables, len(names), bins)
        return edges, *_histogram(session, tables, edges)

    edges, shares, errors = in_session(work, fitted, client, resources)
    errors = np.divide(errors, shares, out=np.full_like(shares, np.nan), where=shares > 0)
    for axis, along in enumerate(edges):
        shares *= np.expand_dims(np.diff(along).mean() / np.diff(along), tuple(range(1, len(edges) - axis)))
    with np.errstate(divide="ignore"):
        energies = -np.log(shares)
    centres = {name: (along[1:] + along[:-1]) / 2 for name, along in zip(names, edges, strict=True)}
    coords = centres | {"stderr": (names, errors, {"long_name": "standard error", "units": "kT"})}
    return xr.DataArray(energies, coords, names, "free_energy", {"long_name": "free energy", "units": "kT"})


def bin_edges(session: Session, tables: list[Any], axes: int, bins: Any) -> list[Array]:
    """Where only a number is given, the bins span the samples that have weight."""
    one_each = isinstance(bins, list | tuple | np.ndarray) and len(bins) == axes
    if not (one_each and all(np.ndim(one) or isinstance(one, Integral) for one in bins)):
        bins = [bins] * axes
    edges = []
    bounds = None
    for axis, one in enumerate(bins):
        if np.ndim(one):
            edges.append(_checked_edges(one))
            continue
        if bounds is None:
            bounds = np.vstack(session.each(_bounds, session.table("stationary"), *tables, width=axes))
        edges.append(np.histogram_bin_edges(bounds[:, axis], check_whole("bins", one, 1, _MOST_BINS)))
    if np.prod([len(along) - 1.0 for along in edges]) > _MOST_BINS:
        raise SettingsError(f"{axes} coordinates with these bins make too large a histogram. Choose fewer of either.")
    return edges


def _checked_edges(given: Any) -> Array:
    try:
        edges = np.asarray(given, np.float64)
    except ValueError:
        edges = np.zeros(0)
    if edges.ndim != 1 or len(edges) < 2 or not (np.isfinite(edges).all() and (np.diff(edges) > 0).all()):
        raise SettingsError("bins must be a number or rising finite edges, for all coordinates or for each.")
    return edges


def _axis_names(values: Values) -> list[str]:
    if not values.dims:
        return [values.name or "coordinate"]
    dim = values.dims[0]
    labels = values.labels[dim].values if dim in values.labels else range(values.width)
    return [str(label) if isinstance(label, str) else f"{dim}_{label}" for label in labels]


def _bounds(stationary: Array, *columns: Array) -> Array:
    values = np.hstack(columns)[stationary[:, 0] > 0]
    return np.array([values.min(axis=0), values.max(axis=0)]) if len(values) else values


def _histogram(session: Session, tables: list[Any], edges: list[Array]) -> tuple[Array, Array]:
    """Each bin's share, and its error. Every block has sums of its own, so a vast histogram is made in parts."""
    shape = [len(along) - 1 for along in edges]
    places: Table = Derived(partial(_places, edges), *tables)
    shares, errors = np.empty((2, int(np.prod(shape))))
    for part in split_columns(len(shares), _BINS_AT_ONCE):
        sums = block_sums(session, partial(_weigh, part), session.table("stationary"), places, width=len(edges))
        shares[part] = sums.whole[1:]
        errors[part] = sums.jackknife(lambda found: found[1:] / found.sum()).stderr * sums.whole.sum()
    return shares.reshape(shape), errors.reshape(shape)


def _places(edges: list[Array], *columns: Array) -> Array:
    """Each sample's bin in the flattened histogram, or −1. The last bin of an axis includes its end."""
    places, inside = np.zeros(len(columns[0]), np.int64), np.ones(len(columns[0]), bool)
    for along, values in zip(edges, np.hstack(columns).T, strict=True):
        places = places * (len(along) - 1) + np.searchsorted(along[1:-1], values, "right")
        inside &= (values >= along[0]) & (values <= along[-1])
    return np.where(inside, places, -1)


def _weigh(part: slice, stationary: Array, places: Array) -> Array:
    """The weight outside these bins, then that of each."""
    slots = np.where((places >= part.start) & (places < part.stop), places - part.start + 1, 0)
    return np.bincount(slots, stationary[:, 0], part.stop - part.start + 1)
