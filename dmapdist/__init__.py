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
    from dmapdist.analysis.cells.fates import fates
    from dmapdist.analysis.cells.labels import transfer_labels
    from dmapdist.analysis.cells.pseudotime import pseudotime
    from dmapdist.analysis.cells.terminal_states import terminal_states
    from dmapdist.analysis.dynamics.forecasting import forecast
    from dmapdist.analysis.dynamics.koopman import koopman
    from dmapdist.analysis.dynamics.patterns import patterns
    from dmapdist.analysis.dynamics.reconstruction import reconstruct
    from dmapdist.analysis.dynamics.timescales import timescales
    from dmapdist.analysis.geometry.clustering import cluster
    from dmapdist.analysis.geometry.coordinates import embed
    from dmapdist.analysis.geometry.hodge import hodge_fields, hodge_spectrum
    from dmapdist.analysis.geometry.interpolation import extend, gradient, transform
    from dmapdist.analysis.geometry.regression import independent_modes, inverse_transform
    from dmapdist.analysis.geometry.sweeping import sweep
    from dmapdist.analysis.kinetics.evolution import apply_function, evolve
    from dmapdist.analysis.kinetics.free_energy import free_energy
    from dmapdist.analysis.kinetics.importance import feature_importance
    from dmapdist.analysis.kinetics.rates import transition_rate
    from dmapdist.analysis.kinetics.representatives import representatives
    from dmapdist.analysis.kinetics.transitions import committor, passage_time
    from dmapdist.fit.diffusion_map import diffusion_map
    from dmapdist.inputs.counts import open_counts
    from dmapdist.inputs.frames import open_frames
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
    "fates": "analysis.cells.fates",
    "feature_importance": "analysis.kinetics.importance",
    "forecast": "analysis.dynamics.forecasting",
    "free_energy": "analysis.kinetics.free_energy",
    "gradient": "analysis.geometry.interpolation",
    "hodge_fields": "analysis.geometry.hodge",
    "hodge_spectrum": "analysis.geometry.hodge",
    "independent_modes": "analysis.geometry.regression",
    "inverse_transform": "analysis.geometry.regression",
    "koopman": "analysis.dynamics.koopman",
    "open_counts": "inputs.counts",
    "open_frames": "inputs.frames",
    "open_points": "inputs.sources",
    "open_result": "results.stored",
    "passage_time": "analysis.kinetics.transitions",
    "patterns": "analysis.dynamics.patterns",
    "pseudotime": "analysis.cells.pseudotime",
    "reconstruct": "analysis.dynamics.reconstruction",
    "representatives": "analysis.kinetics.representatives",
    "sweep": "analysis.geometry.sweeping",
    "terminal_states": "analysis.cells.terminal_states",
    "timescales": "analysis.dynamics.timescales",
    "to_anndata": "interfaces.anndata",
    "transfer_labels": "analysis.cells.labels",
    "transform": "analysis.geometry.interpolation",
    "transition_rate": "analysis.kinetics.rates",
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
    "fates",
    "feature_importance",
    "forecast",
    "free_energy",
    "gradient",
    "hodge_fields",
    "hodge_spectrum",
    "independent_modes",
    "inverse_transform",
    "koopman",
    "open_counts",
    "open_frames",
    "open_points",
    "open_result",
    "passage_time",
    "patterns",
    "pseudotime",
    "reconstruct",
    "representatives",
    "sweep",
    "terminal_states",
    "timescales",
    "transfer_labels",
    "transform",
    "transition_rate",
]


def __getattr__(name: str) -> Any:
    if name in ("plots", "tl"):
        return import_module(f"dmapdist.interfaces.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'dmapdist' has no attribute {name!r}")
    return getattr(import_module(f"dmapdist.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY, "plots", "tl"})
