"""Metastable clusters from the slowest modes."""

from functools import partial

import numpy as np
import scipy.linalg
import xarray as xr
from scipy.spatial.distance import cdist

from dmapdist.arrays import Array, Rows
from dmapdist.checks import check_whole
from dmapdist.errors import InputError, SettingsError
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.blocks_of_time import block_sums
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.refitting import with_resolved_rates, with_smooth_modes
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.reopened.subsample import draw_subsample
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Derived, Stored, Table

_SUBSAMPLE = 30_000
_CLEAR_GAP = 10.0


def cluster(
    result: Result,
    n_clusters: int | None = None,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """Clusters that the chain is slow to leave, numbered from 0 by falling stationary weight.

    With k clusters, the first k − 1 modes place the samples in a simplex. Its corners are found by k-means
    under the stationary law, and memberships are barycentric coordinates, clipped to [0, 1].

    Without ``n_clusters``, k is at the last tenfold jump in the rates or, failing that, at the largest jump.
    The attribute ``gap_ratio`` gives the jump at k: near 1, the clusters are arbitrary. If every mode only
    tells groups apart, more are solved for. A stray that the chain cannot reach has the label −1 and NaN memberships.

    Returns
    -------
    xarray.Dataset
        ``label`` by sample, ``membership`` by sample and cluster, and by cluster ``cluster_weight`` and its ``stderr``.
    """
    fitted = with_resolved_rates(Fitted.of(result, resources), client, resources)
    if n_clusters is None or check_whole("n_clusters", n_clusters, 1) > fitted.n_modes + 1:
        fitted = with_smooth_modes(fitted, 1, client, resources)
    rates = np.maximum(fitted.rates, fitted.result["rate_tolerance"].values)
    jumps = rates[1:] / rates[:-1]
    if n_clusters is None:
        if not len(jumps) or fitted.unresolved.all():
            raise SettingsError("No gap shows among these modes. Fit more of them, or give n_clusters.")
        clear = np.flatnonzero(jumps >= _CLEAR_GAP)
        n_clusters = 2 + int(clear[-1] if len(clear) else jumps.argmax())
    count = check_whole("n_clusters", n_clusters, 1, fitted.n_modes + 1)

    def work(session: Session) -> xr.Dataset:
        modes = Stored(session.table("eigenvector").array, None, slice(0, max(count - 1, 1)))
        islands = [session.table("island")] if "island" in fitted.result else []
        weights, drawn, *on_islands = draw_subsample(session, modes, modes.shape[1], _SUBSAMPLE, *islands)
        if islands:
            weights, drawn = (values[on_islands[0][:, 0] == 0] for values in (weights, drawn))
        mapping = _barycentric(_corners(drawn[:, : count - 1], weights))
        memberships = Derived(partial(_memberships, mapping), modes, *islands)
        sums = block_sums(session, _shares, memberships, session.table("stationary"))
        shares, errors = sums.whole[1:], sums.jackknife(lambda found: found[1:] / found.sum()).stderr
        order, pieces = np.argsort(-shares, kind="stable"), session.pieces()
        specs = {
            "label": Spec("cluster of greatest membership; -1 for none", {}, "1", np.int64),
            "membership": Spec("membership of each cluster; rows sum to 1", {"cluster": count}),
        }
        answer = session.answer(fitted.samples, pieces, specs)
        answer.put(partial(_rows, memberships, order), [(piece, piece) for piece in pieces])
        labels = {
            "cluster": xr.Variable("cluster", np.arange(count), {"long_name": "cluster number", "units": "1"}),
            "cluster_weight": xr.Variable("cluster", shares[order], {"long_name": "stationary weight", "units": "1"}),
            "stderr": xr.Variable(
                "cluster", errors[order], {"long_name": "standard error of the weight", "units": "1"}
            ),
        }
        return answer.finish(labels, {"gap_ratio": float(jumps[count - 2])} if 0 <= count - 2 < len(jumps) else {})

    return in_session(work, fitted, client, resources, output, overwrite)


def _with_constant(modes: Array) -> Array:
    return np.column_stack([np.ones(len(modes)), modes])


def _corners(modes: Array, weights: Array) -> Array:
    """Lloyd's iteration, from a start that needs no seed: in [1, φ], separate clusters are orthogonal."""
    lifted = _with_constant(modes)
    directions, count = lifted / np.linalg.norm(lifted, axis=1, keepdims=True), lifted.shape[1]
    pivots = scipy.linalg.qr(directions.T, mode="r", pivoting=True)[1][:count]
    labels = (directions @ scipy.linalg.polar(directions[pivots].T)[0]).argmax(axis=1)
    corners = lifted[pivots]
    for _ in range(100):
        sums = np.column_stack([np.bincount(labels, weights * column, count) for column in lifted.T])
        corners = np.divide(sums, sums[:, :1], out=corners, where=sums[:, :1] > 0)
        labels, earlier = cdist(lifted, corners).argmin(axis=1), labels
        if weights[labels != earlier].sum() <= 1e-4 * sums[:, 0].min():
            break
    return corners


def _barycentric(corners: Array) -> Array:
    if np.linalg.matrix_rank(corners) < len(corners):
        raise InputError(f"These modes do not separate {len(corners)} clusters. Ask for fewer.")
    return np.linalg.inv(corners)


def _memberships(mapping: Array, modes: Array, islands: Array | int = 0) -> Array:
    memberships = np.maximum(mapping[0] + modes[:, : len(mapping) - 1] @ mapping[1:], 0)
    return memberships / np.where(islands > 0, np.nan, memberships @ np.ones((len(mapping), 1)))


def _shares(memberships: Array, stationary: Array) -> Array:
    """Of no cluster, then of each."""
    return np.bincount(1 + _labels(memberships), stationary[:, 0], 1 + memberships.shape[1])


def _labels(memberships: Array) -> Array:
    return np.where(np.isnan(memberships[:, 0]), -1, memberships.argmax(axis=1))


def _rows(memberships: Table, order: Array, piece: slice) -> Rows:
    ordered = memberships[piece][:, order]
    return {"label": _labels(ordered), "membership": ordered}
