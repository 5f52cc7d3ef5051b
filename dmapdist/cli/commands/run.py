"""``dmapdist run``: fit a diffusion map and store it."""

import argparse
from typing import Any

from dmapdist.cli import options as shared
from dmapdist.cli.points_options import POINTS, add_points_options
from dmapdist.resources import Resources


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run", help="fit a diffusion map", description="Fit a diffusion map and store it as Zarr."
    )
    parser.add_argument("input", metavar="INPUT", help="a path or URL of points (sample, feature)")
    parser.add_argument("output", metavar="OUTPUT", help="a Zarr path or URL for the result")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result at OUTPUT")
    add_points_options(parser)
    shared.add_settings_options(parser)
    shared.add_compute_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist import diffusion_map, open_points
    from dmapdist.cli.cluster import open_client
    from dmapdist.pipeline.settings import Settings

    # Mistakes that need no workers are reported before any start.
    settings = shared.given(options, shared.SETTINGS)
    Settings(**settings)
    resources = Resources(**shared.given(options, shared.RESOURCES))
    points = open_points(options.input, **shared.given(options, POINTS))
    with open_client(resources, **shared.given(options, shared.CLUSTER)) as client:
        result = diffusion_map(
            points, **settings, output=options.output, overwrite=options.overwrite, client=client, resources=resources
        )
        print("mode  rate          eigenvalue      residual")
        for mode, rate, eigenvalue, residual in zip(
            *(result[name].values for name in ("mode", "rate", "eigenvalue", "residual")), strict=True
        ):
            print(f"{mode:4}  {rate:<12.7g}  {eigenvalue:<14.10g}  {residual:.1e}")
