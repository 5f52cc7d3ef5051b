"""Ensembles: a dimension each of whose entries is a trajectory."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.errors import InputError
from dmapdist.inputs.fields.meanings import is_ensemble
from dmapdist.inputs.formats.request import Request
from dmapdist.inputs.samples import FILE, INPUT_ROW

MEMBER = {"long_name": "member of the ensemble"}


def member_dimension(array: xr.DataArray, samples: Any, request: Request) -> Any:
    others, like = [dim for dim in array.dims if dim != samples], request.like
    asked = like.stacked if like else request.trajectory
    if asked in others:
        return asked
    for dim in others:
        if not is_ensemble(dim, array) or array.sizes[dim] == 1 or request.trajectory is False:
            continue
        if like is None:
            raise InputError(
                f"The dimension {dim!r} of {request.name} looks like an ensemble. Give trajectory={dim!r} "
                "(--trajectory) to make each member a trajectory, or trajectory=False (none) to make them features."
            )
        if like.fields() and all(dim not in grid.sizes for _, grid, _ in like.fields()):
            return dim
    return None


def member_labels(array: xr.DataArray, request: Request, dim: Any = None) -> dict[str, Any]:
    """Which member an array is, where a single one was selected."""
    return {
        str(name): label.values.astype(object) if label.dtype.kind == "U" else label.values
        for name, label in array.coords.variables.items()
        if not label.ndim and (name in (dim, request.trajectory) or is_ensemble(name, array))
    }


def match_members(array: xr.DataArray, result: xr.Dataset, dim: str, what: str) -> xr.DataArray | None:
    """Each sample's own entry of a field over an ensemble. None if the field has no members to match."""
    labels = {name: label for name, label in result.coords.variables.items() if label.dims == (dim,)}
    for member in (other for other in array.dims if other != dim):
        if member in labels:
            members = _find(array, member, labels[member].values, what)
        elif FILE in labels and is_ensemble(member, array):
            members = labels[FILE].values
            if array.sizes[member] != members.max() + 1:
                raise InputError(f"{what} has {array.sizes[member]} members, and the fit had {members.max() + 1}.")
        else:
            continue
        if dim in array.indexes and dim in labels:
            rows = _find(array, dim, labels[dim].values, what)
        else:
            rows = labels[INPUT_ROW].values if INPUT_ROW in labels else np.arange(len(members))
            if (rows // array.sizes[dim] != pd.factorize(members)[0]).any():
                raise InputError(f"{what} has no labels along {dim!r}, and its members are not as long as the fit's.")
            rows = rows % array.sizes[dim]
        bare = array.drop_vars([name for name, label in array.coords.items() if {dim, member} & set(label.dims)])
        return bare.isel({dim: xr.Variable(dim, rows), member: xr.Variable(dim, members)}).transpose(dim, ...)
    return None


def _find(array: xr.DataArray, dim: Any, wanted: Any, what: str) -> Any:
    index = array.get_index(dim)
    if not index.is_unique:
        raise InputError(f"{what} has the same label twice along {dim!r}.")
    found = index.get_indexer(wanted)
    if (found < 0).any():
        raise InputError(f"{what} has no entry for {wanted[np.argmin(found)]} along {dim!r}.")
    return found
