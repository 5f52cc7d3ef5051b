"""Read one source or several into one table, with its weights, labels and time order."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Number, Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.errors import InputError
from dmapdist.inputs.formats.arrays import sliceable
from dmapdist.inputs.formats.dispatch import is_path, read_source
from dmapdist.inputs.formats.request import Opened, Request, natural_order
from dmapdist.inputs.formats.tables import column_values, is_time_name
from dmapdist.inputs.matching import match_features
from dmapdist.inputs.points import Points
from dmapdist.inputs.timeline import find_timeline
from dmapdist.inputs.views import in_steps, is_dask, join_rows, spool
from dmapdist.inputs.weighting import from_logarithms, undo_bias
from dmapdist.progress import log
from dmapdist.storage.locations import Location

FILE = "file"
"""The label that numbers the sources, where there are several."""


@dataclass(frozen=True)
class Roles:
    """What the arguments of ``open_points`` with these names say about each sample."""

    weights: Any = None
    log_weights: Any = None
    kt: float | None = None
    trajectory: Any = None
    time: Any = None
    ordered: bool = False
    """The rows must be a series, so times that are out of order are an error."""
    usual: Mapping[str, str] = field(default_factory=dict)
    """The names that the time and the trajectory had in an earlier fit."""

    @property
    def weighted(self) -> bool:
        return any(given is not None for given in (self.weights, self.log_weights, self.kt))


def collect(
    source: Any, request: Request, roles: Roles, storage_options: dict[str, Any] | None
) -> tuple[Points, list[Opened]]:
    """The points, and each source as it was read."""
    sources = _expand(source, storage_options)
    opened = [read_source(sources[0], request, storage_options)]
    request = replace(request, learnt=request.learnt or opened[0].points.recipe.learnt)
    opened += [read_source(one, request, storage_options) for one in sources[1:]]
    for name in ("weights", "log_weights"):
        if not roles.weighted and any(one.ingested and name in one.named for one in opened):
            request, roles = replace(request, weights=(name,)), replace(roles, **{name: name})  # type: ignore[arg-type]
    parts = [_annotate(one, request, roles) for one in opened]
    names = [str(Location.of(one, storage_options)) if is_path(one) else f"input {i}" for i, one in enumerate(sources)]
    first = parts[0]
    parts = [match_features(part, first.recipe, first.features, name) for part, name in zip(parts, names, strict=True)]
    if roles.kt is not None:
        runs = [replace(one, points=part) for one, part in zip(opened, parts, strict=True)]
        weights = undo_bias(runs, roles.kt, request.options)
        parts = [replace(part, weights=own) for part, own in zip(parts, weights, strict=True)]
    points = parts[0] if len(parts) == 1 else _join(parts, names)
    biased = roles.kt is not None or any(part.recipe.biased for part in parts)
    points = replace(points, recipe=replace(points.recipe, biased=biased))

    for given in (roles.weights, roles.log_weights):
        if given is not None and not isinstance(given, str):
            points = replace(points, weights=per_sample(points, given, "weights"))
    if roles.log_weights is not None:
        points = from_logarithms(points)
    return _order(points, roles), opened


def per_sample(points: Points, values: Any, what: str) -> Any:
    """``values`` as an array, after checking that any labels it has are those of the points."""
    ours = points.sample_labels.get(points.sample_dim)
    theirs = values.coords.variables.get(points.sample_dim) if isinstance(values, xr.DataArray) else None
    if isinstance(values, pd.Series):
        # A default index says nothing about which row is which.
        unlabelled = isinstance(values.index, pd.RangeIndex) or values.index.nlevels > 1
        theirs = None if unlabelled else xr.Variable(points.sample_dim, column_values(values.index.to_series()))
        values = column_values(values)
    if ours is not None and theirs is not None and not ours.equals(theirs):
        raise InputError(f"The {what} and the points have different labels along {points.sample_dim!r}.")
    values = sliceable(values, f"the {what}")
    if tuple(values.shape) != (points.count,):
        raise InputError(f"There are {points.count:,} samples, but the {what} have the shape {values.shape}.")
    return values


def _expand(source: Any, storage_options: dict[str, Any] | None) -> list[Any]:
    several = isinstance(source, list | tuple) and source and all(is_path(one) or _is_table(one) for one in source)
    found = []
    for one in source if several else [source]:
        location = Location.of(one, storage_options) if is_path(one) and "*" in os.fspath(one) else None
        if location is None or not glob.has_magic(location.path) or location.exists():
            found.append(one)
            continue
        paths = sorted(location.filesystem.glob(location.path), key=natural_order)
        if not paths:
            raise InputError(f"Nothing matches {location}.")
        found += [location.filesystem.unstrip_protocol(path) for path in paths]
    return found


def _is_table(source: Any) -> bool:
    """And not a row of one."""
    return source.ndim >= 2 if hasattr(source, "ndim") else not isinstance(source, Number | Sequence | None)


def _annotate(opened: Opened, request: Request, roles: Roles) -> Points:
    """One source's points, with the labels and weights that it names."""
    points, named = opened.points, opened.named
    usual = ["time", "trajectory", *roles.usual.values()]
    unasked = [name for name in usual if name in named and tuple(named[name].shape) == (points.count,)]
    labels = dict(points.sample_labels)
    for name in [name for name in (*request.labels, *unasked) if name not in labels]:
        labels[name] = _label(points, request.find(named, name), f"labels {name!r}")
    reading = {key: name for key in ("time", "trajectory") if isinstance(name := getattr(roles, key), str)}
    reading |= {"variable": opened.variable} if opened.variable else {}
    recipe = replace(points.recipe, reading=points.recipe.reading | reading)
    points = replace(points, sample_labels=labels, recipe=recipe)

    names = request.weights or (opened.biases if len(opened.biases) == 1 else ())
    if "weights" in named and not (roles.weighted or opened.ingested or request.like):
        log.warning("The input's variable 'weights' is not used. To use it: weights='weights' (--weights).")
    terms = [replace(points, weights=per_sample(points, request.find(named, name), "weights")) for name in names]
    if len(terms) > 1:
        blocks = zip(*(in_steps(term.weights) for term in terms), strict=True)
        terms = [replace(points, weights=spool(np.sum(block, axis=0) for block in blocks))]
    return terms[0] if terms else points


def _label(points: Points, values: Any, what: str) -> xr.Variable:
    array = per_sample(points, values, what)
    data = array if isinstance(array, np.ndarray) or is_dask(array) else spool(in_steps(array))
    return xr.Variable(points.sample_dim, data)


def _join(parts: list[Points], names: list[str]) -> Points:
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
        labels[key] = xr.Variable(first.sample_dim, join_rows(arrays), first.sample_labels[key].attrs)
    numbers, offset = [], 0
    for part in parts:
        own = part.sample_labels.get(FILE)
        if own is not None and own.dtype.kind == "i":  # ingest numbered several already
            numbers.append(own.data + offset)
        else:
            numbers.append(np.broadcast_to(np.int32(offset), part.count))
        offset = int(numbers[-1][-1]) + 1 if part.count else offset
    labels[FILE] = xr.Variable(first.sample_dim, join_rows(numbers), {"long_name": "number of the input, from 0"})
    return replace(
        first,
        values=join_rows([part.values for part in parts]),
        weights=None if first.weights is None else join_rows([part.weights for part in parts]),
        chunk_rows=1,
        sample_labels=labels,
    )


def _order(points: Points, roles: Roles) -> Points:
    """Find the timeline, if the rows have one."""
    if roles.time is False:
        return points
    labels = dict(points.sample_labels)
    chosen = {role: labels[name] for role, name in roles.usual.items() if name in labels}
    for role in ("time", "trajectory"):
        given = getattr(roles, role)
        if isinstance(given, str):
            chosen[role] = labels[given]
        elif given is not None and not isinstance(given, Real):
            chosen[role] = labels[role] = _label(points, given, f"{role} labels")
    dated = (label for name, label in labels.items() if is_time_name(name) or label.dtype.kind == "M")
    time: Any = (
        roles.time if isinstance(roles.time, Real) else chosen.get("time", labels.get("time", next(dated, None)))
    )
    files = labels.get(FILE)
    several = files is not None and files.dtype.kind == "i" and points.count and files[0] != files[-1]
    ends = [chosen.get("trajectory", labels.get("trajectory")), files if several else None]
    runs = [] if roles.trajectory is False else [run for run in ends if run is not None]
    points = replace(points, sample_labels=labels)
    if time is None and not runs and roles.trajectory is None:
        return points
    try:
        return replace(points, timeline=find_timeline(points.count, time, runs))
    except InputError as error:
        if roles.ordered or roles.time is not None:
            raise
        log.info("The rows are not taken as a series. %s", error)
        return points
