"""Tables with named columns: which columns are coordinates, and reading those in batches."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import USUAL, Format, Opened, Request
from dmapdist.inputs.matching import listed
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.views import Spool, steps
from dmapdist.progress import log

HEAD_ROWS = 1000
Batches = Callable[[list[str]], Iterable[Mapping[str, Array]]]
"""Reads the named columns, a batch of rows at a time."""

_TIME = re.compile(r"(t|(?i:time|date|datetime|timestamp))(_[a-z]{1,3}| ?[(\[/].*)?")
_COUNTER = re.compile(
    r"unnamed: \d+|__index.*|#|(.*[_ .])?(id|no\.?|nr\.?|number|idx|index)|row|sample|frame|step|iteration"
    r"|year|month|day|labels?|cluster|class|group|batch|trajectory|traj|run|replica|walker|segment",
    re.IGNORECASE,
)
_WEIGHT = re.compile(r"(log[_ ]?|sample[_ ])?weights?|logw|(.*[._])?r?bias", re.IGNORECASE)
_MOST_UNASKED_TEXT = 2**20
_FEW_CODES, _MOST_CODES = 100, 2**14
_CHOOSE = "Name the coordinates with columns= (--columns)"


def read_frame(table: pd.DataFrame | pd.Series, request: Request) -> Opened:
    frame = pd.DataFrame(table)
    named = not isinstance(frame.columns, pd.RangeIndex)
    frame = frame.set_axis([str(column) for column in frame.columns], axis=1)

    def batches(columns: list[str]) -> Iterable[Mapping[str, Array]]:
        return ({name: column_values(frame[name].iloc[rows]) for name in columns} for rows in steps(frame.shape))

    opened, index = read_table(frame.iloc[:HEAD_ROWS], batches, request, named), frame.index
    if index.equals(pd.RangeIndex(len(index))) and index.name is None:
        return opened
    unnamed = "time" if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) else "sample"
    names = [str(name or (unnamed if index.nlevels == 1 else f"level_{i}")) for i, name in enumerate(index.names)]
    dim = names[0] if index.nlevels == 1 else "sample"
    levels = {name: column_values(index.get_level_values(i).to_series()) for i, name in enumerate(names)}
    labels = {name: label.data for name, label in opened.points.sample_labels.items()} | levels
    points = replace(opened.points, sample_dim=dim, sample_labels={k: xr.Variable(dim, v) for k, v in labels.items()})
    return Opened(points, {**opened.named, **levels})


def column_values(column: pd.Series) -> Array:
    """As numbers, dates or strings, which every store can hold."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        column = column.dt.tz_convert(None)
    if column.dtype.kind in "biufmM":
        return column.to_numpy(np.float64, na_value=np.nan) if _nullable(column) else column.to_numpy()
    return column.astype(object).where(column.notna(), "").astype(str).to_numpy(object)


def read_table(head: pd.DataFrame, batches: Batches, request: Request, named: bool = True) -> Opened:
    """``head`` is the table's first rows, with their types."""
    request.refuse("variable", "sample_dim", because="is a table. Choose its coordinates with columns= (--columns)")
    if head.columns.has_duplicates:
        raise InputError(
            f"Several columns of {request.name} are called {head.columns[head.columns.duplicated()][0]!r}."
        )
    if not len(head):
        raise InputError(f"There are no rows in {request.name}.")
    features = _choose_features(head, request, named)
    order = [name for name in head if is_time_name(name) or name == "trajectory" or head[name].dtype.kind == "M"]
    hinted = [name for name in (request.like.reading.values() if request.like else ()) if name in list(head)]
    asked = list(dict.fromkeys([*request.labels, *request.weights, *order, *hinted]))
    unasked = [] if request.columns else list(head.columns.difference([*features, *asked], sort=False))
    _require_columns(head, [*features, *asked], request.name)

    values, beside = Spool(), {name: Spool() for name in asked + unasked}
    codes = _Codes([] if request.columns or request.like else features)
    for batch in batches(list(dict.fromkeys([*features, *beside]))):
        block = np.stack([batch[name] for name in features], axis=1)
        if not request.gaps and not np.isfinite(block).all():
            row, column = np.argwhere(~np.isfinite(block))[0]
            raise InputError(
                f"Data row {values.count + row + 1:,} of {request.name} has no finite number in the column "
                f"{features[column]!r}. Fill or remove such rows, or leave the column out with columns= (--columns)."
            )
        values.append(block)
        codes.see(batch)
        for name in list(beside):
            beside[name].append(batch[name])
            if values.count > _MOST_UNASKED_TEXT and batch[name].dtype.hasobject and name in unasked:
                log.info("Dropping the text column %r to bound memory. Keep it with labels= (--labels).", name)
                del beside[name]
    codes.refuse(values.count, request.name)
    columns = {name: column.finish() for name, column in beside.items()}
    names = np.array(features, object) if named or request.columns else None
    points = Points(
        values.finish(),
        sample_labels={k: xr.Variable("sample", v) for k, v in columns.items() if k not in request.weights},
        feature_labels={} if names is None else {"feature": xr.Variable("feature", names)},
        recipe=Recipe(names),
    )
    return Opened(points, columns)


class _Codes:
    """Finds the columns that hold a few distinct whole numbers throughout, as those of clusters and samples do."""

    def __init__(self, features: list[str]) -> None:
        self._features, self._fractions = features, False
        self._seen: dict[str, Array] = {name: np.empty(0) for name in features}

    def see(self, batch: Mapping[str, Array]) -> None:
        for name in list(self._seen):
            values = batch[name][np.isfinite(batch[name])]
            fractions = bool((values % 1).any())
            self._fractions |= fractions
            self._seen[name] = self._seen[name] if fractions else np.union1d(self._seen[name], values)
            if fractions or len(self._seen[name]) > _MOST_CODES:
                del self._seen[name]

    def refuse(self, rows: int, table: str) -> None:
        few = max(min(_FEW_CODES, rows // 2), math.isqrt(rows))
        coded = [name for name, seen in self._seen.items() if len(seen) <= few and seen.any()]
        # Where all are whole numbers, as counts are, many such columns are data.
        if coded and (self._fractions or len(coded) <= min(2, len(self._features) / 2)):
            raise InputError(
                f"In {table}, {listed(map(repr, coded))} may number clusters or samples, having only a few distinct "
                f"whole numbers. {_CHOOSE}, or set it aside with labels= (--labels)."
            )


def is_time_name(name: str) -> bool:
    return bool(_TIME.fullmatch(name))


def _nullable(column: pd.Series) -> bool:
    return not isinstance(column.dtype, np.dtype) and column.dtype.kind not in "mM"


def _require_columns(head: pd.DataFrame, names: Iterable[str], table: str) -> None:
    for name in names:
        if name not in head:
            raise InputError(f"There is no column {name!r} in {table}. It has: {listed(head)}.")


def _choose_features(head: pd.DataFrame, request: Request, named: bool) -> list[str]:
    earlier = request.like.names if request.like else None
    if earlier is not None and not named and not all(str(name) in head for name in earlier):
        earlier = None
    chosen = request.columns if earlier is None else [str(name) for name in earlier]
    if chosen is not None:
        _require_columns(head, chosen, request.name)
        for name in chosen:
            if head[name].dtype.kind not in "biuf":
                raise InputError(f"The column {name!r} of {request.name} holds {head[name].iloc[0]!r}, not numbers.")
        return list(chosen)

    free = [name for name in head if name not in (*request.labels, *request.weights)]
    features = [name for name in free if _is_coordinate(head[name], name, request.name)]
    if not features:
        raise InputError(f"No column of {request.name} holds coordinates. It has: {listed(head)}. {_CHOOSE}.")
    for name in features if len(features) > 1 and not request.like else ():
        if doubt := _doubt(name, column_values(head[name])):
            raise InputError(
                f"The column {name!r} of {request.name} {doubt}, like a time or an index. "
                f"{_CHOOSE}, or set it aside with time= or labels= (--time, --labels)."
            )
    aside = list(pd.Index(free).difference(features, sort=False))
    if aside:
        surprising = any(_may_be_missed(head[name], name) for name in aside)
        level = logging.WARNING if surprising else logging.INFO
        log.log(level, "Coordinates: %s. Kept as labels: %s. %s to differ.", listed(features), listed(aside), _CHOOSE)
    return features


def _is_coordinate(column: pd.Series, name: str, table: str) -> bool:
    if column.dtype.kind not in "iuf":
        textual = column.dtype.kind == "O" and not isinstance(column.dtype, pd.CategoricalDtype)
        if textual and (pd.to_numeric(column.astype(object), errors="coerce").astype(float) % 1 > 0).any():
            raise InputError(f"The column {name!r} of {table} holds numbers as text. Convert it. Or: {_CHOOSE}.")
        return False
    values = column_values(column)
    if _WEIGHT.fullmatch(name):
        raise InputError(
            f"The column {name!r} of {table} may be a weight or a coordinate. "
            f"{_CHOOSE}, or use it as weights=, log_weights= or bias= (--weights, --log-weights, --bias)."
        )
    if is_time_name(name):
        return False
    return not (_COUNTER.fullmatch(name) and np.all(np.nan_to_num(values) % 1 == 0))


def _doubt(name: str, values: Array) -> str | None:
    if name == "Unnamed: 0":
        return "has no heading"
    advances = np.diff(values.astype(np.float64))
    usual = np.median(advances) if len(advances) >= 4 else 0
    if usual > 0 and np.mean(np.abs(advances - usual) < 0.02 * usual) >= 0.8:
        return "rises in equal steps"
    return "only ever rises" if len(advances) >= 20 and (advances > 0).all() else None


def _may_be_missed(column: pd.Series, name: str) -> bool:
    """Nobody expects text or the rows' time to be a coordinate."""
    if column.dtype.kind in "biuf":
        return not (is_time_name(name) and np.mean(np.diff(column_values(column), prepend=-np.inf) > 0) > 0.9)
    return bool((column.astype(str) == "").all())


FRAME = Format("pandas", lambda source, _: isinstance(source, pd.DataFrame | pd.Series), read_frame, rank=USUAL)
