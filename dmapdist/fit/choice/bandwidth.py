"""How many neighbours a sample has at each ε, and the automatic choice of ε."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.choice import bridges
from dmapdist.fit.survey import Survey
from dmapdist.native.distances import BINS_PER_OCTAVE, distance_histograms, squared_distances
from dmapdist.native.periodic import wrap

_OCTAVES = np.arange(-70 * BINS_PER_OCTAVE, 30 * BINS_PER_OCTAVE) / BINS_PER_OCTAVE
# The bulk is connected when all but this share of samples have this many neighbours.
_SPARSE_SHARE, _FEW_NEIGHBOURS = 0.02, 0.5
_MOST_WIDENING = 4
_TAIL_PROBES = 4096
# A direction counts as a feature if the samples' spread along it is this share of √ε.
_SEEN_SPREAD, _SPREAD_ROWS = 0.03, 64
# No width is taken at which the typical sample has fewer neighbours, in all the data or in the subsample.
_FEWEST_NEIGHBOURS, _FEWEST_IN_SUBSAMPLE = 5, 2
_SUBSAMPLE_SHARE, _SUBSAMPLE_SIZES = 0.1, (2000, 4096)
# A trial mode is bridged where its rate is this many times its least. The width is then narrowed to the second.
_BRIDGED, _UNBRIDGED = 1.4, 1.15
# The modes fit the subsample's chance gaps too, which lowers their rates by about this over its neighbour count.
_DOUBT = 2
# On a curve one chance gap cuts the chain, so a collapse must be this much deeper, and seen by this share of samples.
_CURVE_DIMENSION, _DOUBT_ON_A_CURVE, _WITNESSES = 1.4, 3, 0.04
# Rates below this share of a smooth mode's are as good as zero.
_NEGLIGIBLE_RATE = 0.01
# No width serves if even the narrowest gives the slowest mode this gap, and this many times its gap in the graph.
# Less is asked where narrowing has changed nothing.
_LEAKY_GAP, _LEAKY_RATIO = 0.05, 7
_LEAKY_IF_NARROWING_HELPS = 2
# Nor does a width at which the graph's slowest mode is no slower than one with this many times its gap there.
_CLEARLY_FASTER, _SEPARATE_GAP = 1.7, 1e-6


class Width(NamedTuple):
    epsilon: float
    reason: str
    always_bridges: bool = False
    """Every width that connects the samples also joins what their neighbours keep apart."""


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


def balanced_width(profile: Profile, n_modes: int) -> tuple[float, float]:
    """The ε at which a typical sample has about 1.3 × 2^(d−1) × M^(2/(2+d)) neighbours.

    The power balances a bias of order ε against the error from a finite number of neighbours, for the
    dimension d seen at that ε. The constants come from sweeps on known spectra (``benchmarks/defaults.py``).
    Also returns the narrowest ε that connects the samples.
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
    some = profile.points[:_SPREAD_ROWS]
    spreads = np.linalg.svd(some - some.mean(axis=0), compute_uv=False) / np.sqrt(len(some))
    features = np.maximum((spreads[:, None] > _SEEN_SPREAD * np.sqrt(ladder)).sum(axis=0), 1)
    flatness = 1 + 1.2 * np.clip((dimensions - features + 0.7) / 0.4, 0, 1)
    wanted = cluster * np.minimum(flatness * 1.3 * 2 ** (d - 1) * count ** (-d / (2 + d)), 0.25)
    # By Weyl's law about 2/share modes have μ above 0.1. And the typical sample needs a neighbour or two.
    wanted = np.maximum(np.minimum(wanted, 2 / n_modes), min(1.5 / profile.distinct_count, cluster / 4))
    balanced = _crossing(ladder, shares / wanted)
    connected = _crossing(ladder, np.quantile(sums, _SPARSE_SHARE, axis=0) * profile.distinct_count / _FEW_NEIGHBOURS)
    epsilon = float(np.clip(connected, balanced, _MOST_WIDENING * balanced))
    return epsilon, max(connected, _crossing(ladder, shares * profile.effective_count / _FEWEST_NEIGHBOURS))


def unbridged_width(profile: Profile, balanced: float, narrowest: float, rows: Array | None) -> Width:
    """The widest ε between these two that bridges nothing, by the evidence of ``bridges.py``."""
    plain = Width(balanced, f"balances bias against noise in {profile.dimension(balanced):.1f} dimensions")
    points = profile.points[: int(np.clip(_SUBSAMPLE_SHARE * profile.distinct_count, *_SUBSAMPLE_SIZES))]
    ladder = balanced * 2 ** -np.arange(0, 16, 0.5)
    seen = len(points) * np.median(profile.mass @ np.exp(-profile.squared[:, None] / (2 * ladder)), axis=0)
    ladder = ladder[(seen >= _FEWEST_IN_SUBSAMPLE) & (ladder >= min(narrowest, balanced))]
    rows = None if rows is None else rows[: len(points)]
    if not len(ladder) or not (modes := bridges.find_trial_modes(points, profile.period, balanced, rows)):
        return plain
    measured = cache(lambda rung: modes.gaussian_gaps(ladder[rung] / balanced))
    dimensions, every = np.array([profile.dimension(epsilon) for epsilon in ladder]), list(range(len(ladder)))
    on_curve = dimensions[:, None] < _CURVE_DIMENSION
    smooth_gap = max(measured(0)[0][-1], min(profile.last_gap(balanced, bridges.MODES), 1))
    floor = _NEGLIGIBLE_RATE * smooth_gap / balanced

    def excesses(rungs: list[int], sceptical: bool = False) -> Array:
        """At each rung, the most by which a mode's rate exceeds its least."""
        gaps, witnesses = np.array([measured(rung) for rung in rungs]).transpose(1, 0, 2)
        rates = gaps / ladder[rungs, None]
        believed = rates * (1 + _DOUBT / seen[rungs, None])
        if sceptical:
            believed *= np.where(on_curve[rungs], _DOUBT_ON_A_CURVE, 1)
            believed[np.logical_or.accumulate(on_curve[rungs] & (witnesses < _WITNESSES))] = np.inf
        return ((rates + floor) / (believed.min(axis=0) + floor)).max(axis=1)

    wider = (seen[every[-1]] / bridges.NEIGHBOURS) ** (2 / max(dimensions[-1], 1))
    leak = 0.0 if on_curve[-1] else measured(every[-1])[0][0] / max(_LEAKY_GAP, _LEAKY_RATIO * wider * modes.gaps[0])
    # Two octaves apart at first: most data has no bridge, and needs no more.
    if excesses([*every[::4], every[-1]])[0] <= _BRIDGED or excesses(every, sceptical=True)[0] <= _BRIDGED:
        return plain._replace(always_bridges=bool(leak > 1))
    found = excesses(every)
    chosen = int(np.argmax(found <= _UNBRIDGED * max(found.min(), 1)))
    gaps, faster = measured(chosen)[0], modes.gaps > _CLEARLY_FASTER * modes.gaps[0] + _SEPARATE_GAP
    overtaken = gaps[0] > gaps[faster].min(initial=np.inf) / _UNBRIDGED
    reason = f"a width of {balanced:.3g} would bridge what the samples' neighbours keep apart"
    return Width(float(ladder[chosen]), reason, bool(overtaken or leak > _LEAKY_IF_NARROWING_HELPS))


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
