"""The last pass over the input: make each piece's rows, and gather or store them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dmapdist.arrays import Array, Rows
from dmapdist.errors import TransientError
from dmapdist.fit.fitting import Evidence, Fit, Fitting
from dmapdist.inputs.points import Points
from dmapdist.native.rows import scan_rows
from dmapdist.progress import log, stage
from dmapdist.results.schema import make_dataset, make_variable, sample_dimension
from dmapdist.results.writing import RowWriter, create_rows, rows_per_chunk, write_summary
from dmapdist.solvers.accuracy import ROUNDING, SMALLEST_EIGENVALUE, allowed_errors
from dmapdist.solvers.pieces import distinct_values, label_pieces
from dmapdist.storage.locations import Location

# The others look like noise to a compressor, which would only cost time.
_COMPRESSIBLE = {"weight", "stationary", "isolated", "island", "fit_row"}
# Rates this close, relative to themselves, count as equal.
_EQUAL_RATES = 1e-3
# Shares of the least gap that a smooth mode can have: on a curve, and in the dimension that the kernel sees.
_BELOW_ANY_CURVE, _BELOW_WEYL = 0.05, 0.02
_NEIGHBOURS_OF_A_GRAPH = 3


def gather_result(fitting: Fitting, fit: Fit) -> xr.Dataset:
    pieces, evidence = _make_pieces(fitting, fit, None)
    rows = {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}
    return _dataset(fitting, fit, rows, evidence).load()


def store_result(fitting: Fitting, fit: Fit, location: Location) -> None:
    no_points = np.empty((0, fitting.points.features), fitting.points.dtype)
    empty_rows = fit.empty_rows | _marks(fitting, fit, slice(0, 0)).rows(slice(0, 0), no_points)
    dim, pieces = sample_dimension(fitting.labelled), fitting.pieces
    kinds = {name: make_variable(name, empty, dim) for name, empty in empty_rows.items()}
    writer = create_rows(location, kinds, pieces[-1].stop, rows_per_chunk(pieces), compressed=_COMPRESSIBLE)
    _, evidence = _make_pieces(fitting, fit, writer)
    write_summary(location, _dataset(fitting, fit, {}, evidence))


def _dataset(fitting: Fitting, fit: Fit, rows: Rows, evidence: list[Evidence]) -> xr.Dataset:
    audit = fit.audit([piece.exact_rows for piece in evidence]) if fit.audit else {}
    errors = np.full(len(fit.gaps), np.nan)
    if fit.error_bars:
        errors = fit.error_bars([piece.sampling for piece in evidence if piece.sampling])
    variables = _spectrum(fitting, fit) | rows | {"rate_stderr": errors}
    return make_dataset(
        fitting.labelled, variables, _attributes(fitting, fit) | audit | _remarks(fitting, fit, evidence)
    )


def _spectrum(fitting: Fitting, fit: Fit) -> dict[str, Array]:
    gaps = np.maximum(fit.gaps, 0)
    rates = -np.log1p(-gaps) / fit.epsilon
    tolerances = allowed_errors(gaps, fitting.settings.tol) / (fit.epsilon * (1 - gaps))
    return {
        "eigenvalue": 1 - gaps,
        "rate": rates,
        "rate_tolerance": tolerances,
        "unresolved": rates < tolerances,
        "residual": fit.residuals,
        "sinkhorn_residual": np.array(fit.sinkhorn_residuals),
        "lanczos_residual": np.array(fit.lanczos_residuals),
        **fit.variables,
    }


def _remarks(fitting: Fitting, fit: Fit, evidence: list[Evidence]) -> dict[str, Any]:
    """What a reader of the spectrum must know: separate pieces, and modes that are cut off."""
    gaps, next_gap, n_modes = fit.gaps, fit.next_gap, len(fit.gaps)
    pieces = 1 + int(np.count_nonzero(gaps < ROUNDING))
    if pieces > n_modes:
        values = distinct_values(np.vstack([piece.null_values for piece in evidence]))
        pieces = max(pieces, int(label_pieces(values).max()) + 1)
    if pieces > 1:
        taken = "Every mode only tells" if pieces > n_modes else f"The first {pieces - 1} mode(s) only tell"
        log.warning("The data falls into %d separate pieces. %s them apart.", pieces, taken)
    allowed = allowed_errors(gaps, fitting.settings.tol)[-1]
    if pieces <= n_modes and next_gap - gaps[-1] <= 2 * allowed + _EQUAL_RATES * min(gaps[-1], 1 - gaps[-1]):
        log.warning(
            "n_modes=%d cuts through equal eigenvalues: the next mode has the same rate as the last, so the last "
            "modes are an arbitrary choice among them. Ask for more modes, or fewer.",
            n_modes,
        )
    next_rate = -math.log1p(-min(max(next_gap, gaps[-1], 0), 1 - SMALLEST_EIGENVALUE)) / fit.epsilon
    return {"piece_count": pieces, "separating_modes": _count_separating(fitting, fit), "next_rate": next_rate}


def _count_separating(fitting: Fitting, fit: Fit) -> int:
    """The leading modes that are too slow to be smooth, and so only tell groups apart."""
    numbers, count = np.arange(1, len(fit.gaps) + 1), fitting.survey.effective_count
    share, weyl = _NEIGHBOURS_OF_A_GRAPH / count, np.zeros(len(numbers))
    if fitting.kernel and fitting.kernel.has_epsilon:
        share = float(np.median(fitting.profile.neighbours(fit.epsilon))) / count
        weyl = np.minimum(numbers * share, 1) ** (2 / max(fitting.profile.dimension(fit.epsilon), 1))
    smooth = np.maximum(_BELOW_ANY_CURVE * np.minimum(numbers * share, 1) ** 2, _BELOW_WEYL * weyl)
    return int(numbers[fit.gaps < np.maximum(smooth, ROUNDING)].max(initial=0))


class _Marks(NamedTuple):
    """What the last pass adds to a piece's rows, whichever method makes them."""

    strays: Array
    islands: Array | None
    row_type: type
    all_null: bool
    """Every mode has the rate 0, so only their values can count the pieces."""

    def rows(self, piece: slice, values: Array) -> Rows:
        rows = {
            "points": values,
            "fit_row": np.arange(piece.start, piece.stop, dtype=self.row_type),
            "isolated": np.zeros(len(values), bool),
        }
        rows["isolated"][self.strays - piece.start] = True
        if self.islands is not None:
            rows["island"] = np.zeros(len(values), np.int32)
            rows["island"][self.strays - piece.start] = self.islands
        return rows


def _marks(fitting: Fitting, fit: Fit, piece: slice) -> _Marks:
    within = slice(*np.searchsorted(fit.strays, [piece.start, piece.stop]))
    islands = fit.islands[within] if fit.islands.any() else None
    row_type = np.int32 if fitting.survey.count < 2**31 else np.int64
    return _Marks(fit.strays[within], islands, row_type, bool(fit.gaps.max() < ROUNDING))


def _attributes(fitting: Fitting, fit: Fit) -> dict[str, Any]:
    settings = fitting.settings
    return {
        "epsilon": fit.epsilon,
        "alpha": "sinkhorn" if settings.alpha is None else float(settings.alpha),
        "period": fitting.period.tolist(),
        "target": settings.target or "sampled",
        "effective_sample_size": float(fitting.survey.effective_count),
        "tol": float(settings.tol),
        "seed": int(settings.seed),
        "sinkhorn_products": len(fit.sinkhorn_residuals),
        "lanczos_products": len(fit.lanczos_residuals),
        **fit.attributes,
    }


def _make_pieces(fitting: Fitting, fit: Fit, writer: RowWriter | None) -> tuple[list[Rows], list[Evidence]]:
    calls = [
        (fitting.points, piece, fingerprint, writer, _marks(fitting, fit, piece), fit.make_rows, *arguments)
        for piece, fingerprint, arguments in zip(
            fitting.pieces, fitting.survey.fingerprints, fit.arguments, strict=True
        )
    ]
    with stage("write" if writer else "gather") as progress:
        rows, evidence = zip(*fitting.runner.run(_make_piece, calls, progress), strict=True)
    return list(rows), list(evidence)


def _make_piece(
    points: Points,
    piece: slice,
    fingerprint: int,
    writer: RowWriter | None,
    marks: _Marks,
    make_rows: Callable[..., Any],
    *arguments: Any,
) -> tuple[Rows, Evidence]:
    values, weights = points.read(piece)
    if scan_rows(values, weights, piece.start).fingerprint != fingerprint:
        raise TransientError(f"Rows {piece.start} to {piece.stop} of the input changed during the fit.")
    rows, evidence = make_rows(piece, values, weights, *arguments)
    rows |= marks.rows(piece, values)
    if marks.all_null:
        kept = (rows["weight"] > 0) & ~rows["isolated"]
        evidence = evidence._replace(null_values=distinct_values(rows["eigenvector"][kept]))
    if writer is None:
        return rows, evidence
    writer.write(piece, rows)
    return {}, evidence
