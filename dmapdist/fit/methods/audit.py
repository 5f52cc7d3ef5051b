"""The evidence that an approximate method must show before it publishes.

Its rates must agree within ``tol`` at two resolutions. As an independent check, exact kernel rows at a
few samples, half of them from the sparsest regions, must satisfy the equations that define the answer.
"""

from dataclasses import dataclass

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import ConvergenceError
from dmapdist.native.tiles.exact_rows import merge_scaled_rows
from dmapdist.progress import log
from dmapdist.solvers.accuracy import allowed_pointwise


class AuditMiss(ConvergenceError):
    """An approximation is not good enough. A finer one, or another method, may be."""

    def __init__(self, message: str, excess: float = 10.0) -> None:
        super().__init__(message)
        self.excess = excess
        """How many times too large the error was."""


def check_agreement(disagreement: float, tol: float) -> None:
    """``disagreement`` is between two resolutions, as a multiple of what ``tol`` allows."""
    if not disagreement <= 1:
        raise AuditMiss(
            f"rates at two resolutions differ by {disagreement * tol:.1e}, and tol is {tol:g}", disagreement
        )


def choose_rows(degrees: Array, samples: float) -> Array:
    """Indices into a sample in random order, given Ku there. Each costs a look at every sample."""
    count = int(np.clip(4e6 / samples, 2, 16))
    return np.union1d(np.arange(min(count, len(degrees))), np.argsort(degrees)[:count])


@dataclass(frozen=True)
class Audit:
    """What the method claims at the audited samples."""

    degrees: Array
    vectors: Array
    gaps: Array
    tol: float
    disagreement: float

    def __call__(self, exact_parts: list[tuple[Array, Array]]) -> dict[str, float]:
        """The figures to store, given each piece's part of the exact sums of [Ku, K(uφ)]."""
        shift, sums = merge_scaled_rows(exact_parts)
        scaling = float(np.abs(shift + np.log(sums[:, 0] / self.degrees)).max())
        residuals = sums[:, 1:] / sums[:, :1] - (1 - self.gaps) * self.vectors
        modes = float((np.abs(residuals) / np.maximum(np.abs(self.vectors), 1)).max())
        excess = max(scaling / (10 * self.tol), modes / (2 * allowed_pointwise(self.gaps, self.tol)))
        summary = f"at {len(sums)} exact rows Ku is off by {scaling:.1e} and P phi - mu phi is {modes:.1e}"
        if not excess <= 1:
            raise AuditMiss(summary, excess)
        log.info("audit: rates at two resolutions differ by %.1e; %s", self.disagreement * self.tol, summary)
        return {
            "audit_rate_difference": self.disagreement * self.tol,
            "audit_rows": len(sums),
            "audit_scaling_residual": scaling,
            "audit_mode_residual": modes,
        }
