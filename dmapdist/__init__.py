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
from dmapdist.resources import Resources
from dmapdist.version import __version__

if TYPE_CHECKING:
    from dmapdist.analysis.cells.pseudotime import pseudotime
    from dmapdist.analysis.dynamics.forecasting import forecast
    from dmapdist.analysis.dynamics.patterns import patterns
    from dmapdist.analysis.dynamics.timescales import timescales
    from dmapdist.analysis.geometry.clustering import cluster
    from dmapdist.analysis.geometry.coordinates import embed
    from dmapdist.analysis.geometry.hodge import hodge_fields, hodge_spectrum
    from dmapdist.analysis.geometry.interpolation import extend, gradient, transform
    from dmapdist.analysis.geometry.regression import independent_modes, inverse_transform
    from dmapdist.analysis.geometry.sweeping import sweep
    from dmapdist.analysis.kinetics.evolution import apply_function, evolve
    from dmapdist.analysis.kinetics.free_energy import free_energy
    from dmapdist.analysis.kinetics.transitions import committor, passage_time
    from dmapdist.fit.diffusion_map import diffusion_map
    from dmapdist.inputs.sources import open_points
    from dmapdist.kernels import AdaptiveKernel, AutoKernel, GaussianKernel, RadialKernel, VariableKernel
    from dmapdist.results.stored import open_result

# Imported on first use, so that the command line's help does not wait for the numerical libraries.
_LAZY = {
    **dict.fromkeys(("AdaptiveKernel", "AutoKernel", "GaussianKernel", "RadialKernel", "VariableKernel"), "kernels"),
    "DiffusionMap": "interfaces.estimator",
    "apply_function": "analysis.kinetics.evolution",
    "cluster": "analysis.geometry.clustering",
    "committor": "analysis.kinetics.transitions",
    "diffusion_map": "fit.diffusion_map",
    "embed": "analysis.geometry.coordinates",
    "evolve": "analysis.kinetics.evolution",
    "extend": "analysis.geometry.interpolation",
    "forecast": "analysis.dynamics.forecasting",
    "free_energy": "analysis.kinetics.free_energy",
    "gradient": "analysis.geometry.interpolation",
    "hodge_fields": "analysis.geometry.hodge",
    "hodge_spectrum": "analysis.geometry.hodge",
    "independent_modes": "analysis.geometry.regression",
    "inverse_transform": "analysis.geometry.regression",
    "open_points": "inputs.sources",
    "open_result": "results.stored",
    "passage_time": "analysis.kinetics.transitions",
    "patterns": "analysis.dynamics.patterns",
    "fates": "analysis.cells.fates",
    "terminal_states": "analysis.cells.terminal_states",
    "transfer_labels": "analysis.cells.labels",
    "open_counts": "inputs.counts",
    "open_frames": "inputs.frames",
    "koopman": "analysis.dynamics.koopman",
    "reconstruct": "analysis.dynamics.reconstruction",
    "transition_rate": "analysis.kinetics.rates",
    "representatives": "analysis.kinetics.representatives",
    "feature_importance": "analysis.kinetics.importance",
    "pseudotime": "analysis.cells.pseudotime",
    "sweep": "analysis.geometry.sweeping",
    "timescales": "analysis.dynamics.timescales",
    "to_anndata": "interfaces.anndata",
    "transform": "analysis.geometry.interpolation",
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
    if name in ("plots", "tl"):
        return import_module(f"dmapdist.interfaces.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'dmapdist' has no attribute {name!r}")
    return getattr(import_module(f"dmapdist.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY, "plots"})
