"""What there is to say about a result, as tables of text that ``info`` and the report both show."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dmapdist.errors import InputError
from dmapdist.inputs.matching import listed
from dmapdist.inputs.prepare.metrics import maps_rows, metric_named
from dmapdist.inputs.prepare.recipe import Recipe

_SETTINGS = ("epsilon", "kernel", "method", "alpha", "period", "tol", "target", "min_cluster_size", "seed")
_SHOWN_ELSEWHERE = ("preparation", "time_step", "time_units")
_SPECTRUM = {"rate": ".7g", "rate_stderr": ".2g", "eigenvalue": ".10g", "residual": ".1e"}


class Table(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    headings: tuple[str, ...] = ()


def summarise(result: xr.Dataset) -> list[Table]:
    """Every attribute appears somewhere, whichever method wrote it."""
    if "rate" not in result:
        raise InputError("This holds the output of an analysis, not a fit. Open it with xarray.")
    left = {name: value for name, value in result.attrs.items() if name not in _SHOWN_ELSEWHERE}

    def take(names: Any) -> list[tuple[str, ...]]:
        return [(name, _text(left.pop(name))) for name in list(names) if name in left]

    reasons = take(name for name in left if name.endswith("_reason"))
    tables = [
        Table("Data", _data(result) + take(("effective_sample_size", "isolated_count"))),
        Table("Settings", take(_SETTINGS)),
        Table("Choices made, and why", [(name.removesuffix("_reason"), reason) for name, reason in reasons]),
        Table("Audit", _evidence(result) + take(n for n in left if n.startswith("audit") or n.endswith("_recall"))),
        _spectrum(result),
        Table("Run", take(left)),
    ]
    return [table for table in tables if table.rows]


def as_text(result: xr.Dataset) -> str:
    paragraphs = []
    for title, rows, headings in summarise(result):
        # A name from a file must not send commands to the terminal.
        cells = [[_printable(cell) for cell in row] for row in ([headings] if headings else []) + rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        paragraphs.append("\n  ".join([title, *lines]))
    return "\n\n".join(paragraphs)


def _data(result: xr.Dataset) -> list[tuple[str, ...]]:
    dim, recipe = result["eigenvector"].dims[0], Recipe.of(result)
    names = f": {listed(result['feature'].values, 12)}" if "feature" in result.coords else ""
    labels = [name for name, label in result.coords.items() if label.dims == (dim,)]
    rows = {
        "samples": f"{result.sizes[dim]:,}",
        "features": f"{result.sizes['feature']:,}{names}" if "feature" in result.sizes else "",
        "labels": listed(labels) if labels else "",
    }
    if "segment" in result.coords:
        rows["segments"] = f"{int(result['segment'][-1]) + 1:,}"
        rows["time step"] = f"{result.attrs['time_step']:.6g} {result.attrs.get('time_units', '')}"
    if recipe.grid is not None:
        sizes = " × ".join(f"{size} {name}" for name, size in recipe.grid.sizes.items())
        rows["grid"] = f"{sizes}, {len(recipe.grid.cells):,} cells with data"
    preparation = {
        **{step.NAME: True for step in recipe.steps},
        "standardised": recipe.standardize,
        "features weighted": not recipe.standardize and recipe.scale is not None and (recipe.scale != 1).any(),
        f"{recipe.pca} principal components": recipe.pca,
        f"{recipe.delays} delays at lag {recipe.lag}": recipe.delays,
        metric_named(recipe.metric).description: maps_rows(recipe.metric),
    }
    rows["preparation"] = ", ".join(step for step, used in preparation.items() if used)
    return [(name, value) for name, value in rows.items() if value]


def _evidence(result: xr.Dataset) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("largest residual of a mode", _text(float(result["residual"].max())))]
    if result.sizes.get("sinkhorn_step"):
        rows.append(("last Sinkhorn residual", _text(float(result["sinkhorn_residual"][-1]))))
    return rows


def _spectrum(result: xr.Dataset) -> Table:
    columns = {"mode": [str(mode) for mode in result["mode"].values]}
    for name, form in _SPECTRUM.items():
        if name in result and not result[name].isnull().all():
            columns[name] = [format(value, form) for value in result[name].values]
    if "unresolved" in result and result["unresolved"].any():
        columns["note"] = ["may be zero" if flag else "" for flag in result["unresolved"].values]
    return Table("Spectrum", list(zip(*columns.values(), strict=True)), tuple(columns))


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return listed(map(_text, value), 12) if any(value) else "none"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
