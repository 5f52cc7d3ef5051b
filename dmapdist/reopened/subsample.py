"""A weighted subsample that stands for the stationary law, and does not miss the rare states that carry a mode."""

from functools import partial

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.rows import scan_rows
from dmapdist.reopened.session import Session
from dmapdist.runtime.tables import Table


def draw_subsample(session: Session, modes: Table, n_modes: int, size: int, *others: Table) -> list[Array]:
    """The weights, the modes and any other tables at about ``size`` samples. Row order does not affect the choice."""
    draw = partial(_draw, 1e100 if session.fitted.count <= size else size / (n_modes + 1))
    parts = session.each(draw, session.table("points"), session.table("stationary"), modes, *others)
    hashes, *columns = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(hashes, kind="stable")
    return [column[order] for column in columns]


def _draw(factor: float, points: Array, stationary: Array, modes: Array, *others: Array) -> tuple[Array, ...]:
    weights = stationary[:, 0]
    hashes = scan_rows(np.require(points, requirements=["C", "W"]), np.ones(len(weights)), 0).hashes
    # Copies share a hash, so they are numbered to give each its own chance.
    order = np.argsort(hashes)
    copy = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    hashes[order] += copy.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    chances = np.minimum(factor * weights * (1 + np.einsum("ij,ij->i", modes, modes)), 1)
    rows = np.flatnonzero(hashes < chances * 2.0**64)
    return hashes[rows], weights[rows] / chances[rows], modes[rows], *(other[rows] for other in others)
