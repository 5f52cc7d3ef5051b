"""Open a stored result, and never a part of one or a mixture of two."""

import os
from asyncio import to_thread
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import dask
import numpy as np
import xarray as xr
import zarr
from zarr.abc.store import Store
from zarr.storage import WrapperStore

from dmapdist.errors import InputError
from dmapdist.inputs.points import Points
from dmapdist.results.schema import FORMAT_VERSION, make_dataset
from dmapdist.storage.locations import Location
from dmapdist.storage.roots import IDENTITY, MEMBERS, ROOT, members, metadata
from dmapdist.storage.workspace import existing_workspace, read_commit

DATED_FORMAT = "%Y-%m-%dT%H%M%SZ.zarr"
_TRIES_TO_OPEN = 3


def root_attributes(location: Location) -> dict[str, Any]:
    return metadata((location / ROOT).read())["attributes"]


def is_result(location: Location) -> bool:
    return "dmapdist_version" in root_attributes(location)


def missing_chunks(location: Location) -> list[str]:
    """The variables that lack some of their chunks, or are gone altogether."""
    group = zarr.open_group(location.store(read_only=True), mode="r", use_consolidated=False)
    arrays = dict(group.arrays())
    damaged = set(members(dict(group.attrs))) - set(arrays)
    if not location.is_web:  # a server need not list chunks, and a missing one is still an error when it is read
        damaged |= {name for name, array in arrays.items() if array.size and array.nchunks_initialized < array.nchunks}
    return sorted(damaged)


def dated_results(folder: Location) -> list[Location]:
    """The whole results that ``dmapdist refresh`` has put in a folder, oldest first."""
    dated = (folder / name for name in folder.children() if date_of(name))
    return [location for location in dated if is_result(location)]


def date_of(name: str) -> datetime | None:
    try:
        return datetime.strptime(name, DATED_FORMAT).replace(tzinfo=UTC)
    except ValueError:
        return None


def open_result(path: str | os.PathLike[str], *, storage_options: dict[str, Any] | None = None) -> xr.Dataset:
    """Open a stored result lazily, after checking that it is complete.

    For a folder that ``dmapdist refresh`` fills, this is its latest result. Once the result has been replaced or
    removed, reading what the Dataset has not loaded is an error.
    """
    output = Location.of(path, storage_options)
    for _ in range(_TRIES_TO_OPEN):
        location = _find_result(output)
        store = _OneResult(location.store(read_only=True), location, (location / ROOT).read() or b"")
        try:
            result = _open(store)
        except Exception:
            if store.is_current():
                raise
            continue
        if store.is_current():
            return result
    raise InputError(f"{output} keeps being replaced while it is opened.")


def has_labels_of(result: xr.Dataset, points: Points) -> bool:
    """Whether a result carries these points' labels and times. Its fingerprint covers only their values."""
    wanted = make_dataset(points, {"rate": np.zeros(result.sizes["mode"])}, {})
    same_clock = all(wanted.attrs.get(name) == result.attrs.get(name) for name in ("time_step", "time_units"))
    along = {"feature", result["eigenvector"].dims[0]}
    ours, theirs = (
        {str(name): label for name, label in dataset.coords.variables.items() if along & set(label.dims)}
        for dataset in (result, wanted)
    )
    return same_clock and same_labels(ours, theirs)


def same_labels(stored: dict[str, xr.Variable], wanted: dict[str, xr.Variable]) -> bool:
    def same(ours: xr.Variable, theirs: xr.Variable) -> bool:
        with suppress(TypeError):  # as between dates of two calendars
            return ours.attrs.get("units") == theirs.attrs.get("units") and ours.equals(theirs)
        return False

    with dask.config.set(scheduler="synchronous"):  # a cluster may be gone or busy
        return stored.keys() == wanted.keys() and all(same(stored[name], wanted[name]) for name in wanted)


class _OneResult(WrapperStore):
    """A lazy Dataset may outlive its result, and Zarr would then read fill values or another result's chunks."""

    def __init__(self, store: Store, location: Location, root: bytes) -> None:
        super().__init__(store)
        self.location, self.root = location, root
        self._mark = metadata(root)["attributes"].get(IDENTITY, "").encode() or root

    def _with_store(self, store: Store) -> "_OneResult":
        return _OneResult(store, self.location, self.root)

    def is_current(self) -> bool:
        """The root is the first part of a result to go, so what was read before this is True was its own."""
        return bool(self._mark) and self._mark in ((self.location / ROOT).read() or b"")

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        value = await self._store.get(key, prototype, byte_range)
        if not key.endswith(ROOT) and (value is None or not await to_thread(self.is_current)):
            raise InputError(
                f"The chunk {key} is gone: {self.location} was removed or replaced after it was opened. "
                "Open it again or, to keep the old values, load() it before it is replaced."
            )
        return value


def _open(store: _OneResult) -> xr.Dataset:
    location, version = store.location, metadata(store.root)["attributes"].get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise InputError(f"{location} has format {version}. Upgrade dmapdist to open it.")
    if damaged := missing_chunks(location):
        raise InputError(f"{location} is damaged: chunks of {damaged[0]!r} are missing.")
    result = xr.open_zarr(store, consolidated=False, zarr_format=3)
    result.attrs = {name: value for name, value in result.attrs.items() if name not in (IDENTITY, MEMBERS)}
    result.encoding["source"] = str(location)
    return result


def _find_result(output: Location) -> Location:
    present = output.exists()  # first, since it tells a denial from an absence
    if is_result(output):
        return output
    if dated := dated_results(output):
        return dated[-1]
    # A replacement that is under way, or was cut short, has its whole result still in the workspace.
    workspace = existing_workspace(output)
    if workspace and (commit := read_commit(workspace)) and is_result(commit.draft):
        return commit.draft
    if is_result(output):  # the replacement has just ended
        return output
    raise InputError(f"{output} {'is not a complete dmapdist result' if present else 'does not exist'}.")
