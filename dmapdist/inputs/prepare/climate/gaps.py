"""``missing=``: drop the samples that lack values, or fill those in by iterated principal components.

Filling models the standardised features as a few components plus equal noise. A missing value gets its expectation
given the rest of its sample, so components that the noise hides count for little, and their number needs no tuning.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dmapdist.arrays import Array, check_finite
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.options import Option, one_of
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.moments import Run, total
from dmapdist.inputs.prepare.step import Step
from dmapdist.inputs.samples import keep_samples
from dmapdist.inputs.timeline import Timeline
from dmapdist.inputs.views import map_rows, steps
from dmapdist.progress import log

_MOST_COMPONENTS = 50
_SAMPLES_PER_COMPONENT = 4
_MOST_PASSES = 40
# The passes end when the filled values move the covariance by less than this, in a feature's own variance.
_SETTLED = 1e-3
_LEAST_NOISE = 1e-8


class _Model(NamedTuple):
    mean: Array
    spread: Array
    axes: Array
    """(feature, component), orthonormal."""
    damping: Array
    """For each component, the noise's variance over its own."""

    def fill(self, block: Array) -> Array:
        absent = np.isnan(block)
        if not absent.any():
            return block
        return np.where(absent, self.standardised(block) * self.spread + self.mean, block).astype(block.dtype)

    def standardised(self, block: Array) -> Array:
        """With its gaps filled. Each row has products of its own, so that it rounds alike in any company."""
        absent = np.isnan(block)
        filled, counts = np.where(absent, 0, (block - self.mean) / self.spread), absent.sum(axis=1)
        for count in np.unique(counts[counts > 0]):
            alike = np.flatnonzero(counts == count)
            for part in steps((len(alike), count + len(self.damping), len(self.damping))):
                rows = alike[part]
                cells = np.nonzero(absent[rows])[1].reshape(len(rows), count)
                unseen = self.axes[cells]
                gram = np.diag(1 + self.damping) - unseen.transpose(0, 2, 1) @ unseen
                scores = np.linalg.solve(gram, (filled[rows, None] @ self.axes).transpose(0, 2, 1))
                filled[rows[:, None], cells] = (unseen @ scores)[:, :, 0]
        return filled


class Gaps(Step):
    NAME, ORDER, TAKES_GAPS = "missing", 10, True
    OPTIONS = (
        Option(
            "missing",
            "drop the samples that lack values, or fill those from principal components",
            "WHAT",
            clean=one_of("missing", "drop", "fill"),
        ),
    )

    def check(self, points: Points) -> None:
        if self.given["missing"] == "fill" and any(points.period or ()):
            raise SettingsError("missing='fill' cannot fill periodic features. Use missing='drop'.")

    def learn(self, points: Points, run: Run) -> dict[str, Array]:
        return _fit_model(self._without_dropped(points, run).values, run)._asdict() if self._fills else {}

    def apply(self, points: Points, run: Run) -> Points:
        kept = self._without_dropped(points, run)
        if kept.count < points.count:
            log.info(
                "%s of %s samples lack values, and are left out.",
                *(f"{n:,}" for n in (points.count - kept.count, points.count)),
            )
        return replace(kept, values=map_rows(kept.values, _Model(**self.learnt).fill)) if self._fills else kept

    @property
    def _fills(self) -> bool:
        return bool(self.given["missing"] == "fill")

    def _without_dropped(self, points: Points, run: Run) -> Points:
        """A sample with no values at all has nothing to be filled from."""
        dropped = total(points.values, run, _lacking, points.count, self._fills) > 0
        if dropped.all():
            remedy = "" if self._fills else " Use missing='fill', or leave out the features that are often missing."
            raise InputError(f"Every sample lacks values, so none is left.{remedy}")
        if not dropped.any():
            return points
        starts, stops = np.flatnonzero(np.diff(np.r_[True, dropped, True])).reshape(-1, 2).T
        timeline = points.timeline or Timeline(np.array([0, points.count]))
        return keep_samples(replace(points, timeline=timeline), starts, stops)


def _lacking(values: Any, ranges: list[slice], wholly: bool) -> Array:
    found = np.zeros(values.shape[0], np.int8)
    for rows in ranges:
        found[rows] = (np.all if wholly else np.any)(np.isnan(np.asarray(values[rows])), axis=1)
    return found


def _fit_model(values: Any, run: Run) -> _Model:
    """Each pass fills the gaps by the model so far, and takes one step of subspace iteration on the filled data."""
    samples, features = values.shape
    seen, sums, squares = total(values, run, _seen_sums, 24 * features)
    if not seen.all():
        raise InputError(f"Feature {seen.argmin():,} has no value in any sample, so it cannot be filled. Leave it out.")
    mean = sums / seen
    variance = np.maximum(squares / seen - mean**2, 0)
    count = max(min(_MOST_COMPONENTS, features - 1, samples // _SAMPLES_PER_COMPONENT), 1)
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(features, count)))[0]
    model = _Model(mean, np.sqrt(variance + 1e-12 * mean**2 + 1e-200), axes, np.full(count, 1e12))
    before, present = np.zeros((features, count)), seen.sum() / (samples * features)
    for _ in range(_MOST_PASSES):
        found = total(values, run, _filled_sums, 8 * features * (count + 2), model) / samples
        shift, square = found[:, 0], found[:, 1]
        images = found[:, 2:] - np.outer(shift, shift @ model.axes)
        # Nyström's approximation of the covariance, from its product with the axes.
        inner, turn = np.linalg.eigh(model.axes.T @ images)
        factor = images @ turn / np.sqrt(np.maximum(inner, _LEAST_NOISE))
        axes, roots, _ = np.linalg.svd(factor, full_matrices=False)
        # Filled values lie on the components, so only those that were seen show the noise.
        left = (np.sum(square - shift**2) - np.sum(roots**2)) / max(present * features - count, present / 2)
        noise = max(left / (1 - count / (samples + 1)), _LEAST_NOISE)
        damping = noise / np.maximum(roots**2 - noise, 1e-6 * noise)
        model = _Model(model.mean + shift * model.spread, model.spread, axes, damping)
        moved = np.square(factor.T @ factor).sum() + np.square(before.T @ before).sum()
        if moved - 2 * np.square(factor.T @ before).sum() < (_SETTLED * features) ** 2:
            break
        before = factor
    return model


def _seen_sums(values: Any, ranges: list[slice]) -> Array:
    sums = np.zeros((3, values.shape[1]))
    for rows in ranges:
        block = np.asarray(values[rows], np.float64)
        seen = ~np.isnan(block)
        check_finite(block := np.where(seen, block, 0), rows.start)
        sums += [seen.sum(axis=0), block.sum(axis=0), np.square(block).sum(axis=0)]
    return sums


def _filled_sums(values: Any, ranges: list[slice], model: _Model) -> Array:
    """By feature: Σ x, Σ x², and Σ x xᵀ times the axes."""
    sums = np.zeros((values.shape[1], model.axes.shape[1] + 2))
    for rows in ranges:
        block = model.standardised(np.asarray(values[rows]))
        sums += np.column_stack([block.sum(axis=0), np.square(block).sum(axis=0), block.T @ (block @ model.axes)])
    return sums
