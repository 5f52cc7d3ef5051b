"""``dmapdist clean``: remove what dead runs have left."""

import argparse
import tempfile
from typing import Any

from dmapdist.errors import BusyError, InputError, SettingsError


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "clean",
        help="remove what dead runs have left",
        description="Remove the scratch files, drafts and checkpoints of dead runs. Results and live runs stay.",
    )
    parser.add_argument(
        "places", metavar="PATH", nargs="*",
        help="an output, or a folder of outputs or scratch space (default: this folder and the temporary one)",
    )  # fmt: skip
    parser.add_argument("--config", metavar="FILE", help="clean this job's output and scratch space")
    parser.add_argument("--dry-run", action="store_true", help="only list what would go")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist.jobs import read_job
    from dmapdist.results.cleaning import find_workspaces, remove_workspace
    from dmapdist.storage.locations import Location
    from dmapdist.storage.lock import holder
    from dmapdist.storage.workspace import check_workspace

    places = [Location.of(place) for place in options.places]
    for place in places:
        if not place.exists() and not any(find_workspaces(place)):
            raise InputError(f"There is nothing at {place}.")
    if options.config:
        job = read_job(options.config)
        addresses = filter(None, [job.output, job.resources.get("scratch")])
        places += [Location.of(address, job.resources.get("storage_options")) for address in addresses]
    refusals = []
    for place in places or [Location.of("."), Location.of(tempfile.gettempdir())]:
        for folder in find_workspaces(place):
            try:
                check_workspace(folder)
                if run := holder(folder):
                    print(f"in use by {run}: {folder}")
                elif options.dry_run:
                    print(f"would remove: {folder}")
                else:
                    remove_workspace(folder)
                    print(f"removed: {folder}")
            except (BusyError, PermissionError, SettingsError) as error:
                print(f"left: {error}")
                refusals += [] if isinstance(error, BusyError) else [error]
    if refusals and places:  # the temporary folder is expected to hold other people's
        raise refusals[0]
