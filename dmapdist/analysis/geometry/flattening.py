"""Few Euclidean coordinates, in which nearby samples are as far apart as the fit saw them."""

from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array

_POWER_STEPS = 3


class Flattening(NamedTuple):
    """Each periodic feature becomes a circle of its own length. Of many features, the leading axes are kept."""

    period: Array
    centre: Array
    axes: Array | None

    @classmethod
    def of(cls, points: Array, period: Array, most: int) -> "Flattening":
        flat = _on_circles(points, period)
        centre = flat.mean(axis=0)
        if flat.shape[1] <= most:
            return cls(period, centre, None)
        flat, axes = flat - centre, np.random.default_rng(0).normal(size=(flat.shape[1], most))
        for _ in range(_POWER_STEPS):
            axes = np.linalg.qr(flat.T @ (flat @ axes))[0]
        return cls(period, centre, axes)

    def __call__(self, points: Array) -> Array:
        flat = _on_circles(points, self.period) - self.centre
        return flat if self.axes is None else flat @ self.axes


def _on_circles(points: Array, period: Array) -> Array:
    if not (periodic := period > 0).any():
        return points
    radii = period[periodic] / (2 * np.pi)
    angles = points[:, periodic] / radii
    return np.hstack([points[:, ~periodic], radii * np.cos(angles), radii * np.sin(angles)])
