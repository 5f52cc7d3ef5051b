"""One step of the chain from any point, by the way that suits a result's kernel."""

from collections.abc import Iterator

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.operators.formula import Formula
from dmapdist.operators.neighbor_steps import NeighborSteps
from dmapdist.reopened.on_landmarks import OnLandmarks, open_landmarks
from dmapdist.reopened.on_lattice import open_lattice
from dmapdist.reopened.session import Session
from dmapdist.reopened.smoothing import Smoother
from dmapdist.runtime.runner import Handle
from dmapdist.runtime.tables import Stored, Table


class Stepper:
    def __init__(self, session: Session, queries: int) -> None:
        """``queries`` is how many points are to come, or 0 for a few that lie off any lattice."""
        self._session, fitted = session, session.fitted
        self._lattice = open_lattice(session, queries) if queries else None
        session.require_whole()
        extension = fitted.kernel.extension(lambda: session.samples, fitted.period)
        self._neighbours = extension if isinstance(extension, NeighborSteps) else None
        self._formula = extension if isinstance(extension, Formula) else None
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
        charges: tuple[Array, Array] | None = None,
    ) -> Iterator[list[tuple[slice, Handle]]]:
        """A ``Smoothed`` for each piece of the queries, a few at a time. Their errors may be ``magnified`` later.

        The adaptive kernel jumps at a sample, so there it takes the answer from ``at_samples``, or from ``values``.
        ``charges`` are landmarks that stand in for the samples and these values.
        """
        if self._neighbours:
            return self._neighbours.smooth(values, at_samples or values, width, queries, pieces)
        accuracy = self._session.fitted.tol / (10 * magnified)
        session, landmarks = self._session, None
        if charges and not self._lattice:
            kernel = Gaussian(session.fitted.epsilon, session.fitted.period, accuracy * 1e-7, 1e-10)
            landmarks = session.runner.task(_open_landmarks, kernel, *map(session.share, charges))
        smoother = Smoother(session, self._lattice, self._formula, values, width, accuracy, slopes, landmarks)
        return smoother.at(queries, pieces)


def _open_landmarks(kernel: Gaussian, points: Stored, charges: Stored) -> OnLandmarks:
    return open_landmarks(kernel, *(table[slice(0, table.shape[0])] for table in (points, charges)))
