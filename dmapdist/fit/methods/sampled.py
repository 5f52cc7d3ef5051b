"""The solves of the methods whose vectors have a row per sample."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.fitting import Fit
from dmapdist.fit.methods.returning import post_columns, rows_in_order
from dmapdist.fit.methods.solver import Solver
from dmapdist.fit.strays import Holders, Suspects
from dmapdist.fit.survey import normalised
from dmapdist.operators.bypass import Bypassed, bypass, without
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.shuffle import Layout
from dmapdist.solvers.accuracy import lanczos_targets, sinkhorn_target
from dmapdist.solvers.lanczos import Eigenproblem, Modes, lowest_modes
from dmapdist.solvers.markov import Markov, make_markov
from dmapdist.solvers.sinkhorn import normalise
from dmapdist.solvers.space import Observer, Product


@dataclass
class SampleSolver(Solver):
    layout: Layout = field(init=False)
    literal: Markov = field(init=False)
    """With every sample's weight."""
    markov: Markov = field(init=False)
    """Watched only outside the strays."""
    places: Parts = field(init=False)
    """Of the strays, in each partition."""
    u: Parts | None = field(default=None, kw_only=True)
    vectors: Parts | None = field(default=None, kw_only=True)
    """The latest answers, from which the next solves start."""

    @abstractmethod
    def border(self) -> tuple[Parts, Handle]:
        """Of the strays, as ``bypass`` takes it."""

    def begin(self, layout: Layout) -> Parts:
        """The weights, which sum to 1. A checkpoint may now restore the strays and the starts."""
        fitting, self.layout = self.fitting, layout
        fitting.checkpoints.begin_round(fitting.scratch, fitting.pieces, layout, self.strays)
        return layout.space.map(normalised, layout.weights, fitting.survey.total_weight)

    def solve_scaling(
        self, kernel: Product, weights: Parts, volumes: Parts | None = None, slowness: Parts | None = None
    ) -> None:
        fitting, settings, space, start = self.fitting, self.fitting.settings, self.layout.space, self.u
        if fitting.warm_start and not fitting.checkpoints.resumed_from:
            start = fitting.warm_start.scaling(self.layout, fitting.scratch, fitting.pieces, kernel, weights) or start
        name = "sinkhorn" if settings.alpha is None else "normalise"
        with self._observed(name) as observe:
            scaling = normalise(
                space,
                kernel,
                weights,
                settings.alpha,
                target=sinkhorn_target(settings.tol),
                max_products=settings.max_products,
                start=fitting.checkpoints.take_start(name) or start,
                observe=observe,
                volumes=volumes,
            )
        self.sinkhorn_residuals += scaling.residuals
        self.literal, self.u = make_markov(space, kernel, weights, scaling, slowness), scaling.u

    def find_suspects(self) -> Parts:
        literal, strays = self.literal, self.strays
        columns = self.layout.rows, literal.weights, literal.scaling.u, literal.scaling.v
        return self.layout.space.map(Suspects.among, *columns, strays.thinness, strays.most_suspects)

    def bypass_strays(self) -> None:
        space, literal = self.layout.space, self.literal
        self.places, self.markov = space.map(_places, self.layout.rows, self.strays.rows), literal
        if len(self.strays.rows):
            mass = space.map(np.multiply, literal.weights, literal.scaling.u)
            kernel = bypass(space, literal.kernel, self.border(), mass, self.places)
            self.markov = literal.reduced(kernel, space.map(without, literal.weights, self.places))

    def islands(self) -> Array:
        """As in ``Kron``, in the order of the strays' rows."""
        if not isinstance(kernel := self.markov.kernel, Bypassed):
            return np.zeros(0, np.int32)
        rows = np.concatenate(self.layout.space.collect(np.take, self.layout.rows, self.places))
        return self.fitting.runner.fetch(getattr, kernel.kron, "islands")[np.argsort(rows)]

    def solve_modes(self, problem: Eigenproblem, dtype: type[np.floating], start: Parts | None) -> Modes:
        fitting, settings, cost = self.fitting, self.fitting.settings, self.plan.chosen
        if dtype == np.float64:
            cost.require_float64(fitting.runner)
        if fitting.warm_start:
            start = fitting.warm_start.modes(problem, start) or start
        with self._observed("lanczos") as observe:
            modes = lowest_modes(
                problem,
                settings.n_modes,
                lambda gaps: lanczos_targets(gaps, settings.tol, dtype),
                max_products=settings.max_products,
                seed=settings.seed,
                start=fitting.checkpoints.take_start("lanczos") or start,
                basis_blocks=cost.basis_blocks,
                observe=observe,
            )
        self.vectors = modes.vectors
        return modes

    def holders(self, modes: Modes) -> Holders:
        shared = len(modes.gaps), self.layout.rows, self.literal.weights, self.strays.size
        parts = self.layout.space.collect(_holders, modes.vectors, *shared)
        return Holders(*map(np.concatenate, zip(*parts, strict=True)))

    def posted(self, modes: Modes, columns: Parts, extras: Parts | None, **more: Any) -> Fit:
        """``extras`` are further variables for the result, as a dict of arrays per partition."""
        self.vectors = None
        rows = post_columns(self.fitting, self.layout, self.literal, columns, extras)
        return self.answer(modes, self.islands(), rows_in_order, *rows, **more)

    @contextmanager
    def _observed(self, name: str) -> Iterator[Observer]:
        """A solver's stage, whose steps are reported and offered as checkpoints."""
        with stage(name) as progress, self.fitting.checkpoints.solving(name) as offer:

            def observe(products: int, residual: float, target: float, iterate: Callable[[], Parts]) -> None:
                offer(iterate, residual < 3 * target)
                progress.converge(products, residual, target)

            yield observe


def _places(rows: Array, strays: Array) -> Array:
    return np.flatnonzero(np.isin(rows, strays)) if len(strays) else strays


def _holders(vectors: Array, n_modes: int, rows: Array, weights: Array, size: int) -> Holders:
    # Only these can be among a few samples that hold half of a mode, give or take 1% of it.
    candidates = np.unique(np.flatnonzero(np.abs(vectors) >= np.sqrt(0.01 / size)) // vectors.shape[1])
    values = vectors[candidates, :n_modes]
    order = np.argsort(-np.abs(values), axis=0)[:size]
    values = np.take_along_axis(values, order, axis=0)
    return Holders(values * np.abs(values), rows[candidates[order]], weights[candidates[order], 0])
