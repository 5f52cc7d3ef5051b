"""What ``run`` and ``refresh`` share: a job from a file and from options, and its summary."""

import argparse
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dmapdist.cli import options as shared
from dmapdist.cli.points_options import POINTS, add_points_options
from dmapdist.errors import SettingsError

if TYPE_CHECKING:
    from dmapdist.jobs import Job


def add_job_options(parser: argparse.ArgumentParser, output_help: str) -> None:
    description = f"paths or URLs of points, each a trajectory; then {output_help}"
    parser.add_argument("places", metavar="INPUT... OUTPUT", nargs="*", help=description)
    parser.add_argument("--config", metavar="FILE", help="a job file; the other options override it")
    parser.add_argument("--json", action="store_true", help="print a summary as JSON, on failure too")
    add_points_options(parser)
    shared.add_settings_options(parser)
    shared.add_compute_options(parser)


def job_from(options: argparse.Namespace, **overrides: Any) -> "Job":
    from dmapdist.jobs import Job, read_job

    inputs, outputs = (options.places[:-1], options.places[-1:]) if len(options.places) > 1 else (options.places, [])
    places = dict(zip(("input", "output"), [inputs[0] if len(inputs) == 1 else inputs, *outputs], strict=False))
    if options.config is None and not outputs:
        raise SettingsError("Give INPUT and OUTPUT, or a job file with --config.")
    job = Job(**places) if options.config is None else read_job(options.config)
    cluster = shared.given(options, shared.CLUSTER)
    # A cluster chosen here replaces one of another kind in the file.
    other_kind = ("scheduler" in cluster) != ("scheduler" in job.cluster) and {"scheduler", "workers"} & set(cluster)
    return replace(
        job,
        **(places if inputs else {}),
        **{name: value for name, value in overrides.items() if value is not None},
        points=job.points | shared.given(options, POINTS),
        settings=job.settings | shared.given(options, shared.SETTINGS),
        resources=job.resources | shared.given(options, shared.RESOURCES),
        cluster=cluster if other_kind else job.cluster | cluster,
    )


def print_summary(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary))
        return
    if summary["status"] == "unchanged":
        print(f"Unchanged since {summary['output']}")
        return
    changes = [f"  {change:+.2e}" for change in summary.get("rate_change", [])]
    print("mode  rate          eigenvalue      residual" + ("  change" if changes else ""))
    for index, (rate, eigenvalue, residual) in enumerate(
        zip(summary["rate"], summary["eigenvalue"], summary["residual"], strict=True)
    ):
        change = "".join(f" {text}" for text in changes[index : index + 1])
        print(f"{index + 1:4}  {rate:<12.7g}  {eigenvalue:<14.10g}  {residual:.1e}{change}")
