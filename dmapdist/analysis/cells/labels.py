"""Carry cell types from a reference to new cells, and tell which of those are of no known type."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from dmapdist.analysis.cells.categories import Categories
from dmapdist.analysis.cells.neighbours import node_widths
from dmapdist.arrays import Array, Rows
from dmapdist.errors import InputError
from dmapdist.native.neighbors.cells import Found
from dmapdist.operators.neighbor_steps import NearestSamples
from dmapdist.operators.neighbors import Nodes, entries, widths, without_self
from dmapdist.progress import stage
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.new_points import open_queries
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.tables import split_rows, waves

_VOTERS, _NEAREST = 30, 15
# The adaptive kernel is raised to this power. Among noisy cells it would otherwise give all voters nearly equal say.
_SHARPNESS = 3
# Of the reference's radius: the least that a neighbourhood's distance from the centre counts for.
_CORE = 0.5
# Novelty is divided by this power of the share of the nearest samples that agree on a label.
_DISSENT = 0.25


class _Voters(NamedTuple):
    """One partition's distinct samples."""

    votes: csr_array
    """Their weight for each label."""
    shares: csr_array
    widths: Array
    radii: Array
    """Distances from the reference's centre."""


def transfer_labels(
    result: Result,
    labels: Any,
    points: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """The labels of a result's samples, at new points: a vote among the nearest, each at its own kernel width.

    Parameters
    ----------
    result
        The reference's fit, or its path.
    labels
        One for each of its samples, or the name of those that it keeps. Samples whose label is missing do not vote.
    points
        As for ``transform``, such as a query's raw counts.
    output, overwrite, client, resources
        As for ``diffusion_map``.

    Returns
    -------
    xarray.Dataset
        The likeliest ``label`` and its ``probability``; each ``category``'s share of the vote, as ``membership``; and
        ``novelty``, which is 1 for a typical sample of the reference, and larger for a point unlike all of them.
    """
    fitted = Fitted.of(result, resources)
    codes, names = Categories.of(fitted, labels)
    weights = fitted.result["weight"]
    fitted = Fitted(fitted.result.assign(weight=weights.copy(data=weights.data * (codes >= 0))))

    def work(session: Session) -> xr.Dataset:
        if session.total(np.count_nonzero, session.table("weight")) < 2:
            raise InputError("Fewer than two samples have both a label and a weight.")
        queries, runner = open_queries(session, points), session.runner
        reference = _Reference(session, codes, len(names))
        specs = {
            "label": Spec("likeliest label", {}, "1", names.dtype.type if names.dtype != object else object),
            "probability": Spec("share of the vote for the label", {}),
            "novelty": Spec("unlikeness to the reference, whose typical sample has 1", {}),
            "membership": Spec("share of the vote", {"category": len(names)}),
        }
        widest = max(2 * len(names), 4 * _VOTERS, fitted.features)
        pieces = split_rows(queries.frame.size, widest, runner.threads, queries.chunk_rows)
        answer, make = session.answer(queries.frame, pieces, specs), partial(_rows, names, reference.typical_novelty())
        with stage("vote") as progress:
            for wave in waves(pieces, runner.threads):
                read = reference.nearest.read(queries.table, wave)
                votes = reference.vote(reference.nearest.search(read, _VOTERS))
                answer.put(make, list(zip(wave, read, votes, strict=True)))
                progress.advance(wave[-1].stop / queries.frame.size)
        return answer.finish({"category": xr.Variable("category", names)}, {})

    return in_session(work, fitted, client, resources, output, overwrite)


class _Reference:
    def __init__(self, session: Session, codes: Array, count: int) -> None:
        self._runner, self.nearest = session.runner, NearestSamples(session.samples, _NEAREST)
        layout = self.nearest.layout
        sums = np.sum(layout.space.collect(_moments, layout.tiles, layout.weights, 0.0), axis=0)
        centre = sums[2:] / sums[0]
        sums = np.sum(layout.space.collect(_moments, layout.tiles, layout.weights, centre), axis=0)
        self._core = _CORE * np.sqrt(sums[1] / sums[0])
        own = session.samples.load(layout, session.share(codes), 1), node_widths(session, layout)
        self._voters = layout.space.map(_voters, layout.tiles, layout.weights, *own, centre, count)

    def vote(self, found: list[Handle]) -> list[Handle]:
        """Memberships and unscaled novelty, for each ``Found``."""
        sums = self.nearest.across(_count_votes, found, self._voters, self.nearest.spans)
        return self._runner.map(_decide, [(*call, self._core) for call in zip(found, sums, strict=True)])

    def typical_novelty(self) -> float:
        runner = self._runner
        probes = runner.task(_as_read, self.nearest.probes.handles)
        found = runner.task(without_self, *self.nearest.search([probes], _VOTERS + 1))
        return float(np.median(runner.gather(self.vote([found]))[0][1]))


def _moments(nodes: Nodes, weights: Array, origin: Array) -> Array:
    """The weight, and weighted sums of the squared distances and of the differences from ``origin``."""
    mass, apart = np.bincount(nodes.of_rows, weights[:, 0]), nodes.points - origin
    return np.concatenate([[mass.sum(), mass @ np.einsum("ij,ij->i", apart, apart)], mass @ apart])


def _voters(nodes: Nodes, weights: Array, codes: Array, sizes: Array, centre: Array, count: int) -> _Voters:
    places = nodes.of_rows, np.maximum(codes[:, 0], 0).astype(int)
    votes = csr_array((weights[:, 0], places), (nodes.size, count))
    shares = csr_array(votes / votes.sum(axis=1)[:, None].clip(1e-300))
    return _Voters(votes, shares, sizes, np.linalg.norm(nodes.points - centre, axis=1))


def _as_read(probes: list[Array]) -> tuple[None, Array]:
    return None, np.concatenate(probes)


def _count_votes(found: Found, voters: _Voters, span: slice) -> tuple[Array, Array, Array]:
    """From one partition: the votes, and sums over the nearest samples of their labels and radii."""
    query, rank = np.nonzero((found.nodes >= span.start) & (found.nodes < span.stop))
    node, shape = found.nodes[query, rank] - span.start, (len(found.nodes), len(voters.radii))
    own = widths(Found(found.nodes[:, :_NEAREST], found.squared[:, :_NEAREST]))[:, 0]
    kernel = entries(found.squared[query, rank], own[query], voters.widths[node]) ** _SHARPNESS
    nearest = csr_array(((rank < _NEAREST) * 1.0, (query, node)), shape)
    votes = csr_array((kernel, (query, node)), shape) @ voters.votes
    return votes, nearest @ voters.shares, nearest @ voters.radii


def _decide(found: Found, parts: list[tuple[Any, ...]], core: float) -> tuple[Array, Array]:
    """Cells far from the centre are noisier, so distances count in proportion to that."""
    votes, labels, radii = (sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True))
    votes, count = votes.toarray(), labels.sum(axis=1)
    distance = np.sqrt(found.squared[:, :_NEAREST]).sum(axis=1, where=found.nodes[:, :_NEAREST] >= 0) / count
    agreement = labels.toarray().max(axis=1) / count
    return votes / votes.sum(axis=1, keepdims=True), distance / np.hypot(radii / count, core) / agreement**_DISSENT


def _rows(names: Array, typical: float, read: tuple[Array, Array], decided: tuple[Array, Array]) -> Rows:
    back = np.argsort(read[0])
    membership, novelty = decided[0][back], decided[1][back] / typical
    label, probability = names[membership.argmax(axis=1)], membership.max(axis=1)
    return {"label": label, "probability": probability, "novelty": novelty, "membership": membership}
