"""Turn a fit's modes to match an earlier result's.

Every mode may change sign. Modes whose rates sampling cannot tell apart, such as the sine and cosine on a
circle, come out in an arbitrary rotation, and are rotated back. That mixes eigenvectors of slightly
different eigenvalues, so the mixing is added to their residuals.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg

from dmapdist.arrays import Array, Rows
from dmapdist.fit.fitting import Fit, Fitting
from dmapdist.fit.like.reference import Reference
from dmapdist.inputs.points import Points
from dmapdist.native.distances import squared_distances
from dmapdist.native.periodic import wrap
from dmapdist.progress import stage

_PROBES, _PROBES_PER_MODE = 1024, 8
_EARLIER_ROWS, _EARLIER_VALUES = 2**16, 2**22
# Sampling splits equal rates by about 2/√M of their size, and seldom by more than this many times 1/√M.
_SAMPLING_SPLIT = 8.0
_WIDEST_GROUP = 0.2


def align(fitting: Fitting, fit: Fit, reference: Reference) -> Fit:
    with stage("align") as progress:
        wanted = _PROBES + _PROBES_PER_MODE * len(fit.gaps)
        calls = [
            (fitting.points, piece, wanted, fit.make_rows, *arguments)
            for piece, arguments in zip(fitting.pieces, fit.arguments, strict=True)
        ]
        points, new, weights = map(np.concatenate, zip(*fitting.runner.run(_draw_probes, calls, progress), strict=True))
        old = _earlier_modes_near(reference, points, fitting.period)[:, : len(fit.gaps)]
        # Least squares, because the modes are orthonormal over all samples but not over the probes.
        root = np.sqrt(weights)[:, None]
        overlaps = np.linalg.lstsq(root * new, root * old, rcond=None)[0]
        samples = min(fitting.survey.effective_count, reference.count)
        rotation = _best_rotation(overlaps, _groups(fit.gaps, samples, fitting.settings.tol))
    mixing = np.square(rotation * (fit.gaps[:, None] - fit.gaps)).sum(axis=0)
    return replace(
        fit,
        make_rows=partial(_rotated_rows, fit.make_rows, rotation),
        residuals=np.sqrt(mixing) + np.abs(rotation).T @ fit.residuals,
        variables=fit.variables | {"rotation": rotation},
    )


def _groups(gaps: Array, samples: float, tol: float) -> list[slice]:
    """Runs of modes whose rates cannot be told apart, each cut at its widest gap until it is narrow enough."""
    rates = -np.log1p(-np.clip(gaps, 0, 1 - 1e-16))
    width = min(_SAMPLING_SPLIT / np.sqrt(samples), _WIDEST_GROUP)

    def split(start: int, stop: int) -> list[slice]:
        if rates[stop - 1] - rates[start] <= max(width * rates[stop - 1], 2 * tol * rates[-1]):
            return [slice(start, stop)]
        cut = start + 1 + int(np.argmax(np.diff(rates[start:stop]) / rates[start + 1 : stop].clip(1e-300)))
        return split(start, cut) + split(cut, stop)

    return split(0, len(rates))


def _best_rotation(overlaps: Array, groups: list[slice]) -> Array:
    """The orthogonal matrix, with a block per group, that brings the new modes closest to the old."""
    # The small identity settles modes that have no earlier counterpart.
    padded = np.pad(overlaps, [(0, 0), (0, len(overlaps) - overlaps.shape[1])]) + 1e-9 * np.eye(len(overlaps))
    return scipy.linalg.block_diag(*(scipy.linalg.polar(padded[group, group])[0] for group in groups))


def _earlier_modes_near(reference: Reference, points: Array, period: Array) -> Array:
    """The earlier modes at the nearest of a spread of the earlier samples."""
    step = -(-reference.count // int(np.clip(_EARLIER_VALUES // points.shape[1], 256, _EARLIER_ROWS)))
    rows = slice(0, None, step)
    earlier, points = wrap(reference.rows("points", rows), period), wrap(points, period)
    batches = np.array_split(points, -(-len(points) // 64))
    nearest = np.concatenate([squared_distances(batch, earlier, period).argmin(axis=1) for batch in batches])
    return reference.rows("eigenvector", rows)[nearest]


def _draw_probes(
    points: Points, piece: slice, wanted: int, make_rows: Callable[..., Any], *arguments: Any
) -> tuple[Array, Array, Array]:
    """Points, modes and weights. Drawing by the modes' size finds a rare basin that holds a mode of its own."""
    values, weights = points.read(piece)
    rows, _ = make_rows(piece, values, weights, *arguments)
    sizes = 1 + np.square(rows["eigenvector"]).mean(axis=1)
    chances = np.minimum(rows["stationary"] * sizes / 2 * wanted, 1)
    drawn = np.random.default_rng(piece.start).random(len(values)) < chances
    return values[drawn], rows["eigenvector"][drawn], rows["stationary"][drawn] / chances[drawn]


def _rotated_rows(make_rows: Callable[..., Any], rotation: Array, *arguments: Any) -> tuple[Rows, Any]:
    rows, evidence = make_rows(*arguments)
    return rows | {"eigenvector": rows["eigenvector"] @ rotation}, evidence
