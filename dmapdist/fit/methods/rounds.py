"""Solve, set strays aside, and solve again warm: the loop of every method with a row per sample."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from dmapdist.fit.choice.costs import Cost
from dmapdist.fit.error_bars import ErrorBars
from dmapdist.fit.fitting import Fit, Fitting
from dmapdist.fit.methods.returning import error_terms, post_columns, rows_in_order
from dmapdist.fit.methods.sampled import find_holders, operator_weights
from dmapdist.fit.strays import Links, Strays, Suspects
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.lanczos import Modes
from dmapdist.solvers.markov import Markov


@dataclass
class Rounds(ABC):
    has_error_bars: ClassVar[bool] = False
    fitting: Fitting
    layout: Layout
    cost: Cost
    strays: Strays
    epsilon: float | None
    u: Parts | None = field(default=None, kw_only=True)
    vectors: Parts | None = field(default=None, kw_only=True)
    """The latest answers, from which the next solves start."""
    sinkhorn_residuals: list[float] = field(default_factory=list, kw_only=True)
    lanczos_residuals: list[float] = field(default_factory=list, kw_only=True)

    @abstractmethod
    def normalise(self, weights: Parts) -> Markov: ...

    @abstractmethod
    def diagonalise(self, markov: Markov) -> tuple[Markov, Modes]:
        """May normalise again."""

    @abstractmethod
    def suspects(self, markov: Markov) -> tuple[Links, Suspects]: ...

    def solve(self) -> tuple[Markov, Modes]:
        strays = self.strays
        while True:
            markov = self.noted(self.normalise(operator_weights(self.fitting, self.layout, strays)))
            if strays.size > 1 and strays.remove_detached(*self.suspects(markov)):
                continue
            markov, modes = self.diagonalise(markov)
            self.vectors = modes.vectors
            if strays.size == 1:
                return markov, modes
            if not strays.remove_holders(find_holders(self.layout, markov, modes, strays.size), modes.gaps):
                return markov, modes
            strays.remove_detached(*self.suspects(markov))

    def finish(
        self, markov: Markov, modes: Modes, columns: Parts, attributes: dict[str, Any], extras: Parts | None = None
    ) -> Fit:
        """``extras`` are further variables for the result, as a dict of arrays per partition."""
        fitting, layout, epsilon, error_bars = self.fitting, self.layout, self.epsilon or 1.0, None
        self.vectors = None
        self.strays.report()
        if self.has_error_bars and fitting.settings.alpha is None:
            extras = error_terms(fitting, layout, markov, layout.space.map(getattr, columns, "eigenvector"))
            error_bars = ErrorBars(fitting.labelled, epsilon, modes.gaps, modes.next_gap)
        return Fit(
            epsilon, modes.gaps, modes.residuals, self.sinkhorn_residuals, self.lanczos_residuals,
            rows_in_order, *post_columns(fitting, layout, markov, columns, self.strays, extras),
            attributes | self.strays.attributes(), error_bars=error_bars,
        )  # fmt: skip

    def noted(self, markov: Markov) -> Markov:
        self.sinkhorn_residuals += markov.scaling.residuals
        self.u = markov.scaling.u
        return markov
