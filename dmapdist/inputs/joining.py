"""Put several sources end to end."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.errors import InputError
from dmapdist.inputs.fields.members import MEMBER
from dmapdist.inputs.formats.request import Opened, Request
from dmapdist.inputs.matching import listed, match_features, take_features
from dmapdist.inputs.points import Points
from dmapdist.inputs.samples import FILE, slice_samples
from dmapdist.inputs.views import in_steps, join_rows
from dmapdist.inputs.weighting import unbiased

Read = list[tuple[str, list[Opened]]]
"""Each source's name, and its one table or the members of its ensemble."""


def end_to_end(read: Read, request: Request, kt: float | None) -> Points:
    """The rows of each source in turn. Those of one member of an ensemble come together."""
    runs, files = [], 0
    for name, each in read:
        runs += [(name, replace(one, points=_numbered(one.points, files)) if len(read) > 1 else one) for one in each]
        if len(read) > 1 and (last := runs[-1][1].points).count:
            files = int(last.sample_labels[FILE][-1]) + 1
    members = [one.points.sample_labels.get(one.points.recipe.stacked or "") for _, one in runs]
    order = pd.factorize(np.array([str(member[:1].values) if member is not None else "" for member in members]))[0]
    names, opened = zip(*(runs[i] for i in np.argsort(order, kind="stable")), strict=True)
    _check_alike(opened, names, request)

    first = opened[0].points
    parts = [match_features(one.points, first.recipe, first.features, n) for one, n in zip(opened, names, strict=True)]
    if rows := request.options.get("rows"):
        starts = itertools.accumulate((part.count for part in parts), initial=0)
        parts = [slice_samples(p, slice(*rows), at, n) for p, at, n in zip(parts, starts, names, strict=False)]
    if kt is not None:
        biased = [replace(one, points=part) for one, part in zip(opened, parts, strict=True)]
        parts = unbiased(biased, kt, request.options)
    points = parts[0] if len(parts) == 1 else _join(parts, names)
    if files == len(read) > 1:
        points.sample_labels[FILE].attrs["names"] = [name for name, _ in read]
    for key, label in list(points.sample_labels.items()):
        # Reanalyses call themselves member 0.
        if (
            label.attrs == MEMBER
            and not opened[0].ingested
            and key not in (request.trajectory, points.recipe.stacked)
            and _is_constant(key, parts)
        ):
            del points.sample_labels[key]
    if request.gaps and points.recipe.grid and not request.like:
        points = _without_empty_cells(points)
    reading = points.recipe.reading | ({"rows": rows} if rows else {})
    is_biased = kt is not None or any(part.recipe.biased for part in parts)
    return replace(points, recipe=replace(points.recipe, biased=is_biased, reading=reading))


def _is_constant(key: str, parts: list[Points]) -> bool:
    return len({str(part.sample_labels[key][:1].values) for part in parts}) == 1


def _numbered(points: Points, first: int) -> Points:
    own = points.sample_labels.get(FILE)
    ingested = own is not None and own.dtype.kind == "i"  # and numbered already
    numbers = own.data + first if own is not None and ingested else np.broadcast_to(np.int32(first), points.count)
    label = xr.Variable(points.sample_dim, numbers, {"long_name": "number of the input, from 0"})
    return replace(points, sample_labels=points.sample_labels | {FILE: label})


def _check_alike(opened: Sequence[Opened], names: Sequence[str], request: Request) -> None:
    first = opened[0]
    for one, name in zip(opened, names, strict=True):
        (ours, our_units), (theirs, their_units) = first.quantity, one.quantity
        if ours and theirs and ours != theirs:
            raise InputError(
                f"{names[0]} holds {ours!r} and {name} holds {theirs!r}, so one cannot continue the other. To have "
                f"both in each sample, give variable=[{ours!r}, {theirs!r}] (--variable {ours},{theirs}). "
                "If they are the same quantity, give them the same name."
            )
        if our_units and their_units and our_units != their_units:
            raise InputError(f"The units in {name} are {their_units!r}, but those in {names[0]} are {our_units!r}.")
        if first.points.recipe.grid and one.points.features > first.points.features and not request.like:
            raise InputError(f"{name} has values in cells where {names[0]} has none. Mask those throughout.")


def _join(parts: list[Points], names: Sequence[str]) -> Points:
    first = parts[0]
    for part, name in zip(parts, names, strict=True):
        if part.period != first.period:
            raise InputError(f"The periods in {name} are {part.period}, but those in {names[0]} are {first.period}.")
        if (part.weights is None) != (first.weights is None):
            raise InputError(f"Only one of {names[0]} and {name} has weights.")
    shared = [key for key in first.sample_labels if all(key in part.sample_labels for part in parts)]
    labels = {}
    for key in shared:
        arrays = [part.sample_labels[key].data for part in parts]
        if len({array.dtype.kind in "biuf" or array.dtype.kind for array in arrays}) > 1:
            raise InputError(f"The label {key!r} is of different kinds in the inputs.")
        units = {str(part.sample_labels[key].attrs.get("units")) for part in parts} - {"None"}
        if len(units) > 1:
            raise InputError(f"The label {key!r} has different units in the inputs: {listed(sorted(units))}.")
        labels[key] = xr.Variable(first.sample_dim, join_rows(arrays), first.sample_labels[key].attrs)
    return replace(
        first,
        values=join_rows([part.values for part in parts]),
        weights=None if first.weights is None else join_rows([part.weights for part in parts]),
        chunk_rows=1,
        costly=any(part.costly for part in parts),
        sample_labels=labels,
    )


def _without_empty_cells(points: Points) -> Points:
    seen = np.zeros(points.features, bool)
    for block in in_steps(points.values):
        if (seen := seen | ~np.isnan(block).all(axis=0)).all():
            break
    return take_features(points, np.flatnonzero(seen))
