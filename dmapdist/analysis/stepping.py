"""One step of the chain from any point, by the way that suits a result's kernel."""

from collections.abc import Iterator

import numpy as np

from dmapdist.analysis.graphs import radial_formula
from dmapdist.analysis.on_lattice import open_lattice
from dmapdist.analysis.on_neighbours import OnNeighbours
from dmapdist.analysis.session import Session
from dmapdist.analysis.smoothing import Smoother
from dmapdist.analysis.tables import Table
from dmapdist.operators.runner import Handle


class Stepper:
    def __init__(self, session: Session, few_points: bool = False) -> None:
        self._session, fitted = session, session.fitted
        self._lattice = None if few_points else open_lattice(session)
        self._neighbours = OnNeighbours(session) if fitted.kernel == "adaptive" else None
        self._formula = radial_formula(fitted) if fitted.kernel == "radial" else None
        self.most_columns = session.spare_values / self._lattice.nodes if self._lattice else np.inf
        self.working_width = 4 * self._neighbours.candidates if self._neighbours else 0
        """The values that a task holds for each point, besides its answer."""

    def step(
        self,
        values: Table,
        width: int,
        queries: Table,
        pieces: list[slice],
        *,
        at_samples: Table | None = None,
        magnified: float = 1.0,
        slopes: bool = False,
    ) -> Iterator[list[tuple[slice, Handle]]]:
        """A ``Smoothed`` for each piece of the queries, a few at a time. Their errors may be ``magnified`` later.

        The adaptive kernel jumps at a sample, so there it takes the answer from ``at_samples``, or from ``values``.
        """
        if self._neighbours:
            return self._neighbours.smooth(values, at_samples or values, width, queries, pieces)
        accuracy = self._session.fitted.tol / (10 * magnified)
        return Smoother(self._session, self._lattice, self._formula, values, width, accuracy, slopes).at(
            queries, pieces
        )
