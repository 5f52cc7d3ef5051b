"""Solve for the modes of a sparse kernel, whichever way it was built."""

from dataclasses import dataclass, field, replace

import numpy as np

from dmapdist.arrays import Array
from dmapdist.fit.fitting import Fit
from dmapdist.fit.methods.columns import make_columns
from dmapdist.fit.methods.sampled import SampleSolver
from dmapdist.fit.strays import Links, Suspects
from dmapdist.kernels import Built
from dmapdist.native.blockwise import add_scaled, scale_rows
from dmapdist.operators.bypass import Bypassed, graph_border, graph_links
from dmapdist.operators.coarse import Coarse
from dmapdist.progress import stage
from dmapdist.runtime.partitioned import Parts
from dmapdist.runtime.runner import Handle
from dmapdist.solvers.accuracy import float32_suffices
from dmapdist.solvers.lanczos import Modes
from dmapdist.solvers.markov import Markov
from dmapdist.solvers.space import Product

# Vectors that are constant on groups have too much energy, so their correction comes out too small.
_OVERCORRECTION = 2.2
# For the same reason the groups' gaps are too large, usually by up to this factor.
_GROUP_STIFFNESS = 3


@dataclass
class SparseSolver(SampleSolver):
    built: Built = field(init=False)
    coarse: Coarse | None = field(init=False)

    def normalise(self) -> None:
        built = self.built = self.plan.choice.kernel.build(
            self.fitting.samples(self.plan.chosen.partitions), self.epsilon
        )
        self.solve_scaling(built.graph, self.begin(built.layout), built.volumes, built.slowness)

    def suspects(self) -> tuple[Links, Suspects]:
        space, parts = self.layout.space, self.find_suspects()
        (matrix,) = space.runner.gather([graph_links(self.built.graph, space.map(getattr, parts, "points"))])
        suspects = Suspects.join(space.runner.gather(parts.handles))
        return lambda index: matrix[index][:, index], suspects._replace(points=np.arange(len(suspects.rows)))

    def border(self) -> tuple[Parts, Handle]:
        return graph_border(self.built.graph, self.places)

    def reduce(self) -> Array | None:
        self.bypass_strays()
        with stage("pilot"):
            self.coarse, gaps = self.built.graph.coarsen(self.markov, self.fitting.settings.n_modes) or (None, None)
        return None if gaps is None else gaps / _GROUP_STIFFNESS

    def float32_suffices(self, gaps: Array | None) -> bool:
        tol, distinct = self.fitting.settings.tol, self.fitting.survey.repetition()[0]
        return gaps is not None and float32_suffices(gaps, tol, distinct, copies=1, short_sums=True)

    def diagonalise(self, dtype: type[np.floating]) -> Modes:
        graph, kernel, coarse = self.built.graph.as_type(dtype), self.markov.kernel, self.coarse
        markov = self.markov.with_kernel(replace(kernel, kernel=graph) if isinstance(kernel, Bypassed) else graph)
        start = self.vectors or (coarse.start(markov.stationary, dtype) if coarse else None)
        return self.solve_modes(
            markov.eigenproblem(dtype, _cycle(coarse, markov, dtype) if coarse else None), dtype, start
        )

    def finish(self, modes: Modes) -> Fit:
        built = self.built
        columns = make_columns(self.fitting, self.layout, self.literal, self.markov, modes)
        attributes = {"method": "sparse", "bytes_per_product": 8 * built.graph.halo_rows, **built.attributes}
        return self.posted(modes, columns, built.rows, attributes=attributes, variables=built.variables)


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
