"""``dmapdist transform``: a stored fit's modes at new points."""

import argparse
from typing import Any

from dmapdist.cli import options as shared
from dmapdist.cli.points_options import FINDING, add_finding_options
from dmapdist.resources import Resources


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "transform",
        help="interpolate a fit's modes to new points",
        description="Interpolate a stored fit's modes to new points, and store them as Zarr.",
    )
    parser.add_argument("result", metavar="RESULT", help="the path or URL of a fit")
    parser.add_argument("input", metavar="INPUT", nargs="+", help="paths or URLs of new data")
    parser.add_argument("output", metavar="OUTPUT", help="a Zarr path or URL for their coordinates")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--overwrite", action="store_true", help="replace an earlier OUTPUT")
    existing.add_argument("--append", action="store_true", help="do only the rows that INPUT has gained since OUTPUT")
    add_finding_options(parser)
    shared.add_compute_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist import open_result, transform
    from dmapdist.inputs.prepare.recipe import Recipe
    from dmapdist.inputs.prepare.repeating import read_like
    from dmapdist.jobs.cluster import open_client

    resources = Resources(**shared.given(options, shared.RESOURCES))
    result = open_result(options.result)
    points = read_like(Recipe.of(result), options.input, shared.given(options, FINDING))
    with open_client(resources, **shared.given(options, shared.CLUSTER)) as client:
        placing = shared.given(options, ("output", "overwrite", "append"))
        isolated = transform(result, points, **placing, client=client, resources=resources)["isolated"]
        print(f"{len(isolated):,} rows, {int(isolated.sum()):,} isolated")
