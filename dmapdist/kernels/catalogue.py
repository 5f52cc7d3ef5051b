"""Kernels with settings of their own, for ``diffusion_map(kernel=...)``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from dmapdist.checks import check, check_whole, is_number
from dmapdist.errors import SettingsError

METRICS = ("euclidean", "cosine")


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """With ``metric="cosine"``, each sample is scaled to unit length, so that d² = 2(1 − cos θ)."""

    name: ClassVar[str]
    metric: str = "euclidean"

    def __post_init__(self) -> None:
        check("metric", self.metric, self.metric in METRICS, f"one of {', '.join(METRICS)}")


@dataclass(frozen=True)
class AutoKernel(Kernel):
    """The Gaussian where it gives well-spread modes at a fair cost, and otherwise the adaptive kernel."""

    name = "auto"


@dataclass(frozen=True)
class GaussianKernel(Kernel):
    """exp(−d²/2ε)."""

    name = "gaussian"


@dataclass(frozen=True)
class AdaptiveKernel(Kernel):
    """exp(−d²/(r_i r_j)) on the symmetrised graph of nearest neighbours, with a unit diagonal.

    r_i is the distance to neighbour number ``neighbors / 3``. Copies of a point count as one neighbour.
    There is no ε, and rates are per step.
    """

    name = "adaptive"
    neighbors: int = 15

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("neighbors", self.neighbors, 2, 1000)


@dataclass(frozen=True)
class VariableKernel(Kernel):
    """Berry and Harlim's exp(−d²/(2ε r_i r_j)), with r = (density / its largest value)^beta.

    ``dimension`` is the intrinsic one, by default estimated. Without an ``alpha``, the fit takes the one
    that gives Sinkhorn's generator, ½Δ + ½∇log ρ·∇.
    """

    name = "variable"
    beta: float = -0.5
    dimension: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check("beta", self.beta, is_number(self.beta, -1, 0), "a number from -1 to 0")
        valid = self.dimension is None or is_number(self.dimension, 1e-3, 20)
        check("dimension", self.dimension, valid, "a number above 0 and at most 20")


@dataclass(frozen=True)
class RadialKernel(Kernel):
    """profile(d/√ε) up to d/√ε = cutoff, and 0 beyond.

    ``profile`` maps an array to values that are not negative, and is positive at 0. Rates are those of
    the generator when it has unit variance along each direction of the data.
    """

    name = "radial"
    profile: Callable[[Any], Any]
    cutoff: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (callable(self.profile) and 0 < self.cutoff < float("inf")):
            raise SettingsError("A radial kernel needs a function and a positive cutoff.")


@dataclass(frozen=True)
class PrecomputedKernel(Kernel):
    """The input is itself a symmetric sparse matrix of affinities. Rates are per step."""

    name = "precomputed"


NAMED = {kind.name: kind for kind in (AutoKernel, GaussianKernel, AdaptiveKernel, VariableKernel, PrecomputedKernel)}
WITHOUT_EPSILON = (AdaptiveKernel.name, PrecomputedKernel.name)


def stored_kernel(attributes: Mapping[str, Any]) -> Kernel:
    """The kernel that a result's attributes describe."""
    if attributes["kernel"] not in NAMED:
        raise SettingsError(f"A result does not hold its {attributes['kernel']} kernel's function. Pass kernel= again.")
    kind = NAMED[attributes["kernel"]]
    return kind(**{setting.name: attributes[setting.name] for setting in fields(kind)})


def as_kernel(kernel: Kernel | str) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if not isinstance(kernel, str) or kernel not in NAMED:
        raise SettingsError(f"kernel must be one of {', '.join(NAMED)}, or a kernel object, not {kernel!r}.")
    return NAMED[kernel]()
