"""What ``tol`` asks of each part of the computation.

A rate must be within max(tol × largest rate, 1e-13/(εμ)). In terms of the gaps 1 − μ, which are what the
solvers see, ε drops out.
"""

import numpy as np

from dmapdist.arrays import Array

SMALLEST_EIGENVALUE = 1e-10
_ROUNDING = 1e-13
# The smallest eigenvalue error and residual that products and vectors of each type can be trusted to reach.
_NOISE = {np.dtype(np.float32): (1e-8, 1e-6), np.dtype(np.float64): (2e-14, 1e-14)}


def allowed_errors(gaps: Array, tol: float) -> Array:
    """The whole error allowed in each eigenvalue."""
    eigenvalues = np.clip(1 - gaps, SMALLEST_EIGENVALUE, 1)
    return np.maximum(tol * -np.log(eigenvalues.min()) * eigenvalues, _ROUNDING)


def lanczos_targets(gaps: Array, tol: float, dtype: type[np.floating] | None = None) -> tuple[Array, Array]:
    """The eigensolver's share of the error, and the residual that gives vectors good to about √tol.

    With a ``dtype``, neither goes below its noise.
    """
    errors = allowed_errors(gaps, tol) / 4
    residuals = 0.3 * np.sqrt(tol) * np.clip(1 - gaps, SMALLEST_EIGENVALUE, max(gaps.max(), SMALLEST_EIGENVALUE))
    # A vector of gap θ has at most √(θ/λ) of a mode of gap λ, so at rounding level it is as good as it can be.
    residuals = np.where(gaps < _ROUNDING, np.maximum(residuals, 1e-8), residuals)
    least_error, least_residual = _NOISE[np.dtype(dtype)] if dtype else (0, 0)
    return np.maximum(errors, least_error), np.maximum(residuals, least_residual)


def sinkhorn_target(tol: float) -> float:
    """An error δ in log u changes each rate by a small multiple of δ, relative to itself."""
    return max(tol / 10, 1e-14)


def float32_suffices(gaps: Array, tol: float, distinct: float, copies: float) -> bool:
    """Rounding averages out over ``distinct`` samples, but adds up over the ``copies`` of each."""
    errors, residuals = lanczos_targets(gaps, tol)
    least_error, least_residual = _NOISE[np.dtype(np.float32)]
    row_error = 3e-7 * np.sqrt(min(copies, 256))
    return bool(
        tol >= max(3e-5, 20 * row_error)
        and errors.min() >= max(least_error, row_error / np.sqrt(distinct))
        and residuals.min() >= max(least_residual, row_error)
    )
