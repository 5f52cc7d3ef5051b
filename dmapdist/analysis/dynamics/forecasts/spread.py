"""A forecast's standard deviation, from the squared errors that its analogs' held-out forecasts had."""

from typing import NamedTuple

import numpy as np

from dmapdist.analysis.dynamics.forecasts.library import Library, Starts
from dmapdist.analysis.dynamics.forecasts.predictors import Lead
from dmapdist.arrays import Array

_FITTING_ROUNDS = 20
# Two standard deviations must hold between these shares of the held-out outcomes.
_COVERAGE = (0.95, 0.96)
# Climates drift, so they must also hold the first share in every block of time, unless that takes the second overall.
_BLOCK_COVERAGE = (0.93, 0.97)
# A start's noise shows only across the data's plane, where it may be small by chance, and it does its harm along it.
_HIDDEN_NOISE = 27.0
# Less noise than this share of the analogs' variance does not show at all.
_UNSEEN_NOISE = 0.03


class Spread(NamedTuple):
    squares: Array
    """(past state, column): the held-out errors, squared."""
    smoothed: Array
    shares: Array
    """(term, column)."""

    @classmethod
    def fit(cls, library: Library, lead: Lead, later: Array, mean: Array) -> "Spread":
        """Positive shares of the terms, by the Gaussian likelihood, then scaled if they miss the coverage."""
        starts, judged, squares = library.held_out, lead.judged, np.square(later - mean)
        squares[~judged] = squares[judged].mean(axis=0)
        # A column that is known exactly still needs something to divide by.
        squares += 1e-24 * later.var(axis=0) + 1e-100
        spread = cls(squares, starts.analogs.mean(64) @ squares, np.empty(0))
        terms = spread._terms(starts, later, mean)
        # A state is an analog of its own analogs, and must not be judged by its own error.
        terms[1] = np.maximum(terms[1] - library.returning * squares, 1e-9 * terms[1])
        terms, wanted = terms[:, judged], squares[judged]
        shares = wanted.mean(axis=0) / terms.mean(axis=1) / len(terms)
        for _ in range(_FITTING_ROUNDS):
            inverse = 1 / np.einsum("tib,tb->ib", terms, shares)
            shares *= np.einsum("tib,ib->tb", terms, wanted * inverse * inverse) / np.einsum(
                "tib,ib->tb", terms, inverse
            )
        local, overall = np.einsum("tib,tb->ib", terms, shares), wanted.mean(axis=0)
        alike = np.mean(np.log(overall / local) + 1 - wanted / local, axis=0) < lead.chance
        shares = np.where(alike, np.eye(len(terms), 1), shares)
        ratios = wanted / np.einsum("tib,tb->ib", terms, shares) / 4
        floor = _UNSEEN_NOISE * _about(starts, 16, later, mean)[judged]
        ratios = np.where(wanted < 4 * floor, np.minimum(ratios, 1 / 4), ratios)
        blocks = np.split(ratios, [np.count_nonzero(judged[: fold.stop]) for fold in library.folds[:-1]])
        worst = np.max([np.quantile(block, _BLOCK_COVERAGE[0], axis=0) for block in blocks if len(block)], axis=0)
        least, most, widest = np.quantile(ratios, (*_COVERAGE, _BLOCK_COVERAGE[1]), axis=0)
        return spread._replace(shares=shares * np.maximum(np.clip(1, least, most), np.minimum(worst, widest)))

    def __call__(self, starts: Starts, later: Array, mean: Array) -> Array:
        variance = np.einsum("tib,tb->ib", self._terms(starts, later, mean), self.shares)
        # Off the data, a start is as doubtful as its distance from them, and at worst it says nothing.
        scatter = _about(starts, 16, later, mean)
        variance, doubt = np.maximum(variance, _UNSEEN_NOISE * scatter), _HIDDEN_NOISE * starts.astray * scatter
        ignorance = later.var(axis=0) + np.square(mean - later.mean(axis=0))
        return np.sqrt(np.maximum(variance, np.minimum(variance + doubt, ignorance)))

    def _terms(self, starts: Starts, later: Array, mean: Array) -> Array:
        overall = np.broadcast_to(self.squares.mean(axis=0), mean.shape)
        near = [starts.analogs.mean(count) @ self.squares for count in (16, 64)]
        scatter = [_about(starts, count, later, mean) + 1e-9 * overall for count in (4, 16)]
        return np.array([overall, starts.analogs.mean(64) @ self.smoothed, *near, *scatter])


def _about(starts: Starts, count: int, later: Array, mean: Array) -> Array:
    """The mean square of the analogs' outcomes about the forecast."""
    average = starts.analogs.mean(count)
    shares, rows = (part.reshape(len(mean), -1).T for part in (average.data, average.indices))
    return np.asarray(
        sum(share[:, None] * np.square(later[row] - mean) for share, row in zip(shares, rows, strict=True))
    )
