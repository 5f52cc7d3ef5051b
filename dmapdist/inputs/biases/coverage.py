"""Whether biased runs cover one ensemble, as they must if each is to be reweighted on its own."""

import numpy as np

from dmapdist.arrays import Array, check_finite
from dmapdist.errors import InputError
from dmapdist.inputs.points import Points
from dmapdist.inputs.views import steps

_BINS = 32
_SAMPLED_ROWS = 2**13
_MOST_FEATURES = 64
_MOST_MISSED = 0.1
"""Pooling misplaces about the share of the ensemble that a run misses. Runs that differ in a rare state pass."""


def require_one_ensemble(runs: list[Points]) -> None:
    """Refuse if, along some feature, much of the weight lies where a typical run never went."""
    features = np.unique(np.linspace(0, runs[0].features - 1, _MOST_FEATURES).astype(int))
    shares = np.array([run.count for run in runs]) / sum(run.count for run in runs)
    values, weights = zip(*(_sample(run, features) for run in runs), strict=True)
    pooled = np.concatenate([own * share / (own.sum() or 1) for own, share in zip(weights, shares, strict=True)])
    for column, feature in enumerate(features):
        along = np.concatenate([own[:, column] for own in values])
        edges = np.quantile(along, np.arange(1, _BINS) / _BINS, weights=pooled, method="inverted_cdf")
        masses = np.bincount(np.searchsorted(edges, along), pooled, _BINS)
        missed = np.empty(len(runs))
        for number, own in enumerate(values):
            empty = np.bincount(np.searchsorted(edges, own[:, column]), minlength=_BINS) == 0
            # A run of few rows leaves some bins empty by chance.
            missed[number] = masses @ (empty - (1 - masses) ** len(own))
        if shares @ missed > _MOST_MISSED:
            names = runs[0].recipe.names
            raise InputError(
                f"The runs do not cover the same ensemble: along feature {feature if names is None else names[feature]}"
                f", input {missed.argmax()} never goes where {missed.max():.0%} of the weight lies. So their biases "
                "cannot say how much each counts. For umbrella windows, give centers= and kappa= (--centers, "
                "--kappa). For walkers or parts of a run that share one bias, give log_weights=, the bias over kT."
            )


def _sample(run: Points, features: Array) -> tuple[Array, Array]:
    stride, values, weights = -(-run.count // _SAMPLED_ROWS), [], []
    for rows in steps(run.values.shape):
        block, kept = np.asarray(run.values[rows]), slice(-rows.start % stride, None, stride)
        check_finite(block, rows.start)
        values.append(block[kept, features])
        weights.append(np.asarray(run.weights[rows], np.float64)[kept])
    return np.concatenate(values), np.concatenate(weights)
