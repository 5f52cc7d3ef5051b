"""What there is to say about a result, as tables of text that ``info`` and the report both show."""

import math
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.matching import listed
from dmapdist.inputs.prepare.metrics import maps_rows, metric_named
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.reopened.fitted import separating

_SETTINGS = ("epsilon", "kernel", "metric", "method", "alpha", "period", "tol", "target", "min_cluster_size", "seed")
_SHOWN_ELSEWHERE = ("preparation", "time_step", "time_units", "piece_count", "separating_modes", "isolated_count")
# A setting keeps, in brackets, the name by which it is given.
_WORDS = {
    "epsilon": "kernel variance (epsilon)",
    "alpha": "normalisation (alpha)",
    "tol": "tolerance (tol)",
    "target": "density (target)",
    "min_cluster_size": "smallest cluster (min_cluster_size)",
    "audit_rate_difference": "rates' change between two resolutions",
    "audit_rows": "rows checked exactly",
    "audit_scaling_residual": "their largest scaling error",
    "audit_mode_residual": "their largest mode residual",
    "neighbor_recall": "share of true neighbours found",
    "sinkhorn_products": "kernel products for the scaling",
    "lanczos_products": "kernel products for the modes",
    "landmark_count": "landmarks",
    "next_rate": "estimate of the next rate",
}
_FORMS = {
    "effective_sample_size": ",.0f",
    "audit_rate_difference": ".1e",
    "audit_scaling_residual": ".1e",
    "audit_mode_residual": ".1e",
    "neighbor_recall": ".3f",
    "next_rate": ".2g",
    "grid_spacing": ".3g",
    "seed": "d",
}
_MOST_DIGITS = 7


class Table(NamedTuple):
    title: str
    rows: list[tuple[str, ...]]
    headings: tuple[str, ...] = ()


def summarise(result: xr.Dataset) -> list[Table]:
    """What a reader must know comes first. Every attribute appears somewhere, whichever method wrote it."""
    if "rate" not in result:
        raise InputError("This holds the output of an analysis, not a fit. Open it with xarray.")
    left = {name: value for name, value in result.attrs.items() if name not in _SHOWN_ELSEWHERE}

    def take(names: Any) -> list[tuple[str, ...]]:
        return [(_words(name), _text(left.pop(name), _FORMS.get(name))) for name in list(names) if name in left]

    spectrum = result[[name for name, variable in result.items() if variable.dims == ("mode",)]].compute()
    findings = [("pieces", _pieces(spectrum)), ("strays", _strays(result)), ("rates", _doubts(spectrum))]
    reasons = take(name for name in left if name.endswith("_reason"))
    tables = [
        Table("Read this first", [*findings]),
        _spectrum(spectrum),
        Table("Data", _data(result) + take(["effective_sample_size"])),
        Table("Settings", take(_SETTINGS)),
        Table("Choices made, and why", reasons),
        Table("Audit", _evidence(result) + take(n for n in left if n.startswith("audit") or n.endswith("_recall"))),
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


def _pieces(spectrum: xr.Dataset) -> str:
    count, apart = spectrum.attrs.get("piece_count"), separating(spectrum)
    if count is None:
        doubt = "A rate that may be zero suggests several." if apart.any() else "No rate is zero, so there is one."
        return f"This result's format does not count them. {doubt}"
    if not apart.any():
        return "The data is one connected piece." if count == 1 else f"The data falls into {count:,} separate pieces."
    state = f"falls into {count:,} separate pieces" if count > 1 else "is one piece, but its groups are barely joined"
    if apart.all():
        return f"The data {state}. Every mode only tells groups apart: ask for more modes to see inside them."
    return f"The data {state}. {_modes(spectrum, apart, 'only tells', 'only tell')} groups apart."


def _strays(result: xr.Dataset) -> str:
    if not (count := result.attrs.get("isolated_count")):
        return "None."
    found = f"{count:,} of {result['weight'].size:,} samples"
    if result.attrs["format_version"] == 1:
        return f"{found}. They were given no weight, and the modes are interpolated there."
    share = float(result["weight"].where(result["isolated"]).sum())
    text = f"{found}, with {100 * share:.2g}% of the weight. They have no mass in the modes, but paths may cross them."
    if "island" in result:
        text += f" No path reaches {int((result['island'] > 0).sum()):,} of them."
    return text


def _doubts(spectrum: xr.Dataset) -> str:
    unresolved, uncertain = spectrum["unresolved"].values, _uncertain(spectrum)
    doubts = []
    if unresolved.any():
        doubts.append(f"{_modes(spectrum, unresolved, 'is', 'are')} unresolved: the rate cannot be told from zero.")
    if uncertain.any():
        doubts.append(f"{_modes(spectrum, uncertain, 'has', 'have')} a sampling error above half the rate.")
    doubts = doubts or ["All are resolved."]
    if not np.isfinite(spectrum.get("rate_stderr", np.nan)).any():
        doubts.append("Their sampling error is not known: the digits shown hold for these very samples.")
    return " ".join(doubts)


def _uncertain(spectrum: xr.Dataset) -> Array:
    """Resolved, but within two standard errors of zero."""
    return ((2 * spectrum.get("rate_stderr", np.nan) > spectrum["rate"]) & ~spectrum["unresolved"]).values


def _modes(spectrum: xr.Dataset, chosen: Array, singular: str, plural: str) -> str:
    """The chosen modes as the subject of a verb."""
    *others, last = numbers = spectrum["mode"].values[chosen]
    if not others:
        return f"Mode {last} {singular}"
    if len(numbers) > 2 and (np.diff(numbers) == 1).all():
        return f"Modes {others[0]} to {last} {plural}"
    return f"Modes {', '.join(map(str, others))} and {last} {plural}"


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
        rows["time step"] = f"{result.attrs['time_step']:.6g} {result.attrs.get('time_units', '')}".strip()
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
    rows: list[tuple[str, ...]] = [("largest residual of a mode", f"{float(result['residual'].max()):.1e}")]
    if result.sizes.get("sinkhorn_step"):
        rows.append(("last Sinkhorn residual", f"{float(result['sinkhorn_residual'][-1]):.1e}"))
    return rows


def _spectrum(spectrum: xr.Dataset) -> Table:
    rates, tolerances = spectrum["rate"].values, spectrum["rate_tolerance"].values
    sampling = spectrum["rate_stderr"].values if "rate_stderr" in spectrum else np.full(len(rates), np.nan)
    # A standard error has two digits that mean something, and a bound has one.
    errors, eigenvalues = np.fmax(sampling, 10 * tolerances), spectrum["eigenvalue"].values
    notes = {
        "may be zero": spectrum["unresolved"].values,
        "tells groups apart": separating(spectrum),
        "poorly sampled": _uncertain(spectrum),
    }
    columns = {
        "mode": [str(mode) for mode in spectrum["mode"].values],
        "rate": [
            f"< {_rounded_up(rate + tolerance):.0e}" if unresolved else _known_digits(rate, error)
            for rate, error, tolerance, unresolved in zip(rates, errors, tolerances, notes["may be zero"], strict=True)
        ],
        "sampling error": [_known_digits(error, error) if np.isfinite(error) else "" for error in sampling],
        "solver's error": [f"< {_rounded_up(tolerance):.0e}" for tolerance in tolerances],
        "eigenvalue": list(map(_known_digits, eigenvalues, spectrum.attrs["epsilon"] * eigenvalues * errors)),
        "residual": [f"{residual:.0e}" for residual in spectrum["residual"].values],
        "note": [", ".join(note for note, flags in notes.items() if flags[index]) for index in range(len(rates))],
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return Table("Spectrum", list(zip(*columns.values(), strict=True)), tuple(columns))


def _known_digits(value: float, error: float) -> str:
    """As far as the error's second digit."""
    if not 0 < value < math.inf:
        return f"{value:g}"
    digits = _exponent(value) - _exponent(error) + 2 if 0 < error < math.inf else _MOST_DIGITS
    digits = min(max(digits, 1), _MOST_DIGITS)
    rounded = float(f"{value:.{digits}g}")
    if not 1e-4 <= rounded < 1e6:
        return f"{value:.{digits - 1}e}"
    return f"{rounded:.{max(digits - 1 - _exponent(rounded), 0)}f}"


def _rounded_up(bound: float) -> float:
    """To one digit, so that it is still a bound."""
    unit = 10.0 ** _exponent(bound) if bound > 0 else 1
    return math.ceil(bound / unit) * unit


def _exponent(value: float) -> int:
    return math.floor(math.log10(value))


def _words(name: str) -> str:
    return _WORDS.get(name, name.removesuffix("_reason").replace("_", " "))


def _text(value: Any, form: str | None = None) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return listed(map(_text, value), 12) if any(value) else "none"
    return format(value, form or {float: ".6g", np.float64: ".6g", int: ","}.get(type(value), ""))


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
