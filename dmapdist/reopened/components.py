"""The groups of samples between which the chain never moves."""

from functools import partial

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from dmapdist.arrays import Array
from dmapdist.reopened.chain import Chain, open_chain
from dmapdist.reopened.session import Session
from dmapdist.reopened.spectral import Spectral
from dmapdist.runtime.tables import Derived, Table

_LEAST_CHANCE = 1e-13


def find_components(session: Session, chain: Chain | None = None) -> tuple[Table, int] | None:
    """Each sample's component and their number, or None if there is one.

    Separate components lie at least 2 apart in the modes of rate 0. A rate that is merely unresolved may be
    that of a rare passage, so the flow between the candidates decides.
    """
    fitted = session.fitted
    if not fitted.unresolved.any():
        return None
    modes = Derived(partial(np.compress, fitted.unresolved, axis=1), session.table("eigenvector"))
    found = session.each(_weighted_leaders, modes, session.table("weight"))
    centres = _leaders(np.vstack(found))
    count, members = len(centres), Derived(partial(_members, centres), modes)
    stepped = (chain or open_chain(session)).apply(Spectral.of(fitted, np.positive), members, count)
    flows = session.total(_flows, members, stepped, session.table("stationary"))
    count, merged = connected_components(np.abs(flows) > _LEAST_CHANCE * flows.sum(axis=1, keepdims=True), False)
    return (Derived(partial(_relabel, merged), members), count) if count > 1 else None


def _weighted_leaders(modes: Array, weights: Array) -> Array:
    return _leaders(modes[weights[:, 0] > 0])


def _leaders(points: Array) -> Array:
    """Points such that every other is within 0.9 of one."""
    leaders = points[:0]
    while len(points):
        leaders = np.vstack([leaders, points[:1]])
        points = points[cdist(points, points[:1])[:, 0] > 0.9]
    return leaders


def _members(centres: Array, modes: Array) -> Array:
    return np.eye(len(centres))[cdist(modes, centres).argmin(axis=1)]


def _flows(members: Array, stepped: Array, stationary: Array) -> Array:
    return members.T @ (stationary * np.nan_to_num(stepped))


def _relabel(labels: Array, members: Array) -> Array:
    return labels[members.argmax(axis=1), None]
