"""``dmapdist refresh``: keep a series of results up to date with a growing input."""

import argparse
from typing import Any

from dmapdist.cli.job_options import add_job_options, job_from, print_summary


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "refresh",
        help="refit if the input has changed",
        description="If the input or the settings have changed, add a dated result that is aligned to the last one.",
    )
    add_job_options(parser, "a folder or URL for the dated results")
    parser.add_argument("--keep", type=int, metavar="N", help="remove all but the latest N results")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist.jobs import refresh_job

    print_summary(refresh_job(job_from(options, keep=options.keep)), options.json)
