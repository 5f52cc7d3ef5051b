"""How many neighbours a sample has at each ε, and the automatic choice of ε."""

from dataclasses import dataclass

import numpy as np

from dmapdist.arrays import Array
from dmapdist.kernels.distances import BINS_PER_OCTAVE, distance_histograms, squared_distances
from dmapdist.kernels.tiling import wrap
from dmapdist.pipeline.survey import Survey

_OCTAVES = np.arange(-70 * BINS_PER_OCTAVE, 30 * BINS_PER_OCTAVE) / BINS_PER_OCTAVE


@dataclass(frozen=True)
class Profile:
    """Histograms of the squared distances from typical samples to the others."""

    squared: Array
    """The bins' centres."""
    mass: Array
    """(probe, bin): the share of all weight."""
    counts: Array
    """(bin,): the mean share of all samples."""
    effective_count: float

    def neighbours(self, epsilon: float) -> Array:
        """For each probe, the kernel's weighted sum over other points, counted in effective samples."""
        return self.effective_count * self.mass @ np.exp(-self.squared / (2 * epsilon))

    def dimension(self, epsilon: float) -> float:
        """Twice the slope of log neighbours against log ε, for the typical probe."""
        exponents = self.squared / (2 * epsilon)
        sums = self.mass @ np.exp(-exponents)
        return float(np.median(2 * self.mass @ (exponents * np.exp(-exponents)) / np.maximum(sums, 1e-300)))

    def share_within(self, distance: float) -> float:
        """The share of all pairs of samples that are this close."""
        return float(1 - self.counts[self.squared > distance**2].sum())

    def distance_holding(self, share: float) -> float:
        """The inverse of ``share_within``."""
        beyond = np.cumsum(self.counts[::-1])[::-1]
        return float(np.sqrt(self.squared[max(int(np.sum(beyond > 1 - share)) - 1, 0)]))


def measure_profile(survey: Survey, period: Array) -> Profile:
    # Enough references that a probe sees dozens at the widths in question.
    sample = survey.sample.take(slice(int(max(4096, 32 * np.sqrt(survey.count)))))
    probes, points = wrap(survey.probes().points, period), wrap(sample.points, period)
    rough = squared_distances(probes[:32], points[:512], period)
    unit = float(np.median(rough[rough > 0]))
    shares = np.stack([sample.weights / sample.weights.sum(), sample.counts / sample.counts.sum()])
    mass, counts = distance_histograms(probes, points, shares, period, unit * 2 ** _OCTAVES[0], len(_OCTAVES))
    used = counts > 0
    squared = unit * 2 ** (_OCTAVES[used] + 0.5 / BINS_PER_OCTAVE)
    return Profile(squared, mass[:, used], counts[used] / len(probes), survey.effective_count)


def choose_epsilon(profile: Profile) -> float:
    """The ε at which a typical sample has about M^(2/(2+d)) neighbours, d being the dimension seen there.

    That balances the bias of order ε against the error from a finite number of neighbours.
    """
    low, high = np.log(profile.squared[[0, -1]] * [1e-2, 4])
    for _ in range(24):
        middle = (low + high) / 2
        epsilon = np.exp(middle)
        dimension = np.clip(profile.dimension(epsilon), 1, 4)
        wanted = max(profile.effective_count ** (2 / (2 + dimension)), min(8, profile.effective_count / 8))
        low, high = (middle, high) if np.median(profile.neighbours(epsilon)) < wanted else (low, middle)
    return float(np.exp(high))
