"""Predictors of one lead, and the mixture of them that does best on held-out blocks of time.

There are three kinds: powers of the shift matrix, ridge regressions on the coordinates and the first modes, and
averages over analogs. Each column of the observable gets its own mixture, whose shares are positive and sum to 1.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from dmapdist.analysis.dynamics.forecasts.library import Library, Starts
from dmapdist.analysis.dynamics.shift import with_constant
from dmapdist.arrays import Array

# On the coordinates, as shares of their mean variance. The last leaves only the modes.
_RIDGES = (1e-7, 1e-3, 1e-2, 1e-1, 1.0, 1e7)
# On the modes, in samples. Held-out states may hardly show a mode in which a new one is large.
_MODE_RIDGE = 3.0
# A candidate must save the squared errors of this many outcomes, or chance explains its gain.
_EVIDENCE = 8.0
_JUDGED_BINS = 8
_MIXING_ROUNDS = 8
# A lead that fewer of the states reach within their own trajectory is learnt from continued paths as well.
_LEAST_REACHED = 0.25
_VALUES_AT_ONCE = 2**22


class Mixture(NamedTuple):
    coefficients: Array
    """(feature, column)."""
    shares: Array
    """(average, column), of the analogs."""

    def __call__(self, starts: Starts, later: Array) -> Array:
        return starts.features @ self.coefficients + _over_analogs(starts, self.shares, later)


class Regressions:
    """Least squares on the first columns of some features, without each fold and then with all."""

    def __init__(self, features: Array, folds: list[slice], penalties: list[Array], sizes: list[int]) -> None:
        self._features, self._folds = features, folds
        self._kept = np.arange(features.shape[1])[:, None] < sizes
        grams = self._without_folds(features)
        self._factors = [[cholesky(gram + np.diag(ridge), check_finite=False) for ridge in penalties] for gram in grams]

    def __call__(self, targets: Array) -> Array:
        """(fold, feature, candidate, column). One Cholesky factor serves every size."""
        found = []
        for factors, products in zip(self._factors, self._without_folds(targets), strict=True):
            for factor in factors:
                half = solve_triangular(factor, products, "T", check_finite=False)[:, None] * self._kept[:, :, None]
                found.append(solve_triangular(factor, half.reshape(len(half), -1), check_finite=False))
        by_fold = np.reshape(found, (len(self._factors), -1, len(self._kept), found[0].shape[1]))
        return by_fold.swapaxes(1, 2).reshape(len(by_fold), len(self._kept), -1, targets.shape[1])

    def _without_folds(self, targets: Array) -> Array:
        own = np.array([self._features[fold].T @ targets[fold] for fold in self._folds])
        return own.sum(axis=0) - np.concatenate([own, np.zeros_like(own[:1])])


def project_on_modes(library: Library, values: Array) -> Array:
    """(fold, 1 + mode, column), for the shift matrices to advance."""
    basis = with_constant(library.lookup.modes)
    ridge = np.r_[1e-9, np.full(basis.shape[1] - 1, _MODE_RIDGE)]
    return Regressions(basis, library.folds, [ridge], [basis.shape[1]])(values)[:, :, 0]


class Lead:
    def __init__(self, library: Library, lead: int) -> None:
        self._library, features = library, library.held_out.features
        reached = library.room >= lead
        self.judged = reached if reached.mean() >= _LEAST_REACHED else np.ones_like(reached)
        """The states whose outcomes count."""
        # Continued paths share their stretches, so they are far fewer than they seem.
        self.chance = _EVIDENCE / max(reached.sum(), len(reached) / 20)
        """The share of the squared error that a candidate may save by luck."""
        axes, modes = library.lookup.states.shape[1], library.lookup.modes.shape[1]
        self._modal = np.r_[0, 1 + axes : 1 + axes + modes]
        size = np.square(features[:, 1 : 1 + axes]).sum() / axes + 1e-200
        penalties = [np.r_[1e-9, np.full(axes, ridge * size), np.full(modes, _MODE_RIDGE)] for ridge in _RIDGES]
        counts = sorted({0, *(min(2**power, modes) for power in range(1, modes.bit_length() + 1))})
        self._regress = Regressions(
            features * self.judged[:, None], library.folds, penalties, [1 + axes + count for count in counts]
        )
        self._step = max(_VALUES_AT_ONCE // (len(features) * len(_RIDGES) * len(counts)), 1)

    def mix(self, later: Array, shifted: Array) -> tuple[Mixture, Array]:
        """The best mixture for each column, and its held-out forecasts."""
        parts = []
        for columns in self._batches(later):
            coefficients = self._coefficients(later[:, columns], shifted[:, :, columns])
            forecasts = self._held_out(coefficients, later[:, columns])
            shares = _steady_shares(self._error_products(forecasts, later[:, columns]), self.chance)
            parts.append((*self._mixed(coefficients[-1], shares), np.einsum("bic,bc->ib", forecasts, shares)))
        coefficients, analog_shares, held_out = map(np.hstack, zip(*parts, strict=True))
        return Mixture(coefficients, analog_shares), held_out

    def mix_together(self, later: Array, shifted: Array, rival: Array) -> tuple[Mixture, float]:
        """One mixture for all columns, and the share in it of a rival's held-out forecasts."""
        some = np.unique(
            np.searchsorted(later.sum(axis=0).cumsum(), (np.arange(_JUDGED_BINS) + 0.5) / _JUDGED_BINS * later.sum())
        )
        forecasts = self._held_out(self._coefficients(later[:, some], shifted[:, :, some]), later[:, some])
        products = self._error_products(np.dstack([rival[:, some].T, forecasts]), later[:, some])
        shares = _steady_shares(products.sum(axis=1, keepdims=True), self.chance).repeat(later.shape[1], axis=0)
        parts = [self._coefficients(later[:, part], shifted[:, :, part])[-1] for part in self._batches(later)]
        return self._mixed(np.dstack(parts), shares[:, 1:]), float(shares[0, 0])

    def _batches(self, later: Array) -> list[slice]:
        return [slice(first, first + self._step) for first in range(0, later.shape[1], self._step)]

    def _coefficients(self, later: Array, shifted: Array) -> Array:
        """(fold, feature, candidate, column), of the shift matrix and then the regressions."""
        coefficients = np.pad(self._regress(later), ((0, 0), (0, 0), (1, 0), (0, 0)))
        coefficients[:, self._modal, 0] = shifted
        return coefficients

    def _held_out(self, coefficients: Array, later: Array) -> Array:
        """(column, state, candidate), with the analogs' averages last."""
        starts = self._library.held_out
        linear = coefficients.shape[2]
        forecasts = np.empty((later.shape[1], len(later), linear + len(starts.analogs.averages)))
        for fold, own in zip(self._library.folds, coefficients, strict=False):
            forecasts[:, fold, :linear] = starts.features[fold] @ np.ascontiguousarray(own.transpose(2, 0, 1))
        for number, average in enumerate(starts.analogs.averages, linear):
            forecasts[:, :, number] = (average @ later).T
        return forecasts

    def _error_products(self, forecasts: Array, later: Array) -> Array:
        """(fold, column, candidate, candidate)."""
        errors = forecasts - later.T[:, :, None]
        errors[:, ~self.judged] = 0
        return np.array([errors[:, fold].transpose(0, 2, 1) @ errors[:, fold] for fold in self._library.folds])

    @staticmethod
    def _mixed(coefficients: Array, shares: Array) -> Mixture:
        linear = coefficients.shape[1]
        return Mixture(np.einsum("fcb,bc->fb", coefficients, shares[:, :linear]), shares[:, linear:].T)


def _over_analogs(starts: Starts, shares: Array, later: Array) -> Array:
    pairs = zip(starts.analogs.averages, shares, strict=True)
    return np.asarray(sum(share * (average @ later) for average, share in pairs if share.any()))


def _steady_shares(by_fold: Array, chance: float) -> Array:
    """The mean of the best shares for each run of half the folds. A short record cannot pick a single winner."""
    runs = (np.arange(len(by_fold))[:, None] - np.arange(len(by_fold))) % len(by_fold) < len(by_fold) / 2
    halves = np.tensordot(runs, by_fold, 1)
    return _best_shares(halves.reshape(-1, *halves.shape[2:]), 2 * chance).reshape(halves.shape[:3]).mean(axis=0)


def _best_shares(products: Array, chance: float) -> Array:
    """(column, candidate). From the best candidate, a few steps towards whichever lowers the squared error most.

    Gains below the share ``chance`` are ignored, which favours the first candidate, the one with the least noise.
    """
    columns, own = np.arange(len(products)), np.einsum("bcc->bc", products)
    shares = np.eye(products.shape[1])[np.where(own.min(axis=1) < own[:, 0] * (1 - chance), own.argmin(axis=1), 0)]
    for _ in range(_MIXING_ROUNDS):
        across = np.einsum("bcd,bd->bc", products, shares)
        now = np.einsum("bc,bc->b", across, shares)[:, None]
        slopes, curvatures = now - across, now - 2 * across + own
        steps = np.divide(slopes, curvatures, out=np.zeros_like(own), where=curvatures > 1e-9 * own).clip(0, 1)
        gains = steps * (2 * slopes - steps * curvatures)
        best, steps = gains.argmax(axis=1), steps * (gains > chance * now)
        shares *= 1 - steps[columns, best, None]
        shares[columns, best] += steps[columns, best]
    return shares
