"""Sample weights from their logarithms or from a bias."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.biases import umbrella
from dmapdist.inputs.biases.coverage import require_one_ensemble
from dmapdist.inputs.formats.request import Opened
from dmapdist.inputs.matching import listed
from dmapdist.inputs.points import Points
from dmapdist.inputs.views import in_steps, map_rows

OPTIONS = umbrella.OPTIONS
"""Arguments that go with ``kt``."""


def unbiased(runs: list[Opened], kt: float, options: Mapping[str, Any]) -> list[Points]:
    """Each source with the weights that ``kt=`` gives it.

    The runs' points have the same features in the same order. Their ``weights`` hold the bias, if one is known.
    """
    if any(option.name in options for option in OPTIONS):
        return umbrella.weigh_windows(runs, kt, options)
    for run in runs:
        if run.points.weights is None:
            found = f" The input has: {listed(run.biases)}." if run.biases else ""
            raise SettingsError(f"Name the bias that kt= (--kt) undoes, with bias= (--bias).{found}")
    parts = [from_bias(run.points, kt) for run in runs]
    if len(parts) > 1:
        require_one_ensemble(parts)
    return parts


def from_logarithms(points: Points, divisor: float = 1.0) -> Points:
    """exp(weights / divisor), scaled so that the largest is 1, since the plain exponential may overflow."""
    largest = np.max([block.astype(np.float64).max(initial=-np.inf) for block in in_steps(points.weights)])
    if not np.isfinite(largest):
        raise InputError(f"Log-weights and biases must be finite or -inf, and the largest here is {largest}.")
    return replace(points, weights=map_rows(points.weights, partial(_exponential, float(largest), divisor)))


def from_bias(points: Points, kt: float) -> Points:
    """One biased run's weights exp(bias/kT), scaled to sum to its effective sample size.

    A bias is known only up to a constant for each run, so runs that are pooled must each be normalised.
    """
    weights = from_logarithms(points, kt).weights
    total, squares = np.sum([(block.sum(), block @ block) for block in in_steps(weights)], axis=0)
    return replace(points, weights=map_rows(weights, partial(np.multiply, total / squares)))


def _exponential(largest: float, divisor: float, logarithms: Array) -> Array:
    return np.exp((logarithms.astype(np.float64) - largest) / divisor)
