"""New points, and the one step of the chain that carries values from the samples to them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmapdist.arrays import Array, Rows
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.prepare.repeating import prepare_like
from dmapdist.progress import stage
from dmapdist.reopened.answers import Answer, Spec
from dmapdist.reopened.fitted import Fitted, Frame, Values
from dmapdist.reopened.session import Session
from dmapdist.reopened.smoothing import Smoothed
from dmapdist.reopened.stepping import Stepper
from dmapdist.results.ownership import refuse_own_input
from dmapdist.results.schema import make_dataset, sample_dimension
from dmapdist.runtime.tables import Derived, Stored, Table, split_columns, split_rows

_MOST_COLUMNS = 512


class Queries(NamedTuple):
    """New points, prepared as the fit's were."""

    frame: Frame
    table: Stored
    chunk_rows: int


class Interpolation:
    """One step of the chain from each query, applied to columns of values on the samples, in batches that fit."""

    def __init__(
        self, session: Session, queries: Queries, width: int, slopes: bool = False, per_column: int = 1, wide: int = 0
    ) -> None:
        """Each column of the answer takes ``per_column`` of the values. Tasks may hold rows as ``wide`` as this."""
        self._session, self._queries, self._slopes, self._per_column = session, queries, slopes, per_column
        self._stepper = Stepper(session, queries.frame.size)
        per_column *= 1 + slopes * session.fitted.features
        self.batches = split_columns(width, min(max(self._stepper.most_columns, 16), _MOST_COLUMNS) / per_column)
        widest = max(self.batches[0].stop * per_column, session.fitted.features, wide, self._stepper.working_width)
        self.pieces = split_rows(queries.frame.size, widest, session.runner.threads, queries.chunk_rows)

    def answer(self, specs: dict[str, Spec]) -> Answer:
        return self._session.answer(self._queries.frame, self.pieces, specs, self.batches[0].stop)

    def fill(
        self,
        answer: Answer,
        values: Callable[[slice], Table],
        make: Callable[[slice, slice, Smoothed], Rows],
        *,
        at_samples: Callable[[slice], Table] | None = None,
        magnified: float = 1.0,
        first_row: int = 0,
        whole_rows: bool = False,
        charges: tuple[Array, Array] | None = None,
    ) -> None:
        """``make`` gets a piece, a batch, and their results from ``first_row`` on. See also ``Stepper.step``."""
        wanted = [slice(min(max(piece.start, first_row), piece.stop), piece.stop) for piece in self.pieces]
        whole = {piece.stop: piece for piece in self.pieces}
        with stage("interpolate") as progress:
            for number, columns in enumerate(self.batches):
                width = (columns.stop - columns.start) * self._per_column
                for wave in self._stepper.step(
                    values(columns), width, self._queries.table, wanted,
                    at_samples=at_samples(columns) if at_samples else None, magnified=magnified, slopes=self._slopes,
                    charges=charges if len(self.batches) == 1 else None,
                ):  # fmt: skip
                    calls = [(whole[rows.stop], whole[rows.stop], columns, state) for rows, state in wave]
                    answer.put(make, calls, slice(None) if whole_rows else columns)
                    progress.advance((number + wave[-1][0].stop / wanted[-1].stop) / len(self.batches))


def open_queries(session: Session, source: Any) -> Queries:
    session.fitted.kernel.require_new_points()
    points = prepare_like(session.fitted.result, source)
    if not points.count:
        raise InputError("There are no points.")
    if session.destination:
        refuse_own_input(session.destination.target, points.values)
    dim = sample_dimension(points)
    labels = make_dataset(points, {"rate": np.zeros(1)}, {}).coords.variables
    frame = Frame(dim, points.count, {str(name): label for name, label in labels.items() if label.dims == (dim,)})
    return Queries(frame, session.share(points.values, "the points"), points.chunk_rows)


def require_gradients(fitted: Fitted) -> None:
    if fitted.gaussian is None:
        raise SettingsError(
            f"Gradients need the Gaussian kernel. The {fitted.kernel.name} kernel is not known to be differentiable."
        )


def before_step(session: Session) -> Callable[[slice], Table]:
    """Batches of the columns that one step of P turns into the modes."""
    matrix, vectors = session.fitted.inverse_step, session.table("eigenvector")
    if "rotation" in session.fitted.result:
        return lambda columns: Derived(partial(_mixed, session.share(matrix[:, columns])), vectors)
    return lambda columns: Derived(
        partial(np.multiply, matrix.diagonal()[columns].copy()), Stored(vectors.array, None, columns)
    )


def value_columns(session: Session, values: Values) -> Callable[[slice], Table]:
    table = session.share(values.array, "the values")
    return partial(Stored, table.array, table.name) if values.dims else lambda _: table


def describe(values: Values, what: str) -> tuple[str, Spec]:
    """The name and description of something made from ``values`` that keeps their units."""
    subject = values.attrs.get("long_name", values.name or "values")
    return what, Spec(f"{subject}, {what}", values.sizes, str(values.attrs.get("units", "1")))


def _mixed(matrix: Stored, vectors: Array) -> Array:
    return vectors @ matrix[0 : matrix.shape[0]]
