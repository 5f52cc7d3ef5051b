"""What ``tol`` asks of each part of the computation.

A rate must be within ``tol`` × the largest rate and within 1% of itself, but never nearer than 1e-13/(εμ). In
terms of the gaps 1 − μ, which are what the solvers see, ε drops out.
"""

import numpy as np

from dmapdist.arrays import Array
from dmapdist.solvers.lanczos import Targets

SMALLEST_EIGENVALUE = 1e-10
ROUNDING = 1e-13
"""The smallest gap, or chance of a step, that float64 tells from zero."""
_OWN_SHARE = 0.01
# Pseudotime divides a mode by its gap, so its residual follows its own gap once that is this far below the largest.
_SLOW_RATIO, _LEAST_SLOW_RESIDUAL = 100, 1e-12
_FLOAT32_ROW_ERROR, _FLOAT32_BIAS = 3e-7, 1e-8
# The smallest eigenvalue error and residual that vectors of each type can be asked to reach.
_NOISE = {np.dtype(np.float32): (1e-10, 1e-6), np.dtype(np.float64): (2e-14, 1e-14)}


def allowed_errors(gaps: Array, tol: float) -> Array:
    """The whole error allowed in each eigenvalue."""
    eigenvalues = np.clip(1 - gaps, SMALLEST_EIGENVALUE, 1)
    rates = -np.log(eigenvalues)
    return np.maximum(np.minimum(tol * rates.max(), max(tol, _OWN_SHARE) * rates) * eigenvalues, ROUNDING)


def allowed_pointwise(gaps: Array, tol: float) -> float:
    """For |Pφ − μφ| / max(|φ|, 1) at any sample."""
    return float(np.sqrt(tol) * max(gaps.max(), 0) + 10 * tol)


def lanczos_targets(gaps: Array, tol: float, dtype: type[np.floating] | None = None) -> Targets:
    """The eigensolver's share of the error, and the residual that gives vectors good to about √tol.

    With a ``dtype``, neither goes below its noise.
    """
    errors = allowed_errors(gaps, tol) / 4
    residuals = 0.3 * np.sqrt(tol) * np.clip(1 - gaps, SMALLEST_EIGENVALUE, max(gaps.max(), SMALLEST_EIGENVALUE))
    residuals = np.minimum(residuals, np.maximum(0.3 * np.sqrt(tol) * _SLOW_RATIO * gaps, _LEAST_SLOW_RESIDUAL))
    # A vector of gap θ has at most √(θ/λ) of a mode of gap λ, so at rounding level it is as good as it can be.
    residuals = np.where(gaps < ROUNDING, 1e-9, residuals)
    least_error, least_residual = _NOISE[np.dtype(dtype)] if dtype else (0, 0)
    return Targets(np.maximum(errors, least_error), np.maximum(residuals, least_residual), allowed_pointwise(gaps, tol))


def sinkhorn_target(tol: float) -> float:
    """An error δ in log u changes each rate by a small multiple of δ, relative to itself."""
    return max(tol / 10, 1e-14)


def float32_suffices(gaps: Array, tol: float, distinct: float, copies: float, short_sums: bool = False) -> bool:
    """Rounding averages out over ``distinct`` samples, but adds up over the ``copies`` of each.

    Long sums also lose their smallest terms, which is a bias that no averaging removes.
    """
    errors, residuals, _ = lanczos_targets(gaps, tol)
    row_error = _FLOAT32_ROW_ERROR * np.sqrt(min(copies, 256))
    # Rounding is rough, and a rough residual harms a vector less by the square root of the gap.
    smooth_residuals = residuals / np.sqrt(np.clip(100 * gaps.max(), 1e-4, 1))
    return bool(
        tol >= max(3e-5, 20 * row_error)
        and errors.min() >= max(0 if short_sums else _FLOAT32_BIAS, row_error / np.sqrt(distinct))
        and smooth_residuals.min() >= 3 * row_error
    )
