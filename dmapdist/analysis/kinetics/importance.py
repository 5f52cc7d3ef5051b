"""Which of the input's features each mode follows."""

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Session, in_session
from dmapdist.reopened.subsample import draw_subsample
from dmapdist.resources import Resources

_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_VALUES = 20_000, 500, 2**24
_MOST_BINS, _SAMPLES_IN_A_BIN = 64, 20


def feature_importance(result: Result, *, client: Client = None, resources: Resources | None = None) -> xr.DataArray:
    """The share of each mode's variance that the best function of one feature explains, from 0 to 1.

    The features are the input's. After ``pca`` or ``tica`` a feature counts only as far as the kept components
    hold it. The coordinate ``rank`` is 1 for each mode's most important feature.
    """
    fitted = Fitted.of(result, resources)
    recipe = fitted.recipe
    width = max(fitted.features, recipe.width or 0, 0 if recipe.components is None else len(recipe.components), 1)
    size = int(np.clip(_MOST_VALUES // width, _FEWEST_SAMPLES, _MOST_SAMPLES))

    def work(session: Session) -> list[Array]:
        return draw_subsample(session, session.table("eigenvector"), fitted.n_modes, size, session.table("points"))

    weights, modes, points = in_session(work, fitted, client, resources)
    weights = weights / weights.sum()
    modes = modes - weights @ modes
    modes /= np.sqrt(weights @ modes**2)
    copies = [np.nan_to_num(recipe.undo(np.tile(x, recipe.delays + 1))) for x in np.hsplit(points, recipe.delays + 1)]
    # With delays, a feature counts by its most telling copy.
    shares = np.max([[_explained(weights, modes, column) for column in copy.T] for copy in copies], axis=0).T
    shares *= _kept(recipe, weights, copies[0])
    ranks = 1 + np.argsort(np.argsort(-shares, axis=1, kind="stable"), axis=1)
    labels = {name: label for name, label in fitted.input_labels.items() if len(label) == shares.shape[1]}
    if recipe.names is not None and len(recipe.names) == shares.shape[1]:
        labels = ({} if recipe.changes_features else labels) | {"feature": xr.Variable("feature", recipe.names)}
    coords = {"mode": fitted.result["mode"].variable, "rank": xr.Variable(("mode", "feature"), ranks)} | labels
    attributes = {"long_name": "share of the mode's variance that the feature explains", "units": "1"}
    return xr.DataArray(shares, coords, ("mode", "feature"), "importance", attributes)


def _explained(weights: Array, modes: Array, feature: Array) -> Array:
    """The variance of the modes' means in bins of the feature, less what chance alone would give."""
    count = int(np.clip(len(feature) // _SAMPLES_IN_A_BIN, 2, _MOST_BINS))
    bins = np.searchsorted(np.quantile(feature, np.arange(1, count) / count), feature)
    masses, squares = np.bincount(bins, weights), np.bincount(bins, weights**2)
    filled = masses > 0
    sums = np.array([np.bincount(bins, weights * mode)[filled] for mode in modes.T])
    chance = min((squares[filled] / masses[filled]).sum(), 0.5)
    return np.maximum((sums**2 / masses[filled]).sum(axis=1) - chance, 0) / (1 - chance)


def _kept(recipe: Recipe, weights: Array, rebuilt: Array) -> Array | float:
    """The share of each feature's variance that the points still hold."""
    if recipe.components is None:
        return recipe.steps[-1].learnt.get("kept_variance", 1.0) if recipe.steps else 1.0
    variances = weights @ np.square(rebuilt - weights @ rebuilt)
    whole = variances.max() if recipe.spread is None else recipe.spread**2
    return np.minimum(np.divide(variances, whole, out=np.zeros_like(variances), where=whole > 0), 1)
