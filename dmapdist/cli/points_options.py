"""Options that say how the input becomes points. Their names mirror ``open_points``."""

import argparse

POINTS = ("variable", "sample_dim", "weights", "absent_chunks")


def add_points_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("input")
    group.add_argument("--variable", metavar="NAME", help="the array to use, where the input has several")
    group.add_argument("--sample-dim", metavar="NAME", help="the dimension that counts samples (default: the first)")
    group.add_argument("--weights", metavar="NAME", help="the variable that holds a weight per sample")
    group.add_argument(
        "--absent-chunks", choices=["error", "fill"], help="what a missing Zarr chunk means (default: error)"
    )
