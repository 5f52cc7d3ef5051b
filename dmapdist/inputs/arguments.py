"""Every argument of ``open_points``: its own, and those that formats, steps and weights declare."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from dmapdist.errors import SettingsError
from dmapdist.inputs import weighting
from dmapdist.inputs.formats.dispatch import formats, is_path
from dmapdist.inputs.options import Option
from dmapdist.inputs.prepare.step import step_kinds
from dmapdist.inputs.samples import clean_rows
from dmapdist.storage.locations import Location


def names(text: str) -> list[str]:
    """Names may be joined by commas. "x, in m" with its space is one name."""
    return [name for name in re.split(r",(?! )", text) if name]


def _one_or_more(text: str) -> str | list[str]:
    return found if len(found := names(text)) > 1 else text


def _shares(text: str) -> list[float] | bool:
    return text != "none" and [float(share) for share in text.split(",")]


def _name_or_none(text: str) -> str | bool:
    return False if text == "none" else text


def _time(text: str) -> float | str | bool:
    try:
        return float(text)
    except ValueError:
        return _name_or_none(text)


_READING = (
    Option(
        "variable", "the array to use; or several, joined by commas, as the features of each sample", parse=_one_or_more
    ),
    Option(
        "columns", "the features (default: the numbers that are not times, indices or weights)", parse=names, many=True
    ),
    Option("sample_dim", "the dimension that counts samples (default: time)"),
    Option("labels", "columns to keep beside the samples", parse=names, many=True),
    Option("rows", "of each file, from 0: 1000::10 is every tenth after 1,000", "START:STOP:STEP", clean=clean_rows),
    Option("weights", "the column or variable with a weight per sample"),
    Option("log_weights", "the same, as logarithms"),
    Option("bias", "bias energies to undo (default with --kt: a COLVAR file's only bias)", parse=names, many=True),
    Option("kt", "kT in the units of the bias: 2.494 for kJ/mol at 300 K", "KT", float),
    Option(
        "trajectory", "a label that changes between trajectories, an ensemble's dimension, or none", parse=_name_or_none
    ),
    Option("time", "the time, or the step between rows, or none", parse=_time),
)
_PREPARING = (
    Option("standardize", "give each feature unit variance", parse=bool),
    Option("feature_weights", "a variable such as the cells' areas, or coslat"),
    Option(
        "variable_weights", "each variable's total variance, joined by commas (default: equal), or none", "W,W", _shares
    ),
    Option("pca", "keep N principal components", "N", int),
    Option("delays", "append N earlier snapshots to each sample", "N", int),
    Option("lag", "rows between those snapshots (default: 1)", "N", int),
)


def format_options() -> dict[str, Option]:
    return {option.name: option for kind in formats() for option in kind.options}


def reading_options() -> dict[str, Option]:
    """Those that say what the data is. ``ingest`` takes these."""
    return {option.name: option for option in (*_READING, *weighting.OPTIONS)} | format_options()


def finding_options() -> dict[str, Option]:
    """Those in which new data may differ from a fit's."""
    own = {option.name: option for option in _READING if option.name in ("variable", "sample_dim", "rows")}
    return own | format_options()


def preparing_options() -> dict[str, Option]:
    of_steps = [option for kind in step_kinds().values() for option in kind.OPTIONS]
    return {option.name: option for option in (*of_steps, *_PREPARING)}


def all_options() -> dict[str, Option]:
    return reading_options() | preparing_options()


def cleaned(given: Mapping[str, Any], storage_options: dict[str, Any] | None) -> dict[str, Any]:
    """The arguments that have a value, each checked by its owner."""
    known, found = all_options(), {}
    for name, value in given.items():
        if name not in known:
            close = "".join(f" Did you mean {other}?" for other in difflib.get_close_matches(name, known, 1))
            raise SettingsError(f"open_points has no argument {name!r}.{close}")
        option = known[name]
        if value is None or (value is False and option.parse is bool):
            continue
        if option.path and is_path(value):
            value = Location.of(value, storage_options)
        found[name] = option.clean(value) if option.clean else value
    return found
