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
    from dmapdist.analysis.averages import free_energy, patterns
    from dmapdist.analysis.clustering import cluster
    from dmapdist.analysis.coordinates import embed, pseudotime
    from dmapdist.analysis.evolution import apply_function, evolve
    from dmapdist.analysis.forecasting import forecast, timescales
    from dmapdist.analysis.hodge import hodge_fields, hodge_spectrum
    from dmapdist.analysis.interpolation import extend, gradient, transform
    from dmapdist.analysis.regression import independent_modes, inverse_transform
    from dmapdist.analysis.sweeping import sweep
    from dmapdist.analysis.transitions import committor, passage_time
    from dmapdist.pipeline.fit import diffusion_map
    from dmapdist.storage.result import open_result
    from dmapdist.storage.sources import open_points

# Imported on first use, so that the command line's help does not wait for the numerical libraries.
_LAZY = {
    "DiffusionMap": "interfaces.estimator",
    "apply_function": "analysis.evolution",
    "cluster": "analysis.clustering",
    "committor": "analysis.transitions",
    "diffusion_map": "pipeline.fit",
    "embed": "analysis.coordinates",
    "evolve": "analysis.evolution",
    "extend": "analysis.interpolation",
    "forecast": "analysis.forecasting",
    "free_energy": "analysis.averages",
    "gradient": "analysis.interpolation",
    "hodge_fields": "analysis.hodge",
    "hodge_spectrum": "analysis.hodge",
    "independent_modes": "analysis.regression",
    "inverse_transform": "analysis.regression",
    "open_points": "storage.sources",
    "open_result": "storage.result",
    "passage_time": "analysis.transitions",
    "patterns": "analysis.averages",
    "pseudotime": "analysis.coordinates",
    "sweep": "analysis.sweeping",
    "timescales": "analysis.forecasting",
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
    "apply_function",
    "cluster",
    "committor",
    "diffusion_map",
    "embed",
    "evolve",
    "extend",
    "forecast",
    "free_energy",
    "gradient",
    "hodge_fields",
    "hodge_spectrum",
    "independent_modes",
    "inverse_transform",
    "open_points",
    "open_result",
    "passage_time",
    "patterns",
    "pseudotime",
    "sweep",
    "timescales",
    "transform",
]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("dmapdist.interfaces.plots")
    if name not in _LAZY:
        raise AttributeError(f"module 'dmapdist' has no attribute {name!r}")
    return getattr(import_module(f"dmapdist.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY, "plots"})
