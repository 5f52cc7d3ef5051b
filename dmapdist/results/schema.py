"""The result's variables, declared once, and the Dataset made of them."""

import re
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dmapdist.inputs.points import PREPARED, Points
from dmapdist.inputs.prepare import recipe
from dmapdist.version import __version__

FORMAT_VERSION = 2
SAMPLE = "sample"
"""Stands for the sample dimension, which keeps the name it had in the input."""


class Declared(NamedTuple):
    dims: tuple[str, ...]
    long_name: str
    units: str = "1"


_PER_EPSILON = "1/(units of epsilon)"
VARIABLES = {
    "eigenvalue": Declared(("mode",), "eigenvalue mu of the Markov matrix"),
    "rate": Declared(("mode",), "decay rate -ln(mu)/epsilon, not in physical time", _PER_EPSILON),
    "rate_stderr": Declared(("mode",), "sampling error of the rate; NaN where there is no honest figure", _PER_EPSILON),
    "rate_tolerance": Declared(("mode",), "bound on the rate's distance from the exact operator's", _PER_EPSILON),
    "unresolved": Declared(("mode",), "the rate cannot be told from zero"),
    "residual": Declared(("mode",), "norm of P phi - mu phi under the stationary law"),
    "eigenvector": Declared((SAMPLE, "mode"), "eigenvector phi, of unit norm under the stationary law"),
    "weight": Declared((SAMPLE,), "sample weight w in the operator"),
    "scaling": Declared((SAMPLE,), "kernel scaling u"),
    "stationary": Declared((SAMPLE,), "stationary probability pi"),
    "isolated": Declared((SAMPLE,), "a stray: it has no mass in the modes, which are harmonic there"),
    "island": Declared((SAMPLE,), "from 1, the group of strays that the chain never enters or leaves; else 0"),
    "fit_row": Declared((SAMPLE,), "the sample's row when it was fitted"),
    "points": Declared((SAMPLE, "feature"), PREPARED, "as in the input"),
    "width": Declared((SAMPLE,), "the kernel's own width at the sample", "as in the input"),
    "radius": Declared((SAMPLE,), "distance to the last neighbour", "as in the input"),
    "representative": Declared((SAMPLE,), "row that stands for this sample and its copies in the graph"),
    "neighbor": Declared((SAMPLE, "neighbor_rank"), "rows of the nearest distinct samples with weight; -1 for none"),
    "landmark_points": Declared(("landmark", "feature"), "samples that stand in for all of them", "as in the input"),
    "landmark_charges": Declared(("landmark", "charge"), "coefficients of Ku, K1 and each K(u phi) on the landmarks"),
    "rotation": Declared(("unaligned_mode", "mode"), "share of each eigenvector in each aligned mode"),
    "profile": Declared(("profile_point",), "radial profile at even steps from 0 to the cutoff"),
    "affinity_data": Declared(("affinity_entry",), "the given affinities in compressed rows: values"),
    "affinity_indices": Declared(("affinity_entry",), "the given affinities in compressed rows: columns"),
    "affinity_indptr": Declared(("affinity_pointer",), "the given affinities in compressed rows: row starts"),
    "sinkhorn_residual": Declared(("sinkhorn_step",), "largest |log(u Ku)| after each product"),
    "lanczos_residual": Declared(("lanczos_step",), "largest residual of a wanted mode after each product"),
}
_RESERVED = {"mode", "feature", "segment", *VARIABLES, *recipe.NAMES}


def sample_dimension(points: Points) -> str:
    return storable_name(points.sample_dim, _RESERVED)


def make_variable(name: str, data: Any, sample_dim: str) -> xr.Variable:
    dims, long_name, units = VARIABLES[name]
    dims = tuple(sample_dim if dim == SAMPLE else dim for dim in dims)
    return xr.Variable(dims, data, {"long_name": long_name, "units": units})


def make_dataset(points: Points, variables: dict[str, Any], attributes: dict[str, Any]) -> xr.Dataset:
    """A result with the input's labels. A label whose name is taken gets the prefix ``input_``."""
    sample_dim = sample_dimension(points)
    modes = np.arange(1, len(variables["rate"]) + 1)
    coords = {"mode": xr.Variable("mode", modes, {"long_name": "mode number", "units": "1"})}
    for name, label in points.sample_labels.items():
        stored = sample_dim if name == points.sample_dim else storable_name(name, {*_RESERVED, *coords, sample_dim})
        coords[stored] = xr.Variable(sample_dim, label.data, label.attrs)
    for name, label in points.feature_labels.items():
        coords[name if name == "feature" else storable_name(name, {*_RESERVED, *coords, sample_dim})] = label
    if points.timeline is not None:
        coords["segment"] = points.timeline.label(sample_dim)
        attributes = {**attributes, "time_step": points.timeline.step, "time_units": points.timeline.units}
    prepared = points.recipe.to_dataset()
    return xr.Dataset(
        {name: make_variable(name, variables[name], sample_dim) for name in VARIABLES if name in variables}
        | {str(name): variable.variable for name, variable in prepared.data_vars.items()},
        coords | {str(name): label for name, label in prepared.coords.variables.items()},
        {**attributes, **prepared.attrs, "format_version": FORMAT_VERSION, "dmapdist_version": __version__},
    )


def storable_name(name: str, taken: Container[str]) -> str:
    """A name that Zarr can use as a folder, and that xarray can list among the coordinates."""
    name = re.sub(r"[\s/\\:\x00-\x1f]+", "_", name)
    while name in taken or name in ("", "zarr.json") or name.startswith("."):
        name = f"input_{name}"
    return name
