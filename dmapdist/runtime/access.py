"""Check at the start that every worker reaches the job's files."""

import uuid
from functools import partial

from dmapdist.inputs.points import Points
from dmapdist.runtime.runner import Runner
from dmapdist.storage.locations import Location
from dmapdist.storage.places import places_behind

_MOST_PLACES = 16


def require_shared(runner: Runner, folder: Location, role: str, remedy: str) -> None:
    """Each worker must read what the client has just written there, and write there itself."""
    if runner.in_process:
        return
    token = folder / f"token-{uuid.uuid4().hex[:12]}"
    token.write(token.name.encode())
    runner.require(partial(_sharing_problem, token, f"the {role} folder {folder}", remedy))


def require_readable(runner: Runner, points: Points) -> None:
    """Otherwise a worker would report missing chunks or, with ``absent_chunks="fill"``, read fill values."""
    if runner.in_process:
        return
    if places := places_behind(points.unlabelled()):
        runner.require(partial(_reading_problem, places[:_MOST_PLACES]))


def _sharing_problem(token: Location, what: str, remedy: str) -> str | None:
    try:
        if token.read() != token.name.encode():
            return f"cannot see {what}. {remedy}"
        token.sibling(f"-{uuid.uuid4().hex[:12]}").write(b"")
    except Exception as error:  # each store has its own
        return f"cannot use {what} ({error}). {remedy}"
    return None


def _reading_problem(places: list[Location]) -> str | None:
    remedy = "Put it on a shared disk or in an object store."
    for place in places:
        try:
            if not place.exists():
                return f"cannot see the input {place}. {remedy}"
        except Exception as error:  # each store has its own
            return f"cannot read the input {place} ({error}). {remedy}"
    return None
