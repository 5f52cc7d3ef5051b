"""What the stages of a fit share, and what a method hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import BandwidthError
from dmapdist.operators.runner import Runner
from dmapdist.pipeline.bandwidth import Profile, choose_epsilon, measure_profile
from dmapdist.pipeline.checkpoints import Checkpoints
from dmapdist.pipeline.settings import Settings
from dmapdist.pipeline.survey import Survey
from dmapdist.pipeline.warm_start import WarmStart
from dmapdist.solvers.accuracy import SMALLEST_EIGENVALUE
from dmapdist.storage.points import Points
from dmapdist.storage.scratch import Scratch

Rows = dict[str, Array]
"""The per-sample variables of one piece of the input."""


@dataclass(frozen=True)
class Job:
    settings: Settings
    runner: Runner
    scratch: Scratch
    labelled: Points
    points: Points
    """Without labels, and readable by every worker."""
    survey: Survey
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    warm_start: WarmStart | None = None

    @property
    def period(self) -> Array:
        return self.settings.periods(self.points.features)

    @property
    def pieces(self) -> list[slice]:
        return self.survey.pieces

    @cached_property
    def profile(self) -> Profile:
        return measure_profile(self.survey, self.period)

    def too_narrow(self, epsilon: float, evidence: str) -> BandwidthError:
        suggested = max(choose_epsilon(self.profile), 2 * epsilon)
        return BandwidthError(
            f"epsilon={epsilon:.3g} is too small for this data: {evidence}. Try epsilon={suggested:.2g}, or 'auto'."
        )

    def check_eigenvalues(self, epsilon: float, gaps: Array, smallest: float = SMALLEST_EIGENVALUE) -> None:
        """Refuse modes whose eigenvalue is lost in rounding."""
        usable = int(np.count_nonzero(1 - gaps >= smallest))
        if usable < self.settings.n_modes:
            fewer = f"Ask for at most {usable} modes, or try" if usable else "Try"
            raise BandwidthError(
                f"epsilon={epsilon:.3g} is too large for {self.settings.n_modes} modes: the eigenvalue of mode "
                f"{usable + 1} is below {SMALLEST_EIGENVALUE:g}, where rounding hides it. "
                f"{fewer} epsilon={min(choose_epsilon(self.profile), epsilon / 4):.2g}."
            )


@dataclass(frozen=True)
class Fit:
    """A method's answer, with the per-sample variables still to be made, one piece of the input at a time."""

    epsilon: float
    gaps: Array
    residuals: Array
    sinkhorn_residuals: list[float]
    lanczos_residuals: list[float]
    make_rows: Callable[..., tuple[Rows, Any]]
    """Called on a worker with a piece, its values, its weights and its ``arguments``. Also returns evidence."""
    arguments: list[tuple[Any, ...]]
    attributes: dict[str, Any]
    audit: Callable[[list[Any]], dict[str, Any]] | None = None
    """Turns every piece's evidence into attributes, or raises ``AuditMiss``."""
    rotation: Array | None = None
    """After ``like=``: the rows hold the eigenvectors times this matrix."""


def signs_from_probes(at_probes: Array) -> Array:
    """The sign for each mode that makes a fixed mixture of its values at the survey's probes positive."""
    mixture = np.random.default_rng(1).normal(size=len(at_probes))
    return np.where(mixture @ at_probes < 0, -1.0, 1.0)
