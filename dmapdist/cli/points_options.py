"""Options that say how the input becomes points. Their names mirror ``open_points``."""

import argparse
import re
from typing import Any

READING = (
    "variable",
    "columns",
    "sample_dim",
    "labels",
    "weights",
    "log_weights",
    "bias",
    "kt",
    "trajectory",
    "time",
    "decimal",
    "encoding",
    "absent_chunks",
)
PREPARING = ("feature_weights", "standardize", "pca", "delays", "lag")
POINTS = READING + PREPARING


def add_points_options(parser: argparse.ArgumentParser) -> None:
    add_reading_options(parser)
    group = parser.add_argument_group("preparation (stored in the result, and repeated by transform)")
    group.add_argument("--standardize", action="store_true", default=None, help="give each feature unit variance")
    group.add_argument("--feature-weights", metavar="NAME", help="a variable such as the cells' areas, or coslat")
    group.add_argument("--pca", type=int, metavar="N", help="keep N principal components")
    group.add_argument("--delays", type=int, metavar="N", help="append N earlier snapshots to each sample")
    group.add_argument("--lag", type=int, metavar="N", help="rows between those snapshots (default: 1)")


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "input",
        "Zarr, NetCDF, .npy, .npz, CSV, TSV, Parquet, PLUMED COLVAR or AnnData. "
        "Several files are several trajectories.",
    )

    def add_names(option: str, description: str) -> None:
        group.add_argument(option, nargs="+", action=_Names, metavar="NAME", help=description)

    group.add_argument("--variable", metavar="NAME", help="the array to use, where the input has several")
    add_names("--columns", "the features (default: the numbers that are not times, indices or weights)")
    group.add_argument("--sample-dim", metavar="NAME", help="the dimension that counts samples (default: time)")
    add_names("--labels", "columns to keep beside the samples")
    group.add_argument("--weights", metavar="NAME", help="the column or variable with a weight per sample")
    group.add_argument("--log-weights", metavar="NAME", help="the same, as logarithms")
    add_names("--bias", "bias energies to undo (default with --kt: a COLVAR file's only bias)")
    group.add_argument("--kt", type=float, help="kT in the units of the bias: 2.494 for kJ/mol at 300 K")
    group.add_argument(
        "--trajectory", type=_name_or_none, metavar="NAME", help="a label that changes between trajectories, or none"
    )
    group.add_argument("--time", type=_time, metavar="NAME", help="the time, or the step between rows, or none")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', for an ambiguous table")
    group.add_argument("--encoding", metavar="NAME", help="of a text file (default: utf-8)")
    group.add_argument(
        "--absent-chunks", choices=["error", "fill"], help="what a missing Zarr chunk means (default: error)"
    )


class _Names(argparse.Action):
    """Names apart or joined by commas. "x, in m" with its space is one name."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        names = [name for value in values for name in re.split(r",(?! )", value) if name]
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or []), *names])


def _name_or_none(text: str) -> str | bool:
    return False if text == "none" else text


def _time(text: str) -> float | str | bool:
    try:
        return float(text)
    except ValueError:
        return _name_or_none(text)
