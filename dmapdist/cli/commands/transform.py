"""``dmapdist transform``: a stored fit's modes at new points."""

import argparse
from typing import Any

from dmapdist.cli import options as shared
from dmapdist.resources import Resources

# The fit's own preparation is repeated, so only the options that find the data apply.
_READING = ("variable", "sample_dim")


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "transform",
        help="interpolate a fit's modes to new points",
        description="Interpolate a stored fit's modes to new points, and store them as Zarr.",
    )
    parser.add_argument("result", metavar="RESULT", help="the path or URL of a fit")
    parser.add_argument("input", metavar="INPUT", help="a path or URL of new points (sample, feature)")
    parser.add_argument("output", metavar="OUTPUT", help="a Zarr path or URL for their coordinates")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace an earlier OUTPUT")
    existing.add_argument("--append", action="store_true", help="do only the rows that INPUT has gained since OUTPUT")
    group = parser.add_argument_group("input (default: read as the fit's was)")
    group.add_argument("--variable", metavar="NAME", help="the array to use, where the input has several")
    group.add_argument("--sample-dim", metavar="NAME", help="the dimension that counts samples")
    shared.add_compute_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist import open_points, open_result, transform
    from dmapdist.jobs.cluster import open_client

    resources = Resources(**shared.given(options, shared.RESOURCES))
    result, reading = open_result(options.result), shared.given(options, _READING)
    points = open_points(options.input, **reading) if reading else options.input
    with open_client(resources, **shared.given(options, shared.CLUSTER)) as client:
        placing = shared.given(options, ("output", "overwrite", "append"))
        isolated = transform(result, points, **placing, client=client, resources=resources)["isolated"]
        print(f"{len(isolated):,} rows, {int(isolated.sum()):,} isolated")
