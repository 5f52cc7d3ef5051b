"""Move a finished result into place, so that the output is never half-written."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from dmapdist.errors import SettingsError
from dmapdist.storage.locations import Location
from dmapdist.storage.result import is_result


def check_output(output: Location, overwrite: bool) -> None:
    if not output.exists() or (output.is_local and os.path.isdir(output.path) and not os.listdir(output.path)):
        return
    if not is_result(output):
        raise SettingsError(f"{output} exists and is not a dmapdist result, so it will not be replaced.")
    if not overwrite:
        raise SettingsError(f"{output} already holds a result. Pass overwrite=True (--overwrite) to replace it.")


@contextmanager
def publishing(output: Location, overwrite: bool) -> Iterator[Location]:
    """A place to write, which becomes ``output`` if the block ends well."""
    draft = output.sibling(f".draft-{uuid.uuid4().hex[:8]}")
    retired = draft.sibling("-old")
    try:
        yield draft
        check_output(output, overwrite)
        if output.exists():
            output.filesystem.mv(output.path, retired.path, recursive=True)
        output.filesystem.mv(draft.path, output.path, recursive=True)
        retired.remove()
    finally:
        draft.remove()
