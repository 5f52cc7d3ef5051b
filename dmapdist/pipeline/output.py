"""The last pass over the input: make each piece's rows, and gather or store them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array, Rows
from dmapdist.errors import TransientError
from dmapdist.kernels.rows import scan_rows
from dmapdist.pipeline.job import Evidence, Fit, Job
from dmapdist.progress import stage
from dmapdist.solvers.accuracy import allowed_errors
from dmapdist.storage.locations import Location
from dmapdist.storage.points import Points
from dmapdist.storage.result import RowWriter, create_rows, write_summary
from dmapdist.storage.schema import make_dataset, sample_dimension


def gather_result(job: Job, fit: Fit) -> xr.Dataset:
    pieces, evidence = _make_pieces(job, fit, None)
    rows = {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}
    return _dataset(job, fit, rows, evidence).load()


def store_result(job: Job, fit: Fit, location: Location) -> None:
    empty_rows = fit.empty_rows | {"points": np.empty((0, job.points.features), job.points.dtype)}
    _, evidence = _make_pieces(job, fit, create_rows(location, empty_rows, job.pieces, sample_dimension(job.labelled)))
    write_summary(location, _dataset(job, fit, {}, evidence))


def _dataset(job: Job, fit: Fit, rows: Rows, evidence: list[Evidence]) -> xr.Dataset:
    audit = fit.audit([piece.exact_rows for piece in evidence]) if fit.audit else {}
    errors = np.full(len(fit.gaps), np.nan)
    if fit.error_bars:
        errors = fit.error_bars([piece.sampling for piece in evidence if piece.sampling])
    variables = _spectrum(job, fit) | rows | {"rate_stderr": errors}
    return make_dataset(job.labelled, variables, _attributes(job, fit) | audit)


def _spectrum(job: Job, fit: Fit) -> dict[str, Array]:
    gaps = np.maximum(fit.gaps, 0)
    rates = -np.log1p(-gaps) / fit.epsilon
    tolerances = allowed_errors(gaps, job.settings.tol) / (fit.epsilon * (1 - gaps))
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


def _attributes(job: Job, fit: Fit) -> dict[str, Any]:
    settings = job.settings
    return {
        "epsilon": fit.epsilon,
        "kernel": "gaussian",
        "alpha": "sinkhorn" if settings.alpha is None else float(settings.alpha),
        "period": job.period.tolist(),
        "target": settings.target or "sampled",
        "effective_sample_size": float(job.survey.effective_count),
        "tol": float(settings.tol),
        "seed": int(settings.seed),
        "sinkhorn_products": len(fit.sinkhorn_residuals),
        "lanczos_products": len(fit.lanczos_residuals),
        **fit.attributes,
    }


def _make_pieces(job: Job, fit: Fit, writer: RowWriter | None) -> tuple[list[Rows], list[Evidence]]:
    calls = [
        (job.points, piece, fingerprint, writer, fit.make_rows, *arguments)
        for piece, fingerprint, arguments in zip(job.pieces, job.survey.fingerprints, fit.arguments, strict=True)
    ]
    with stage("write" if writer else "gather") as progress:
        rows, evidence = zip(*job.runner.run(_make_piece, calls, progress), strict=True)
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
