"""How many neighbours a sample has at each ε, and the automatic choice of ε."""

import math
from dataclasses import dataclass

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.choice.folds import first_fold
from dmapdist.fit.survey import Survey
from dmapdist.native.distances import BINS_PER_OCTAVE, distance_histograms, squared_distances
from dmapdist.native.periodic import wrap

_OCTAVES = np.arange(-70 * BINS_PER_OCTAVE, 30 * BINS_PER_OCTAVE) / BINS_PER_OCTAVE
# The bulk is connected when all but this share of samples have this many neighbours.
_SPARSE_SHARE, _FEW_NEIGHBOURS = 0.02, 0.5
_MOST_WIDENING = 4
_TAIL_PROBES = 4096
# How far ε stays below a fold, as long as the typical sample keeps this many neighbours.
_FOLD_MARGIN, _NEIGHBOURS_WITHIN_A_FOLD = 5.0, 5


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
    distinct_count: float
    points: Array
    """The wrapped samples that the probes were compared with."""
    period: Array

    def neighbours(self, epsilon: float) -> Array:
        """For each probe, the kernel's weighted sum over other points, counted in effective samples."""
        return self.effective_count * self.mass @ np.exp(-self.squared / (2 * epsilon))

    def dimension(self, epsilon: float) -> float:
        """Twice the slope of log neighbours against log ε, for the typical probe."""
        exponents = self.squared / (2 * epsilon)
        sums = self.mass @ np.exp(-exponents)
        return float(np.median(2 * self.mass @ (exponents * np.exp(-exponents)) / np.maximum(sums, 1e-300)))

    def last_gap(self, epsilon: float, n_modes: int) -> float:
        """By Weyl's law, about the least that 1 − μ of the last mode can be, unless there are clusters."""
        share = float(np.median(self.neighbours(epsilon))) / self.effective_count
        return (n_modes * share) ** (2 / max(self.dimension(epsilon), 1))

    def share_within(self, distance: float) -> float:
        """The share of all pairs of samples that are this close."""
        return float(1 - self.counts[self.squared > distance**2].sum())

    def distance_holding(self, share: float) -> float:
        """The inverse of ``share_within``."""
        beyond = np.cumsum(self.counts[::-1])[::-1]
        return float(np.sqrt(self.squared[max(int(np.sum(beyond > 1 - share)) - 1, 0)]))


def measure_profile(survey: Survey, period: Array, for_epsilon: bool) -> Profile:
    # To choose ε, a probe must see dozens of references at the widths in question. Costs need fewer.
    sample = survey.sample.take(slice(int(max(4096, (32 if for_epsilon else 6) * np.sqrt(survey.count)))))
    probes, points = wrap(survey.probes().points, period), wrap(sample.points, period)
    rough = squared_distances(probes[:32], points[:512], period)
    unit = float(np.median(rough[rough > 0]))
    shares = np.stack([sample.weights / sample.weights.sum(), sample.counts / sample.counts.sum()])
    mass, counts = distance_histograms(probes, points, shares, period, unit * 2 ** _OCTAVES[0], len(_OCTAVES))
    used = counts > 0
    squared = unit * 2 ** (_OCTAVES[used] + 0.5 / BINS_PER_OCTAVE)
    return Profile(
        squared,
        mass[:, used],
        counts[used] / len(probes),
        survey.effective_count,
        survey.repetition()[0],
        points,
        period,
    )


def choose_epsilon(profile: Profile, n_modes: int, features: int) -> float:
    """The ε at which a typical sample has about 1.3 × 2^(d−1) × M^(2/(2+d)) neighbours.

    The power balances a bias of order ε against the error from a finite number of neighbours, for the
    dimension d seen at that ε. The constants come from sweeps on known spectra (``benchmarks/defaults.py``).
    It is narrowed where it would bridge a fold.
    """
    ladder = 2 ** np.arange(np.log2(profile.squared[0]) - 5, np.log2(profile.squared[-1]) + 2, 1 / 4)
    exponents = profile.squared[:, None] / (2 * ladder)
    sums, moments = profile.mass @ np.exp(-exponents), profile.mass @ (exponents * np.exp(-exponents))
    shares, dimensions = np.median(sums, axis=0), np.median(2 * moments / np.maximum(sums, 1e-300), axis=0)

    # Where the count levels off, a sample sees its whole cluster, and that cluster's size is the M to use.
    level = (dimensions < 0.2) & (shares * profile.distinct_count > 5)
    cluster = shares[level.argmax()] if level.any() else 1.0
    count, d = cluster * profile.effective_count, np.clip(dimensions, 1, 4)
    # Data that fills its space has no curvature, and so less bias.
    flatness = 1 + 1.2 * np.clip((dimensions - features + 0.7) / 0.4, 0, 1)
    wanted = cluster * np.minimum(flatness * 1.3 * 2 ** (d - 1) * count ** (-d / (2 + d)), 0.25)
    # By Weyl's law about 2/share modes have μ above 0.1. And the typical sample needs a neighbour or two.
    wanted = np.maximum(np.minimum(wanted, 2 / n_modes), min(1.5 / profile.distinct_count, cluster / 4))
    balanced = _crossing(ladder, shares / wanted)
    connected = _crossing(ladder, np.quantile(sums, _SPARSE_SHARE, axis=0) * profile.distinct_count / _FEW_NEIGHBOURS)
    epsilon = float(np.clip(connected, balanced, _MOST_WIDENING * balanced))
    narrowest = max(1.5 * connected, _crossing(ladder, shares * profile.effective_count / _NEIGHBOURS_WITHIN_A_FOLD))
    if narrowest >= epsilon:
        return epsilon
    # With fewer neighbours, a sheet may be only a trajectory's next few frames.
    usable = (shares * len(profile.points) >= 3) & (shares * profile.effective_count * dimensions >= 24)
    fold = first_fold(profile.points, profile.period, ladder, dimensions, usable & (ladder < _FOLD_MARGIN * epsilon))
    return min(epsilon, max(fold / _FOLD_MARGIN, narrowest))


def leaves_bulk_apart(profile: Profile, epsilon: float) -> bool:
    sparse = np.quantile(profile.neighbours(epsilon), _SPARSE_SHARE) * profile.distinct_count / profile.effective_count
    return bool(sparse < _FEW_NEIGHBOURS / 2)


def lonely_share(profile: Profile, epsilon: float) -> float:
    """The share of samples that expect less than half a neighbour, by the density in a subsample."""
    points, dimension = profile.points[:_TAIL_PROBES], max(profile.dimension(epsilon), 1)
    # Such a sample has fewer than three others of the subsample this close.
    scaled_up = 3 * profile.distinct_count / len(points) * math.gamma(dimension / 2 + 1)
    limit = 2 * epsilon * (scaled_up / _FEW_NEIGHBOURS) ** (2 / dimension)
    lonely, counts = points, np.zeros(len(points))
    for some in np.array_split(points, -(-len(points) // 256)):
        counts += (squared_distances(lonely, some, profile.period) <= limit).sum(axis=1)
        lonely, counts = lonely[counts <= 3], counts[counts <= 3]
    return len(lonely) / len(points)


def _crossing(ladder: Array, ratios: Array) -> float:
    """Where the ratio first reaches 1."""
    if not (ratios >= 1).any():
        return float(ladder[-1])
    above = max(int(np.argmax(ratios >= 1)), 1)
    pair = slice(above - 1, above + 1)
    return float(np.exp(np.interp(0, np.log(np.maximum(ratios[pair], 1e-300)), np.log(ladder[pair]))))
