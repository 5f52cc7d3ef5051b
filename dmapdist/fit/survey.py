"""The first pass over the input: check every row, and draw the sample that planning uses."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import getitem
from typing import Any, NamedTuple, Protocol

import numpy as np

from dmapdist.arrays import Array, check_finite
from dmapdist.errors import InputError
from dmapdist.inputs.points import Points
from dmapdist.native.rows import scan_rows
from dmapdist.operators.grid import varying_axes
from dmapdist.progress import stage
from dmapdist.runtime.runner import Handle, Runner
from dmapdist.runtime.tables import runs_of

_SAMPLE_ROWS = 2**16
_SAMPLE_VALUES = 2**22
_PROBES = 256
_MODE_VALUES = 2**23
# Smaller shares would underflow float32 products, and cannot affect any other sample.
_NEGLIGIBLE_SHARE = 1e-30


class Sample(NamedTuple):
    """Distinct rows of positive weight, chosen by their values so that order and chunking do not matter."""

    points: Array
    hashes: Array
    rows: Array
    counts: Array
    """Copies of each in the input."""
    weights: Array
    """Summed over the copies."""

    def take(self, index: Array | slice) -> "Sample":
        return Sample(*(values[index] for values in self))


class Rider(Protocol):
    """Work that shares the survey's pass, so that it needs none of its own. Equal riders do equal work."""

    def add(self, total: Any, values: Array, weights: Array) -> Any:
        """Add a piece to a running total, which starts as None. Returning None gives up."""


@dataclass(frozen=True)
class Survey:
    count: int
    weighted_count: int
    """Rows of positive weight."""
    total_weight: float
    effective_count: float
    """(Σw)² / Σw²."""
    low: Array
    high: Array
    pieces: list[slice]
    fingerprints: list[int]
    """Of each piece."""
    sample: Sample
    """In a random order."""
    sampled_share: float
    has_weightless_rows: bool
    heaviest_share: float
    """The largest weight of one row, over the total."""
    rider_totals: dict[Rider | None, list[Handle]]
    derived: dict[Any, Any] = field(default_factory=dict)
    """What has been worked out from the sample so far."""

    def axes(self, epsilon: float) -> tuple[int, ...]:
        """The features that vary enough to change a Gaussian of this ε, and at least the widest."""
        return varying_axes(np.array([self.low, self.high]), epsilon)

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self.derived:
            self.derived[key] = compute()
        return self.derived[key]

    def take_totals(self, rider: Rider) -> list[Handle] | None:
        """What the rider gathered from each run of pieces, if it came along. Frees whatever did."""
        totals = self.rider_totals.get(rider)
        self.rider_totals.clear()
        return totals

    def repetition(self) -> tuple[float, float]:
        """The effective number of distinct points, and how many copies the typical sample has."""
        shares = self.sample.weights / self.sample.weights.sum()
        return 1 / float(shares @ shares) / self.sampled_share, float(shares @ self.sample.counts)

    def probes(self) -> Sample:
        """A few typical samples, drawn by weight."""
        cumulative = np.cumsum(self.sample.weights)
        return self.sample.take(
            np.unique(np.searchsorted(cumulative, (np.arange(_PROBES) + 0.5) / _PROBES * cumulative[-1]))
        )


class _Piece(NamedTuple):
    low: Array
    high: Array
    fingerprint: int
    weighted_count: int
    least_weight: float
    largest_weight: float
    total_weight: float
    effective_count: float
    sample: Sample


def normalised(weights: Array, total: float) -> Array:
    shares = weights / total
    shares[shares < _NEGLIGIBLE_SHARE] = 0
    return shares


def given_weights(points: Points, total: float, piece: slice) -> Array:
    """A normalised column, without reading the points."""
    weights = np.ones(piece.stop - piece.start) if points.weights is None else np.asarray(points.weights[piece], float)
    return normalised(weights, total)[:, None]


def survey_points(runner: Runner, points: Points, n_modes: int, rider: Rider | None = None) -> Survey:
    wanted = int(np.clip(_SAMPLE_VALUES // points.features, 1024, _SAMPLE_ROWS))
    share = min(wanted / points.count, 1.0)
    with stage("survey") as progress:
        runs = runs_of(_pieces(points, runner.threads, n_modes), runner.threads)
        totals: dict[Rider | None, list[Handle]] = {}
        while True:
            surveyed = runner.map(_survey_run, [(points, run, share, None if totals else rider) for run in runs])
            if rider:
                totals.setdefault(rider, runner.map(getitem, [(run, 1) for run in surveyed]))
                surveyed = runner.map(getitem, [(run, slice(1)) for run in surveyed])
            pieces = [piece for run in runner.gather(surveyed) for piece in run[0]]
            sample = _distinct(Sample(*map(np.concatenate, zip(*(piece.sample for piece in pieces), strict=True))))
            if share == 1 or len(sample.rows) > wanted / 32:
                break
            # Most rows are copies or have no weight.
            share = min(share * wanted / (len(sample.rows) + 3), 1.0)
        progress.status = f"{points.count:,} samples of {points.features:,} features"

    weighted_count = sum(piece.weighted_count for piece in pieces)
    total = sum(piece.total_weight for piece in pieces)
    if weighted_count == 0:
        raise InputError("Every weight is zero.")
    if len(sample.rows) == 1:
        raise InputError("All samples with weight are the same point, so there are no modes.")
    if share == 1 and n_modes >= len(sample.rows):
        raise InputError(
            f"n_modes={n_modes} needs more than {n_modes} distinct samples with weight, "
            f"and there are {len(sample.rows)}."
        )
    # The distance from the mean orders the sample in a way that, unlike the hash, survives a change of units or axes.
    centred = sample.points - sample.points.mean(axis=0)
    order = np.argsort(np.einsum("ij,ij->i", centred, centred), kind="stable")
    return Survey(
        points.count,
        weighted_count,
        total,
        1 / sum((piece.total_weight / total) ** 2 / piece.effective_count for piece in pieces),
        np.min([piece.low for piece in pieces], axis=0),
        np.max([piece.high for piece in pieces], axis=0),
        [piece for run in runs for piece in run],
        [piece.fingerprint for piece in pieces],
        sample._replace(weights=sample.weights / total).take(np.random.default_rng(0).permutation(order)),
        share,
        min(piece.least_weight for piece in pieces) / total < 2 * _NEGLIGIBLE_SHARE,
        max(piece.largest_weight for piece in pieces) / total,
        totals,
    )


def _pieces(points: Points, threads: int, n_modes: int) -> list[slice]:
    """With hundreds of modes it is the result's rows that must fit, even if an input chunk is then read often."""
    pieces = points.pieces(threads)
    if pieces[0].stop * n_modes <= 2 * _MODE_VALUES:
        return pieces
    return replace(points, chunk_rows=1).pieces(max(threads, points.count * n_modes // _MODE_VALUES))


def _survey_run(points: Points, run: list[slice], share: float, rider: Rider | None) -> tuple[list[_Piece], Any]:
    pieces, total = [], None
    for piece in run:
        values, weights = points.read(piece)
        pieces.append(_survey_piece(values, weights, piece, share))
        if rider and (total := rider.add(total, values, weights)) is None:
            rider = None
    return pieces, total


def _survey_piece(values: Array, weights: Array, piece: slice, share: float) -> _Piece:
    scan = scan_rows(values, weights, piece.start)
    if scan.bad_row >= 0:
        check_finite(values, piece.start)
    least, largest = weights.min(), weights.max()
    if not (least >= 0 and largest <= 1e290):
        row = np.flatnonzero(~((weights >= 0) & (weights <= 1e290)))[0]
        raise InputError(
            f"Row {piece.start + row} has the weight {weights[row]}. Weights must be finite and not negative."
        )
    rows = np.flatnonzero(scan.hashes <= min(int(share * 2**64), 2**64 - 1))
    rows = rows[weights[rows] > 0]
    sample = Sample(
        values[rows].astype(np.float64), scan.hashes[rows], piece.start + rows, np.ones(len(rows)), weights[rows]
    )
    total = float(weights.sum())
    effective = (total / largest) ** 2 / np.square(weights / largest).sum() if total else 1.0
    return _Piece(
        scan.low,
        scan.high,
        scan.fingerprint,
        int(np.count_nonzero(weights)),
        least,
        largest,
        total,
        effective,
        _distinct(sample),
    )


def _distinct(sample: Sample) -> Sample:
    _, first, group = np.unique(sample.hashes, return_index=True, return_inverse=True)
    return sample.take(first)._replace(
        counts=np.bincount(group, sample.counts), weights=np.bincount(group, sample.weights)
    )
