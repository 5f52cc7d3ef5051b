"""The part of the data that some modes explain, on the input's own grid and dates."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.analysis.dynamics.lagged import data_moments, field_moments, lags_of, open_dates, spread_over_lags
from dmapdist.analysis.geometry.maps import Maps
from dmapdist.arrays import Array, Rows
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.matching import listed
from dmapdist.reopened.fitted import Fitted, Result
from dmapdist.reopened.session import Client, Output, Session, in_session
from dmapdist.resources import Resources
from dmapdist.runtime.tables import Stored, Table, split_rows

_LONG_NAME = "part that the modes explain"


def reconstruct(
    result: Result,
    modes: Any,
    field: Any = None,
    *,
    output: Output = None,
    overwrite: bool = False,
    client: Client = None,
    resources: Resources | None = None,
) -> Any:
    """The part of the data that these modes explain: a DataArray like the input, or a Dataset for several variables.

    The data is regressed on the modes at each delay, and each date gets the mean of its estimates. The answer is
    in the input's units, without its mean or anything else that the preparation removed. The attribute
    ``explained_variance`` is the share of the prepared data's variance, over all delays, that the modes explain.

    Parameters
    ----------
    modes
        Mode numbers, or some processes of ``koopman``, as in ``processes.sel(process=[3])``. A process brings
        its conjugate along.
    field
        Other data on the same dates, to reconstruct in place of the fit's.
    """
    fitted = Fitted.of(result, resources)
    mix, lags = _combinations(fitted, modes), lags_of(fitted)

    def work(session: Session) -> Any:
        frame, places, labelled = open_dates(session)
        if field is None:
            judged, moments = data_moments(session, lags, resources and resources.storage_options)
            maps = Maps.of_input(fitted, "reconstruction", _LONG_NAME)
        else:
            moments, values = field_moments(session, field, lags)
            judged, maps = moments, Maps.of_values(values, "reconstruction", _LONG_NAME)
        white = moments.whitened(mix)
        slopes = (white.T @ moments.covariances).reshape(len(lags) * white.shape[1], -1)
        # The answer has a low rank, so each piece is one product of amplitudes with finished maps.
        inner, shapes = np.eye(len(slopes)), slopes
        if field is None:
            inner, shapes = (slopes, np.eye(slopes.shape[1])) if slopes.shape[1] < len(slopes) else (inner, shapes)
            shapes = replace(fitted.recipe, delays=0).undo(shapes, differences=True)
        shared = {name: session.share(part) for name, part in maps.split(shapes).items()}
        pieces = split_rows(frame.size, maps.width, session.runner.threads)
        answer = session.answer(frame, pieces, maps.specs)
        tables = session.table("eigenvector"), session.share(places), session.share(inner)
        make = partial(_rows, *tables, shared, moments.means, white, lags, maps.dtype)
        spans = np.searchsorted(places, [(piece.start, piece.stop + lags[-1]) for piece in pieces]).tolist()
        answer.put(make, [(piece, piece, slice(*samples)) for piece, samples in zip(pieces, spans, strict=True)])
        share = {"explained_variance": judged.explained(mix)}
        found = maps.select(answer.finish(maps.labels, share)).assign_attrs(share)
        if not labelled:
            found = found.isel({frame.dim: places}).assign_coords(fitted.samples.labels)
        return _by_member(
            fitted, found.drop_vars(["segment", "input_row"] * (frame.dim in found.coords), errors="ignore")
        )

    return in_session(work, fitted, client, resources, output, overwrite)


def _combinations(fitted: Fitted, given: Any) -> Array:
    """(mode, combination)."""
    known = fitted.result.indexes["mode"]
    if isinstance(given, xr.Dataset):
        if "coefficient" not in given or not known.equals(given.indexes.get("mode")):
            raise InputError("modes is a Dataset, but not some processes that koopman found with this result.")
        coefficients = given["coefficient"].transpose("mode", ...).values.reshape(len(known), -1)
        mix = np.hstack([coefficients.real, coefficients.imag])
    else:
        if isinstance(given, xr.DataArray) and "process" in given.coords:
            raise SettingsError("Give processes as a part of koopman's Dataset, as in processes.sel(process=[3]).")
        numbers = np.ravel(given)
        if numbers.size and (numbers.dtype.kind not in "iu" or not np.isin(numbers, known).all()):
            raise SettingsError(f"modes must be among the result's, which are {listed(known)}, not {given!r}.")
        mix = (known.values[:, None] == numbers).astype(np.float64)
    if not mix.size:
        raise SettingsError("modes is empty. Choose at least one mode or process.")
    return mix


def _by_member(fitted: Fitted, found: Any) -> Any:
    dim, member = fitted.samples.dim, fitted.recipe.stacked
    if member not in found.coords or dim not in found.coords:
        return found
    others = [name for name, label in found.coords.items() if dim in label.dims and name not in (dim, member)]
    rows = found.drop_vars(others).swap_dims({dim: "stacked"}).set_index(stacked=[member, dim])
    return rows.unstack("stacked").transpose(member, dim, ...)


def _rows(
    vectors: Table, places: Table, inner: Stored, shapes: dict[str, Stored], means: Array, white: Array, lags: Array,
    dtype: type, piece: slice, samples: slice,
) -> Rows:  # fmt: skip
    values = (vectors[samples] - means) @ white
    spread = spread_over_lags(np.c_[np.ones(len(values)), values], places[samples][:, 0].astype(int), lags, piece)
    # A short segment may have dates that no delay reaches.
    counts = np.where(spread[:, :, 0].any(axis=1), spread[:, :, 0].sum(axis=1), np.nan)
    averaged = spread[:, :, 1:].reshape(len(spread), -1) / counts[:, None]
    amplitudes: Array = (averaged @ inner[0 : inner.shape[0]]).astype(dtype)
    return {name: amplitudes @ np.asarray(part.array[0 : part.shape[0]], dtype) for name, part in shapes.items()}
