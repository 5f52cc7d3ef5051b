"""Modes, their gradients and any other values, at new points."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask.tokenize import tokenize
from scipy.spatial import KDTree

from dmapdist.arrays import Array, Rows
from dmapdist.errors import InputError, SettingsError
from dmapdist.native.rows import scan_rows
from dmapdist.reopened.answers import Spec
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.new_points import (
    Interpolation,
    Queries,
    before_step,
    describe,
    open_queries,
    require_gradients,
    value_columns,
)
from dmapdist.reopened.on_landmarks import stored_charges
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.reopened.smoothing import Smoothed
from dmapdist.resources import Resources
from dmapdist.results.schema import VARIABLES
from dmapdist.results.stored import is_result, open_result, same_labels
from dmapdist.runtime.tables import Stored, Table, split_rows
from dmapdist.storage.locations import Location

_WRITTEN = ("eigenvector", "isolated", "mode")
_ROWS_THAT_TELL_FITS = 16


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
        from every sample, and the fit's own strays.
    """
    fitted = Fitted.of(result, resources)
    if append and output is None:
        raise SettingsError("append needs an output to add to.")

    def work(session: Session) -> xr.Dataset:
        queries = open_queries(session, points)
        attributes = {"fit": tokenize(fitted.eigenvalues.tolist(), fitted.epsilon, fitted.count)}
        earlier = None
        if session.destination:
            # The same eigenvalues may come with other signs, or with modes that like= has turned.
            attributes["modes"] = tokenize(fitted.result["eigenvector"][:_ROWS_THAT_TELL_FITS].values.tolist())
            if append and is_result(target := session.destination.target):
                earlier = _earlier_rows(session, target, queries, attributes)
                if len(earlier["isolated"]) == queries.frame.size:
                    labels = {str(name): label for name, label in earlier.variables.items() if name not in _WRITTEN}
                    if same_labels(labels, queries.frame.labels):
                        return earlier.set_coords(list(labels))
                    earlier = None
            attributes["input_fingerprint"] = _fingerprint(session, queries, queries.frame.size)
        specs = {
            "eigenvector": Spec(VARIABLES["eigenvector"].long_name, {"mode": fitted.n_modes}),
            "isolated": Spec("beyond the kernel's reach of the samples; coordinates are extrapolated", {}, "1", bool),
        }
        interpolation = Interpolation(session, queries, fitted.n_modes)
        answer = interpolation.answer(specs)
        old = {} if earlier is None else {name: session.share(earlier[name].data) for name in specs}
        strays = _Strays.of(session)
        done = old["isolated"].shape[0] if old else 0
        interpolation.fill(
            answer, before_step(session), partial(_modes, old, done, strays, queries.table),
            at_samples=partial(Stored, session.table("eigenvector").array, None),
            magnified=1 / np.abs(fitted.eigenvalues).min(), first_row=done, charges=stored_charges(fitted),
        )  # fmt: skip
        return answer.finish(fitted.labels("mode"), attributes)

    return in_session(work, fitted, client, resources, output, overwrite or append)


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

    def work(session: Session) -> xr.DataArray:
        interpolation = Interpolation(session, open_queries(session, points), fitted.n_modes, slopes=True)
        sizes = {"mode": fitted.n_modes, "feature": fitted.features}
        answer = interpolation.answer({"gradient": Spec("gradient of phi", sizes, "1/(units of the feature)")})
        interpolation.fill(answer, before_step(session), _gradients, magnified=1 / fitted.eigenvalues.min())
        return answer.finish(fitted.labels("mode") | fitted.labels("feature"), {})["gradient"]

    return in_session(work, fitted, client, resources, output, overwrite)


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

    def work(session: Session) -> xr.DataArray:
        interpolation = Interpolation(session, open_queries(session, points), given.width)
        name, spec = describe(given, "extended")
        answer = interpolation.answer({name: spec})
        interpolation.fill(answer, value_columns(session, given), partial(_extended, name))
        return answer.finish(given.labels, {})[name]

    return in_session(work, fitted, client, resources, output, overwrite)


def _earlier_rows(session: Session, target: Location, queries: Queries, fit: dict[str, str]) -> xr.Dataset:
    earlier = open_result(target.url, storage_options=target.options)
    if "fit" not in earlier.attrs or any(earlier.attrs.get(name, token) != token for name, token in fit.items()):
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


class _Strays(NamedTuple):
    """At a stray itself the modes are harmonic, φ = Pφ, which the formula for other points does not know."""

    rows: Stored
    """Each stray's point, then its modes."""
    features: int

    @classmethod
    def of(cls, session: Session) -> "_Strays | None":
        if not session.fitted.has_strays:
            return None
        found = session.each(_stray_rows, *map(session.table, ("isolated", "points", "eigenvector")))
        return cls(session.share(np.vstack(found)), session.fitted.features)

    def put_in(self, points: Array, columns: slice, vectors: Array, isolated: Array) -> tuple[Array, Array]:
        own, modes = np.hsplit(self.rows[0 : self.rows.shape[0]], [self.features])
        first = np.sort(own[:, 0])
        (some,) = np.nonzero(first.take(np.searchsorted(first, points[:, 0]), mode="clip") == points[:, 0])
        distances, which = KDTree(own).query(points[some])
        some, vectors, isolated = some[distances == 0], vectors.copy(), isolated.copy()
        vectors[some], isolated[some] = modes[which[distances == 0], columns], True
        return vectors, isolated


def _stray_rows(isolated: Array, points: Array, vectors: Array) -> Array:
    return np.hstack([points[isolated[:, 0] > 0], vectors[isolated[:, 0] > 0]])


def _modes(
    old: dict[str, Stored],
    done: int,
    strays: _Strays | None,
    queries: Table,
    piece: slice,
    columns: slice,
    new: Smoothed,
) -> Rows:
    vectors, isolated = new.values, new.isolated
    if strays and len(vectors):
        vectors, isolated = strays.put_in(queries[piece.stop - len(vectors) : piece.stop], columns, vectors, isolated)
    if piece.start < done:
        kept = slice(piece.start, min(piece.stop, done))
        vectors = np.concatenate([old["eigenvector"][kept][:, columns], vectors])
        isolated = np.concatenate([old["isolated"][kept][:, 0] > 0, isolated])
    return {"eigenvector": vectors, "isolated": isolated}


def _gradients(_piece: slice, _columns: slice, smoothed: Smoothed) -> Rows:
    return {"gradient": smoothed.values[:, :, 1:]}


def _extended(name: str, _piece: slice, _columns: slice, smoothed: Smoothed) -> Rows:
    return {name: smoothed.values}
