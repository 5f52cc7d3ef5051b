"""What a method must do, and the one loop in which it sets strays aside and raises its precision."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import DmapError
from dmapdist.fit.choice.plan import Plan
from dmapdist.fit.density import towards_target
from dmapdist.fit.fitting import Fit, Fitting
from dmapdist.fit.strays import Holders, Links, Strays, Suspects
from dmapdist.progress import log
from dmapdist.solvers.lanczos import Modes


@dataclass
class Solver(ABC):
    fitting: Fitting
    plan: Plan
    strays: Strays = field(init=False)
    sinkhorn_residuals: list[float] = field(default_factory=list, kw_only=True)
    lanczos_residuals: list[float] = field(default_factory=list, kw_only=True)

    @property
    def epsilon(self) -> float:
        """1 for a kernel that has none."""
        return self.plan.choice.epsilon or 1.0

    def fit(self) -> Fit:
        """Raises what ``refined`` takes, if this operator is not good enough."""
        if self.fitting.target and not self.fitting.untargeted:
            self.fitting = towards_target(self.fitting, self.epsilon, self.plan.chosen, self.plan.resolution)
        strays = self.strays = self.first_strays()
        self.normalise()
        if strays.size > 1:
            strays.add_detached(*self.suspects())
        modes = self._solve()
        self.fitting.check_eigenvalues(self.plan.choice.epsilon, modes.gaps)
        fit = self.finish(modes)
        if len(strays.rows):
            log.info("strays: set aside %d samples with %.3g%% of the weight", len(strays.rows), 100 * strays.weight)
        counts = {"min_cluster_size": int(strays.size), "isolated_count": len(strays.rows)}
        return replace(fit, attributes=self.plan.attributes | counts | fit.attributes)

    def _solve(self) -> Modes:
        strays, gaps, modes, single = self.strays, self.reduce(), None, True
        while True:
            was_single = single
            single = (modes is None or (single and modes.settled)) and self.float32_suffices(gaps)
            if self.sharpen(gaps, single):
                self.reduce()
            elif modes and single == was_single:
                return modes
            modes = self.diagonalise(np.float32 if single else np.float64)
            gaps = modes.gaps
            self.lanczos_residuals += modes.history
            if strays.size > 1 and strays.add_holders(self.holders(modes), gaps):
                gaps, modes = self.reduce(), None

    def first_strays(self) -> Strays:
        return Strays(self.fitting, self.plan.choice.epsilon)

    @abstractmethod
    def normalise(self) -> None:
        """Build the operator, and find u with every sample's weight."""

    @abstractmethod
    def suspects(self) -> tuple[Links, Suspects]: ...

    @abstractmethod
    def reduce(self) -> Array | None:
        """Lead the chain through the strays. Returns the gaps that a pilot expects of it, if there is one."""

    @abstractmethod
    def float32_suffices(self, gaps: Array | None) -> bool: ...

    def sharpen(self, gaps: Array | None, single: bool) -> bool:
        """Normalise again with a more exact kernel, if these gaps call for one. Returns whether they did."""
        return False

    @abstractmethod
    def diagonalise(self, dtype: type[np.floating]) -> Modes:
        """Starting from the last answer."""

    @abstractmethod
    def holders(self, modes: Modes) -> Holders: ...

    @abstractmethod
    def finish(self, modes: Modes) -> Fit: ...

    def refined(self, miss: DmapError) -> "Solver | Plan":
        """What to try after ``fit``, or the audit in the last pass, has raised this."""
        raise miss

    def answer(self, modes: Modes, *rows: Any, **more: Any) -> Fit:
        """``rows`` and ``more`` are the further fields of a ``Fit``."""
        gaps = self.plan.choice.kernel.gaps(np.append(modes.gaps, modes.next_gap))
        histories = self.sinkhorn_residuals, self.lanczos_residuals
        return Fit(
            self.epsilon, gaps[:-1], float(gaps[-1]), modes.residuals, *histories, self.strays.rows, *rows, **more
        )
