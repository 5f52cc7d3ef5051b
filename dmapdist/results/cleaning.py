"""Find and remove the workspaces of runs that died."""

from collections.abc import Iterator

from dmapdist.results.publish import claim_output
from dmapdist.storage.locations import Location
from dmapdist.storage.workspace import SUFFIX, existing_workspace


def find_workspaces(place: Location) -> Iterator[Location]:
    """Those of an output, or those directly inside a folder."""
    own = place if place.name.endswith(SUFFIX) else existing_workspace(place)
    if own and own.exists():
        yield own
    yield from (place / name for name in place.children() if name.endswith(SUFFIX))


def remove_workspace(folder: Location) -> None:
    """A result that was committed is put in place first. Raises ``BusyError`` if the run is alive."""
    with claim_output(Location(folder.url.removesuffix(SUFFIX), folder.options), folder):
        pass
