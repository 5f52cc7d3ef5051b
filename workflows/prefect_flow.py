"""Run a job file as a Prefect flow: once, or served on a cron schedule.

    python workflows/prefect_flow.py job.toml
    python workflows/prefect_flow.py job.toml --refresh --cron "0 2 * * *"

A schedule needs a Prefect server, named by PREFECT_API_URL.
"""

import argparse
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from prefect import flow, get_run_logger, task
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy, State
from prefect.schedules import Cron
from prefect.settings import get_current_settings

from dmapdist import DmapError, jobs, open_result
from dmapdist.storage.locations import Location


def is_worth_retrying(_task: Any, _run: Any, state: State) -> bool:
    error = state.result(raise_on_failure=False)
    return isinstance(error, BaseException) and jobs.exit_code(error) == jobs.WORTH_RETRYING


@task(cache_policy=NO_CACHE, retry_condition_fn=is_worth_retrying)
def fit(config: str, refresh: bool) -> dict[str, Any]:
    """A retry resumes from the last checkpoint. It takes the file's path, so Prefect never stores its contents."""
    with forwarded_log():
        return (jobs.refresh_job if refresh else jobs.run_job)(jobs.read_job(config))


@task(cache_policy=NO_CACHE)
def save_report(config: str, name: str) -> None:
    """Write the latest result's HTML report beside the output, and link to it."""
    from dmapdist.interfaces.report import render_report

    job = jobs.read_job(config)
    options = job.resources.get("storage_options") or {}
    page = render_report(open_result(job.output, storage_options=options), title=name)
    file = Location.of(job.output, options).sibling(".html")
    file.write(page.encode())
    create_link_artifact(quote(file.filesystem.unstrip_protocol(file.path), safe=":/"), "Report", key="dmapdist-report")


@flow(name="dmapdist")
def diffusion_map_flow(
    config: str, refresh: bool = False, retries: int = 3, retry_seconds: float = 90
) -> dict[str, Any]:
    """The default wait outlasts a dead run's lock."""
    try:
        summary = fit.with_options(retries=retries, retry_delay_seconds=retry_seconds)(config, refresh)
    except Exception as error:
        create_markdown_artifact(as_markdown(jobs.describe(error)), key="dmapdist-summary")
        raise
    create_markdown_artifact(as_markdown(summary), key="dmapdist-summary")
    if summary["status"] == "done" and find_spec("matplotlib"):
        # The result is published by now, and a picture that fails to save does not undo that.
        save_report(config, summary["output"], return_state=True)
    return summary


def as_markdown(summary: dict[str, Any]) -> str:
    columns = {name: summary[name] for name in ("rate", "residual", "rate_change") if name in summary}
    facts = {name: value for name, value in summary.items() if value is not None and not isinstance(value, list)}
    lines = [f"- {name}: {literal(value)}" for name, value in facts.items()]
    if columns:
        lines += ["", f"| mode | {' | '.join(columns)} |", "| --- " * (len(columns) + 1) + "|"]
        for index in range(len(summary["rate"])):
            cells = [f"{values[index]:.6g}" if index < len(values) else "" for values in columns.values()]
            lines.append(f"| {index + 1} | {' | '.join(cells)} |")
    return "\n".join(lines)


def literal(value: Any) -> str:
    """A code span, so that a path or a message is never read as Markdown or HTML."""
    text = " ".join(str(value).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


@contextmanager
def forwarded_log() -> Iterator[None]:
    run_log, log = get_run_logger(), logging.getLogger("dmapdist")

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            run_log.log(record.levelno, record.getMessage())

    handler, before = Forward(logging.INFO), (log.level, log.propagate)
    log.addHandler(handler)
    log.setLevel(min(log.getEffectiveLevel(), logging.INFO))
    log.propagate = False  # Prefect prints its own copy
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before[0])
        log.propagate = before[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", metavar="FILE", help="a job file")
    parser.add_argument("--refresh", action="store_true", help="as dmapdist refresh, rather than dmapdist run")
    parser.add_argument("--cron", metavar="EXPRESSION", help="keep running, and start the flow on this schedule")
    parser.add_argument("--timezone", default="UTC", help="of the schedule (default: UTC)")
    parser.add_argument("--name", help="of the deployment (default: the job file's)")
    options = parser.parse_args()
    parameters = {"config": os.path.abspath(options.config), "refresh": options.refresh}
    try:
        job = jobs.read_job(options.config)
    except DmapError as error:
        parser.error(str(error))
    if options.cron is None:
        state = diffusion_map_flow(**parameters, return_state=True)
        outcome = state.result(raise_on_failure=False)
        return jobs.exit_code(outcome) if isinstance(outcome, BaseException) else 0
    if not get_current_settings().api.url:
        parser.error("--cron needs a Prefect server. Set PREFECT_API_URL.")
    if not (options.refresh or job.overwrite):
        parser.error("Every run after the first would find a result. Pass --refresh, or set overwrite = true.")
    diffusion_map_flow.serve(
        name=options.name or Path(options.config).stem,
        schedule=Cron(options.cron, timezone=options.timezone),
        parameters=parameters,
        global_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
