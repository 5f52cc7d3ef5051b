"""``dmapdist run``: fit a diffusion map and store it."""

import argparse
from typing import Any

from dmapdist.cli.job_options import add_job_options, job_from, print_summary


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="fit a diffusion map",
        description="Fit a diffusion map and store it as Zarr. If it is cut short, the same command resumes it.",
    )
    add_job_options(parser, "a Zarr path or URL for the result")
    parser.add_argument("--overwrite", action="store_true", default=None, help="replace an earlier result at OUTPUT")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist.jobs import run_job

    print_summary(run_job(job_from(options, overwrite=options.overwrite)), options.json)
