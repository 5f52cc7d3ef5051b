"""``dmapdist ingest``: convert files to Zarr, or add them to a store."""

import argparse
from typing import Any

from dmapdist.cli.options import given
from dmapdist.cli.points_options import READING, add_reading_options


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "ingest",
        help="convert files to Zarr, or append them",
        description="Copy points, with their weights, labels and periods, to Zarr that workers read in parallel.",
        epilog="Example: dmapdist ingest run*.COLVAR points.zarr --columns phi psi --kt 2.494",
    )
    parser.add_argument("input", nargs="+", metavar="INPUT", help="paths or URLs; each is a trajectory")
    parser.add_argument("output", metavar="OUTPUT", help="a Zarr path or URL")
    parser.add_argument("--append", action="store_true", help="add to OUTPUT if it exists")
    add_reading_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist.jobs.ingesting import ingest

    added, total = ingest(options.input, options.output, append=options.append, **given(options, READING))
    print(f"Wrote {added:,} samples. The store has {total:,}.")
