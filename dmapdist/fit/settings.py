"""The mathematical settings of a fit, checked before any data is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.checks import check, check_whole, is_number, is_positive
from dmapdist.errors import SettingsError
from dmapdist.inputs.prepare.metrics import maps_rows
from dmapdist.kernels import Kernel, as_kernel

METHODS = ("auto", "blocks", "grid", "landmarks", "sparse")
MOST_MODES = 2000
Period = float | Sequence[float | None] | None


@dataclass(frozen=True)
class Settings:
    """See ``diffusion_map`` for their meanings."""

    n_modes: int = 10
    epsilon: float | str = "auto"
    alpha: float | None = None
    period: Period = None
    kernel: Any = "auto"
    method: str = "auto"
    tol: float = 1e-4
    min_cluster_size: int | None = None
    seed: int = 0
    max_products: int = 2000
    target: str | None = None
    """Only its kind; the job holds the rest."""

    def __post_init__(self) -> None:
        check_whole("n_modes", self.n_modes, 1, MOST_MODES)
        check_whole("seed", self.seed, 0, 2**63 - 1)
        check_whole("max_products", self.max_products, 1)
        if self.min_cluster_size is not None:
            check_whole("min_cluster_size", self.min_cluster_size, 1, 10_000)
        check(
            "epsilon", self.epsilon, self.epsilon == "auto" or is_positive(self.epsilon), "a positive number or 'auto'"
        )
        check("alpha", self.alpha, self.alpha is None or is_number(self.alpha, -4, 4), "None or a number from -4 to 4")
        check("method", self.method, self.method in METHODS, f"one of {', '.join(METHODS)}")
        check("tol", self.tol, is_number(self.tol, 1e-12, 0.5), "a number from 1e-12 to 0.5")
        valid = all(period is None or is_positive(period) for period in self._given_periods())
        check("period", self.period, valid, "a positive number, or a positive number or None per feature")
        kernel = self.kernel_object
        if not kernel.has_epsilon and self.epsilon != "auto":
            raise SettingsError(f"The {kernel.name} kernel has no epsilon. A numeric epsilon means the fixed Gaussian.")
        if self.method not in ("auto", *kernel.methods):
            served = "only kernels with a sparse matrix" if self.method == "sparse" else "only the Gaussian kernel"
            raise SettingsError(f"The {self.method} method serves {served}, not the {kernel.name} one.")
        if self.target and (self.alpha is not None or not kernel.takes_target):
            raise SettingsError("A target density needs the Gaussian kernel with Sinkhorn weights, so no alpha.")
        if self.period is not None and not kernel.has_points:
            raise SettingsError("A period makes no sense with precomputed affinities.")
        if self.period is not None and maps_rows(kernel.metric):
            raise SettingsError(f"A period makes no sense with the {kernel.metric} metric.")

    @property
    def kernel_object(self) -> Kernel:
        return as_kernel(self.kernel)

    def periods(self, features: int) -> Array:
        """One per feature, with 0 for an open axis."""
        given = [period or 0.0 for period in self._given_periods()]
        if np.ndim(np.asarray(self.period, object)) and len(given) != features:
            raise SettingsError(f"period has {len(given)} entries, but the points have {features} features.")
        return np.full(features, given, np.float64)

    def _given_periods(self) -> list[Any]:
        return list(np.asarray(self.period, object).reshape(-1))
