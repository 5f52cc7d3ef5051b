"""Tell what dmapdist wrote in a result from what someone else has put there."""

import re
from collections.abc import Collection

from dmapdist.errors import SettingsError
from dmapdist.inputs.prepare import recipe
from dmapdist.results.schema import VARIABLES
from dmapdist.results.stored import root_attributes
from dmapdist.storage.locations import Location
from dmapdist.storage.places import places_behind
from dmapdist.storage.roots import ROOT, members, metadata

# Metadata and chunks, and the temporary files of a worker that was killed while it wrote one.
_IN_AN_ARRAY = re.compile(r"zarr\.json|c(/\d+)*|(zarr|c(/\d+)*)\.[0-9a-f]{32}\.partial|(c(/\d+)*/)?")


def foreign_files(result: Location, arrays: Collection[str] | None = None) -> list[str]:
    """Whatever is not part of these arrays, which by default are those that dmapdist wrote there."""
    arrays = _own_arrays(result) if arrays is None else arrays
    inside = [path.split("/", 1) for path in result.files() if "/" in path]
    folders = {name for name, _ in inside}
    others = [name for name in result.children() if name != ROOT and not (name in arrays and name in folders)]
    strangers = [name for name in others if name not in arrays or not (result / name).is_folder()]
    return strangers + [
        f"{name}/{rest}" for name, rest in inside if name in arrays and not _IN_AN_ARRAY.fullmatch(rest)
    ]


def refuse_foreign_files(result: Location, arrays: Collection[str] | None = None) -> None:
    if foreign := foreign_files(result, arrays):
        others = f" and {len(foreign) - 1} more" if foreign[1:] else ""
        raise SettingsError(
            f"{result} holds {foreign[0]!r}{others}, which dmapdist did not write, so it will not be replaced. "
            "Move that away, or choose another output."
        )


def refuse_own_input(output: Location, *inputs: object) -> None:
    if output.exists() and any(output.holds(place) for one in inputs for place in places_behind(one)):
        raise SettingsError(f"{output} holds this job's own input, so it will not be replaced. Choose another output.")


def _own_arrays(result: Location) -> list[str]:
    root = root_attributes(result)
    if recorded := members(root):
        return recorded
    # The first release kept no list. It wrote rows with a checksum, declared variables, and their labels.
    arrays = {name: metadata((result / name / ROOT).read()) for name in result.children() if name != ROOT}
    arrays = {name: array for name, array in arrays.items() if array.get("dimension_names") or array.get("shape") == []}
    listed = " ".join(one.get("coordinates", "") for one in [root, *(array["attributes"] for array in arrays.values())])
    declared = {*VARIABLES, *recipe.NAMES, *listed.split()}
    return [
        name
        for name, array in arrays.items()
        if name in declared or array.get("dimension_names") == [name] or array["codecs"][-1]["name"] == "crc32c"
    ]
