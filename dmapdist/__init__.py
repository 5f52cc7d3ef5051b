"""Exact diffusion maps with Sinkhorn weights, out of core, on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dmapdist.errors import (
    BandwidthError,
    ConvergenceError,
    DmapError,
    InputError,
    ResourceError,
    SettingsError,
    TransientError,
)
from dmapdist.kernel_types import AdaptiveKernel, AutoKernel, GaussianKernel, RadialKernel, VariableKernel
from dmapdist.resources import Resources
from dmapdist.version import __version__

if TYPE_CHECKING:
    from dmapdist.analysis.interpolation import extend, gradient, transform
    from dmapdist.pipeline.fit import diffusion_map
    from dmapdist.storage.result import open_result
    from dmapdist.storage.sources import open_points

# Imported on first use, so that the command line's help does not wait for the numerical libraries.
_LAZY = {
    "DiffusionMap": "interfaces.estimator",
    "diffusion_map": "pipeline.fit",
    "extend": "analysis.interpolation",
    "gradient": "analysis.interpolation",
    "open_points": "storage.sources",
    "open_result": "storage.result",
    "to_anndata": "interfaces.anndata",
    "transform": "analysis.interpolation",
}

# Without the interfaces, so that ``import *`` needs none of the optional extras.
__all__ = [
    "AdaptiveKernel",
    "AutoKernel",
    "BandwidthError",
    "ConvergenceError",
    "DmapError",
    "GaussianKernel",
    "InputError",
    "RadialKernel",
    "ResourceError",
    "Resources",
    "SettingsError",
    "TransientError",
    "VariableKernel",
    "__version__",
    "diffusion_map",
    "extend",
    "gradient",
    "open_points",
    "open_result",
    "transform",
]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("dmapdist.interfaces.plots")
    if name not in _LAZY:
        raise AttributeError(f"module 'dmapdist' has no attribute {name!r}")
    return getattr(import_module(f"dmapdist.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
