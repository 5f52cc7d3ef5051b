"""Solve for the modes of a sparse kernel, whichever way it was built."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from dmapdist.arrays import Array
from dmapdist.fit.fitting import Fit
from dmapdist.fit.methods.columns import make_columns
from dmapdist.fit.methods.rounds import Rounds
from dmapdist.fit.methods.sampled import solve_modes, solve_scaling
from dmapdist.fit.strays import Links, Suspects
from dmapdist.native.blockwise import add_scaled, scale_rows
from dmapdist.operators.coarse import Coarse
from dmapdist.operators.sparse import Graph, GraphRows, links_among
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.solvers.accuracy import float32_suffices
from dmapdist.solvers.lanczos import Modes
from dmapdist.solvers.markov import Markov
from dmapdist.solvers.space import Product

# Vectors that are constant on groups have too much energy, so their correction comes out too small.
_OVERCORRECTION = 2.2


@dataclass
class GraphRounds(Rounds):
    graph: Graph

    def fit(self, attributes: dict[str, Any], extras: Parts | None = None) -> Fit:
        markov, modes = self.solve()
        self.fitting.check_eigenvalues(self.epsilon, modes.gaps)
        attributes = {"method": "blocks", "bytes_per_product": 8 * self.graph.halo_rows, **attributes}
        return self.finish(
            markov, modes, make_columns(self.fitting, self.layout, markov, modes), attributes, extras=extras
        )

    def normalise(self, weights: Parts) -> Markov:
        return solve_scaling(self.fitting, self.layout.space, self.graph, weights, self.u)

    def diagonalise(self, markov: Markov) -> tuple[Markov, Modes]:
        fitting, start = self.fitting, self.vectors
        with stage("pilot"):
            coarse, gaps = self.graph.coarsen(markov, fitting.settings.n_modes) or (None, None)
        # The groups' gaps are upper bounds, usually by a factor of two or three.
        single = gaps is not None and self._float32_suffices(gaps / 3)
        while True:
            dtype = np.float32 if single else np.float64
            typed = markov.with_kernel(self.graph.as_type(dtype))
            problem = typed.eigenproblem(dtype, _cycle(coarse, typed, dtype) if coarse else None)
            if coarse and not start:
                start = coarse.start(markov.stationary, dtype)
            modes = solve_modes(fitting, self.cost, problem, dtype, start)
            self.lanczos_residuals += modes.history
            if not single or (modes.settled and self._float32_suffices(modes.gaps)):
                return markov, modes
            single, start = False, modes.vectors

    def _float32_suffices(self, gaps: Array) -> bool:
        return float32_suffices(
            gaps, self.fitting.settings.tol, self.fitting.survey.repetition()[0], copies=1, short_sums=True
        )

    def suspects(self, markov: Markov) -> tuple[Links, Suspects]:
        layout, scaling, strays = self.layout, markov.scaling, self.strays
        parts = layout.space.collect(
            _suspects, self.graph.rows, layout.rows, markov.weights, scaling.u, scaling.v,
            strays.least_staying, strays.most_suspects // layout.space.count,
        )  # fmt: skip
        suspects, matrix = (
            Suspects.join([part[0] for part in parts]),
            scipy.sparse.block_diag([part[1] for part in parts], "csr"),
        )
        suspects = suspects._replace(points=np.arange(len(suspects.rows)))
        return lambda index: matrix[index][:, index], suspects


def _cycle(coarse: Coarse, markov: Markov, dtype: type[np.floating]) -> Product:
    """Smooth, correct on the groups, and smooth again. Sparse products cost less than the steps they save."""
    space, correction = markov.space, coarse.correction(markov.stationary, dtype, _OVERCORRECTION)

    def smooth(residual: Parts) -> Parts:
        return space.map(scale_rows, residual, markov.slowness) if markov.slowness else residual

    def spread(guess: Parts) -> Parts:
        """What a Jacobi step leaves of the residual, but for its factor s."""
        return markov.kernel(space.map(scale_rows, guess, markov.s))

    def precondition(residual: Parts) -> Parts:
        guess = smooth(residual)
        guess = space.map(np.add, guess, correction(space.map(scale_rows, spread(guess), markov.s)))
        guess = spread(guess)
        return smooth(space.map(add_scaled, residual, guess, markov.s, 1.0))

    return precondition


def _suspects(graph: GraphRows, *columns: Any) -> tuple[Suspects, Any]:
    suspects = Suspects.among(*columns)
    return suspects, links_among(graph, suspects.points)
