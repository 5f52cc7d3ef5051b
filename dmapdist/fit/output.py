"""The last pass over the input: make each piece's rows, and gather or store them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array, Rows
from dmapdist.errors import TransientError
from dmapdist.fit.fitting import Evidence, Fit, Fitting
from dmapdist.inputs.points import Points
from dmapdist.native.rows import scan_rows
from dmapdist.progress import stage
from dmapdist.results.schema import make_dataset, make_variable, sample_dimension
from dmapdist.results.writing import RowWriter, create_rows, rows_per_chunk, write_summary
from dmapdist.solvers.accuracy import allowed_errors
from dmapdist.storage.locations import Location

# The others look like noise to a compressor, which would only cost time.
_COMPRESSIBLE = {"weight", "stationary", "isolated"}


def gather_result(fitting: Fitting, fit: Fit) -> xr.Dataset:
    pieces, evidence = _make_pieces(fitting, fit, None)
    rows = {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}
    return _dataset(fitting, fit, rows, evidence).load()


def store_result(fitting: Fitting, fit: Fit, location: Location) -> None:
    empty_rows = fit.empty_rows | {"points": np.empty((0, fitting.points.features), fitting.points.dtype)}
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
    return make_dataset(fitting.labelled, variables, _attributes(fitting, fit) | audit)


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


def _attributes(fitting: Fitting, fit: Fit) -> dict[str, Any]:
    settings = fitting.settings
    return {
        "epsilon": fit.epsilon,
        "kernel": "gaussian",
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
        (fitting.points, piece, fingerprint, writer, fit.make_rows, *arguments)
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
    make_rows: Callable[..., Any],
    *arguments: Any,
) -> tuple[Rows, Evidence]:
    values, weights = points.read(piece)
    if scan_rows(values, weights, piece.start).fingerprint != fingerprint:
        raise TransientError(f"Rows {piece.start} to {piece.stop} of the input changed during the fit.")
    rows, evidence = make_rows(piece, values, weights, *arguments)
    rows["points"] = values
    if writer is None:
        return rows, evidence
    writer.write(piece, rows)
    return {}, evidence
