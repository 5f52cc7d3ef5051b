"""The Gaussian kernel exp(−‖r‖²/2ε), summed over periodic images."""

import math
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array


class Gaussian(NamedTuple):
    """The kernel, and how exactly to evaluate it."""

    epsilon: float
    period: Array
    """One per feature; 0 on an open axis."""
    floor: float = 1e-18
    """Entries below this may be dropped."""
    precision: float = 1e-13
    """The relative error allowed in an entry."""

    @property
    def dtype(self) -> type[np.floating]:
        return np.float32 if self.precision >= 1e-6 and self.floor >= 1e-28 else np.float64

    @property
    def images(self) -> Array:
        """Per axis, how many images past the nearest matter."""
        period = np.where(self.period > 0, self.period, np.inf)
        reach = math.sqrt(-2 * self.epsilon * math.log(self.floor))
        return np.floor(2 * reach / period).astype(np.int64)

    @property
    def reach(self) -> float:
        """The distance past which an entry, with all its images, is below the floor."""
        return math.sqrt(2 * self.epsilon * (np.log1p(self.images).sum() - math.log(self.floor)))

    @property
    def diagonal(self) -> float:
        """The kernel at distance 0, which periodic images raise above 1."""
        total = 1.0
        for period, images in zip(self.period[self.period > 0], self.images[self.period > 0], strict=True):
            shifts = period * (np.arange(images + 1) - images // 2)
            total *= np.exp(-(shifts**2) / (2 * self.epsilon)).sum()
        return float(total)
