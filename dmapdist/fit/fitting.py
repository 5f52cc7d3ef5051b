"""What the stages of a fit share, and what a method hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.errors import BandwidthError, DmapError, InputError
from dmapdist.fit.checkpoints import Checkpoints
from dmapdist.fit.choice.bandwidth import Profile, Width, balanced_width, measure_profile, unbridged_width
from dmapdist.fit.error_bars import ErrorBars, Summary
from dmapdist.fit.like.warm_start import WarmStart
from dmapdist.fit.settings import Settings
from dmapdist.fit.survey import Survey
from dmapdist.fit.target import Target
from dmapdist.inputs.points import Points
from dmapdist.kernels import Kernel
from dmapdist.operators.samples import Samples
from dmapdist.runtime.runner import Runner
from dmapdist.solvers.accuracy import SMALLEST_EIGENVALUE
from dmapdist.storage.scratch import Scratch


class Unaffordable(DmapError):
    """The Gaussian kernel that was chosen automatically turns out to cost too much."""


class Evidence(NamedTuple):
    """What the last pass learns from one piece."""

    exact_rows: Any = None
    sampling: Summary | None = None
    null_values: Any = None


@dataclass(frozen=True)
class Fitting:
    settings: Settings
    runner: Runner
    scratch: Scratch
    labelled: Points
    points: Points
    """Without labels, and readable by every worker."""
    survey: Survey
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    warm_start: WarmStart | None = None
    kernel: Kernel | None = None
    """Once it is chosen."""
    target: Target | None = None
    untargeted: "Fitting | None" = None
    """Once the weights are the target's: the job with those that were given."""

    @property
    def period(self) -> Array:
        return self.settings.periods(self.points.features)

    @property
    def pieces(self) -> list[slice]:
        return self.survey.pieces

    @property
    def profile(self) -> Profile:
        return self.survey.once(
            "profile", lambda: measure_profile(self.survey, self.period, self.settings.epsilon == "auto")
        )

    @property
    def balanced_epsilon(self) -> float:
        return self._balanced()[0]

    @property
    def width(self) -> Width:
        """The automatic one."""
        rows = self.survey.sample.rows if self.labelled.timeline else None
        return self.survey.once("width", lambda: unbridged_width(self.profile, *self._balanced(), rows))

    def _balanced(self) -> tuple[float, float]:
        return self.survey.once("balanced", lambda: balanced_width(self.profile, self.settings.n_modes))

    def samples(self, partitions: int) -> Samples:
        sample, pieces = self.survey.sample, self.pieces
        shared = self.runner, self.scratch, self.points, self.period, self.settings.tol
        return Samples(*shared, partitions, sample.points, sample.counts, lambda _width: pieces)

    def too_narrow(self, epsilon: float, evidence: str) -> BandwidthError:
        suggested = max(self.balanced_epsilon, 3 * epsilon)
        message = (
            f"epsilon={epsilon:.3g} is too small for this data: {evidence}. Try epsilon={suggested:.2g}, or 'auto'."
        )
        return BandwidthError(message, suggested)

    def check_eigenvalues(self, epsilon: float | None, gaps: Array, smallest: float = SMALLEST_EIGENVALUE) -> None:
        """Refuse modes whose eigenvalue is lost in rounding. Some kernels have no ε."""
        usable = int(np.count_nonzero(1 - gaps >= smallest))
        if usable >= self.settings.n_modes:
            return
        lost = f"the eigenvalue of mode {usable + 1} is below {SMALLEST_EIGENVALUE:g}, so it has no rate"
        if epsilon is None:
            raise InputError(f"There are too few samples for {self.settings.n_modes} modes: {lost}. Ask for {usable}.")
        suggested = min(self.balanced_epsilon, epsilon / 4)
        raise BandwidthError(
            f"epsilon={epsilon:.3g} is too large for {self.settings.n_modes} modes: {lost}. "
            f"{f'Ask for at most {usable} modes, or try' if usable else 'Try'} epsilon={suggested:.2g}.",
            suggested,
        )


@dataclass(frozen=True)
class Fit:
    """A method's answer, with the per-sample variables still to be made, one piece of the input at a time."""

    epsilon: float
    gaps: Array
    next_gap: float
    """Roughly, that of the first mode left out."""
    residuals: Array
    sinkhorn_residuals: list[float]
    lanczos_residuals: list[float]
    strays: Array
    """Their rows, ascending."""
    islands: Array
    """For each stray, as in ``Kron``."""
    make_rows: Callable[..., tuple[Rows, Evidence]]
    """Called on a worker with a piece, its values, its weights and its ``arguments``."""
    arguments: list[tuple[Any, ...]]
    empty_rows: Rows
    """What ``make_rows`` would give for no rows."""
    attributes: dict[str, Any]
    audit: Callable[[list[Any]], dict[str, Any]] | None = None
    """Turns every piece's exact rows into attributes, or raises ``AuditMiss``."""
    error_bars: ErrorBars | None = None
    variables: dict[str, Array] = field(default_factory=dict)
    """Further variables, without a sample dimension."""


def signs_from_probes(at_probes: Array) -> Array:
    """The sign for each mode that makes a fixed mixture of its values at the survey's probes positive."""
    mixture = np.random.default_rng(1).normal(size=len(at_probes))
    return np.where(mixture @ at_probes < 0, -1.0, 1.0)
