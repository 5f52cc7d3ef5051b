"""Modes, their gradients and any other values, at new points."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from dmapdist.analysis.answers import Answer, Spec
from dmapdist.analysis.fitted import Fitted, Frame, Result, Values
from dmapdist.analysis.on_landmarks import stored_charges
from dmapdist.analysis.session import Client, Output, Session, open_session
from dmapdist.analysis.smoothing import Smoothed
from dmapdist.analysis.stepping import Stepper
from dmapdist.analysis.tables import Derived, Stored, Table, split_columns, split_rows
from dmapdist.arrays import Array, Rows
from dmapdist.errors import InputError, SettingsError
from dmapdist.kernels.rows import scan_rows
from dmapdist.progress import stage
from dmapdist.resources import Resources
from dmapdist.storage.locations import Location
from dmapdist.storage.preparation import prepare_like
from dmapdist.storage.result import is_result, open_result
from dmapdist.storage.schema import VARIABLES, make_dataset, sample_dimension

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


def transform(
    result: Result,
    points: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    append: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.Dataset:
    """The modes at new points, φ(x) = K[uφ](x) / (μ (Ku)(x)), which at a sample is the fit's own value.

    Parameters
    ----------
    result
        A fit, or its path.
    points
        Anything that ``diffusion_map`` takes. The fit's preparation is repeated on it.
    output, overwrite, client, resources
        As for ``diffusion_map``.
    append
        If ``output`` holds this fit's transform of the first rows of ``points``, do only the others.

    Returns
    -------
    xarray.Dataset
        ``eigenvector`` by sample and mode, and ``isolated``, which marks points over three kernel widths
        from every sample.
    """
    fitted = Fitted.of(result, resources)
    if append and output is None:
        raise SettingsError("append needs an output to add to.")
    with open_session(fitted, client, resources, output, overwrite or append) as session:
        queries = open_queries(session, points)
        attributes = {"fit": tokenize(fitted.eigenvalues.tolist(), fitted.epsilon, fitted.count)}
        earlier = None
        if session.destination:
            if append and is_result(target := session.destination.target):
                earlier = _earlier_rows(session, target, queries, attributes["fit"])
                if len(earlier["isolated"]) == queries.frame.size:
                    return earlier.set_coords(list(queries.frame.labels.keys() & earlier.keys()))
            attributes["input_fingerprint"] = _fingerprint(session, queries, queries.frame.size)
        specs = {
            "eigenvector": Spec(VARIABLES["eigenvector"].long_name, {"mode": fitted.n_modes}),
            "isolated": Spec("beyond the kernel's reach of the samples; coordinates are extrapolated", {}, "1", bool),
        }
        interpolation = Interpolation(session, queries, fitted.n_modes)
        answer = interpolation.answer(specs)
        old = {} if earlier is None else {name: session.share(earlier[name].data) for name in specs}
        done = old["isolated"].shape[0] if old else 0
        interpolation.fill(
            answer, before_step(session), partial(_modes, old, done),
            at_samples=partial(Stored, session.table("eigenvector").array, None),
            magnified=1 / np.abs(fitted.eigenvalues).min(), first_row=done, charges=stored_charges(fitted),
        )  # fmt: skip
        return answer.finish(fitted.labels("mode"), attributes)


def gradient(
    result: Result,
    points: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """The derivatives of ``transform``, as (sample, mode, feature), by the features of ``result.points``."""
    fitted = Fitted.of(result, resources)
    require_gradients(fitted)
    with open_session(fitted, client, resources, output, overwrite) as session:
        interpolation = Interpolation(session, open_queries(session, points), fitted.n_modes, slopes=True)
        sizes = {"mode": fitted.n_modes, "feature": fitted.features}
        answer = interpolation.answer({"gradient": Spec("gradient of phi", sizes, "1/(units of the feature)")})
        interpolation.fill(answer, before_step(session), _gradients, magnified=1 / fitted.eigenvalues.min())
        return answer.finish(fitted.labels("mode") | fitted.labels("feature"), {})["gradient"]


def extend(
    result: Result,
    values: Any,
    points: Any,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> xr.DataArray:
    """Values known on the samples, at new points: their mean after one step of the chain from each point.

    That keeps bounds and row sums, so memberships stay memberships, and it is exact for a committor.
    Rough values are smoothed over one kernel width.
    """
    fitted = Fitted.of(result, resources)
    given = fitted.values(values, "values")
    with open_session(fitted, client, resources, output, overwrite) as session:
        interpolation = Interpolation(session, open_queries(session, points), given.width)
        name, spec = describe(given, "extended")
        answer = interpolation.answer({name: spec})
        interpolation.fill(answer, value_columns(session, given), partial(_extended, name))
        return answer.finish(given.labels, {})[name]


def open_queries(session: Session, source: Any) -> Queries:
    if session.fitted.kernel == "precomputed":
        raise SettingsError("A precomputed kernel says nothing about new points.")
    if session.fitted.kernel == "variable":
        raise SettingsError(
            "The variable-bandwidth kernel does not interpolate: where it is wide, that would divide by nearly "
            "zero. Fit the new points along with the others, or use the Gaussian or adaptive kernel."
        )
    points = prepare_like(session.fitted.result, source)
    if not points.count:
        raise InputError("There are no points.")
    dim = sample_dimension(points)
    labels = make_dataset(points, {"rate": np.zeros(1)}, {}).coords.variables
    frame = Frame(dim, points.count, {str(name): label for name, label in labels.items() if label.dims == (dim,)})
    return Queries(frame, session.share(points.values, "the points"), points.chunk_rows)


def require_gradients(fitted: Fitted) -> None:
    if fitted.gaussian is None:
        raise SettingsError(
            f"Gradients need the Gaussian kernel. The {fitted.kernel} kernel is not known to be differentiable."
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


def _earlier_rows(session: Session, target: Location, queries: Queries, fit: str) -> xr.Dataset:
    earlier = open_result(target.url, storage_options=target.options)
    if earlier.attrs.get("fit") != fit:
        raise InputError(f"Cannot append to {target}: it is not a transform by this fit. Overwrite it instead.")
    done = len(earlier["isolated"])
    if done > queries.frame.size or _fingerprint(session, queries, done) != earlier.attrs["input_fingerprint"]:
        raise InputError(
            f"Cannot append to {target}: the points do not begin with the {done:,} rows that it was made from."
        )
    return earlier


def _fingerprint(session: Session, queries: Queries, count: int) -> str:
    """Of the first ``count`` rows, whatever their chunks."""
    pieces = split_rows(count, queries.table.shape[1], session.runner.threads, queries.chunk_rows)
    return f"{sum(session.runner.run(_piece_fingerprint, [(queries.table, piece) for piece in pieces])) % 2**64:016x}"


def _piece_fingerprint(table: Table, piece: slice) -> int:
    points = np.require(table[piece], requirements=["C", "W"])
    return scan_rows(points, np.ones(len(points)), piece.start).fingerprint


def _mixed(matrix: Stored, vectors: Array) -> Array:
    return vectors @ matrix[0 : matrix.shape[0]]


def _modes(old: dict[str, Stored], done: int, piece: slice, columns: slice, new: Smoothed) -> Rows:
    vectors, isolated = new.values, new.isolated
    if piece.start < done:
        kept = slice(piece.start, min(piece.stop, done))
        vectors = np.concatenate([old["eigenvector"][kept][:, columns], vectors])
        isolated = np.concatenate([old["isolated"][kept][:, 0] > 0, isolated])
    return {"eigenvector": vectors, "isolated": isolated}


def _gradients(_piece: slice, _columns: slice, smoothed: Smoothed) -> Rows:
    return {"gradient": smoothed.values[:, :, 1:]}


def _extended(name: str, _piece: slice, _columns: slice, smoothed: Smoothed) -> Rows:
    return {name: smoothed.values}
