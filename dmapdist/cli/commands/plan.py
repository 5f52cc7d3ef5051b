"""``dmapdist plan``: say what ``run`` would do, without doing it."""

import argparse
import json
from typing import Any

from dmapdist.cli.job_options import add_job_options, job_from


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="show what run would choose and need",
        description="Read the input once, and print the kernel and method that run would choose, with their cost.",
    )
    add_job_options(parser, "as for run, but optional; nothing is written to it")
    parser.add_argument("--overwrite", action="store_true", help="accepted as for run")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dask.utils import format_bytes, format_time

    from dmapdist.jobs import plan_job

    if len(options.places) == 1 and not options.config:
        options.places.append("unused.zarr")
    plan = plan_job(job_from(options))
    if options.json:
        print(json.dumps(plan))
        return
    print(f"input    {plan['samples']:,} samples of {plan['features']:,} features")
    for name in ("kernel", "epsilon", "method"):
        print(f"{name:8} {plan[name]:{'.4g' if name == 'epsilon' else ''}}: {plan[f'{name}_reason']}")
    print(f"memory   up to {format_bytes(plan['memory_bytes'])} on each of {plan['workers']} worker(s)")
    print(f"scratch  {format_bytes(plan['scratch_bytes'])}")
    print(f"time     roughly {format_time(plan['seconds'])}")
