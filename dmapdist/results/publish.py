"""Make a finished draft the output, so that a result is whole or not there.

No store can swap two folders in one step. So a commit record is written first, in one step. From then on
``open_result`` finds the new result wherever it is, and if this run dies the next one finishes the move.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dmapdist.errors import SettingsError, TransientError
from dmapdist.progress import log
from dmapdist.results.schema import VARIABLES
from dmapdist.results.stored import is_result, missing_chunks
from dmapdist.storage.locations import Location
from dmapdist.storage.workspace import (
    COMMIT,
    Commit,
    Workspace,
    open_workspace,
    read_commit,
    workspace_of,
    write_commit,
)

_ROOT = "zarr.json"


@contextmanager
def claim_output(output: Location) -> Iterator[Workspace]:
    """The output's workspace, locked, with any earlier run's commit carried out."""
    with open_workspace(workspace_of(output), resumable=True) as workspace:
        _carry_out_commit(workspace, output)
        yield workspace


def check_output(output: Location, overwrite: bool) -> None:
    if not output.exists() or (output.is_local and os.path.isdir(output.path) and not os.listdir(output.path)):
        return
    if not is_result(output):
        raise _not_ours(output)
    if not overwrite:
        raise SettingsError(f"{output} already holds a result. Pass overwrite=True (--overwrite) to replace it.")


def publish(workspace: Workspace, draft: Location, output: Location, overwrite: bool) -> None:
    if damaged := missing_chunks(draft):
        raise TransientError(f"Some workers' chunks of {damaged[0]!r} did not reach {draft}. Nothing was published.")
    check_output(output, overwrite)
    replaced = output.children()
    if replaced and output.is_local:
        _flush_to_disk(draft)
    log.debug("publish: draft is whole")
    workspace.lock.check()
    write_commit(workspace.folder, Commit(workspace.run, draft, replaced))
    log.debug("publish: committed")
    _carry_out_commit(workspace, output)


def unpublish(result: Location) -> None:
    """Remove a result. Its root goes first, so that what is left never opens."""
    (result / _ROOT).remove()
    result.remove()


def is_half_removed(result: Location) -> bool:
    names = set(result.children())
    return _ROOT not in names and not names.isdisjoint(VARIABLES)


def _carry_out_commit(workspace: Workspace, output: Location) -> None:
    """Every step can be repeated."""
    commit = read_commit(workspace.folder)
    if commit is None:
        return
    if is_result(commit.draft):
        (_rename if output.is_local else _copy)(commit, output)
    log.debug("publish: in place")
    (workspace.folder / COMMIT).remove()
    commit.draft.remove()


def _rename(commit: Commit, output: Location) -> None:
    check_output(output, overwrite=True)
    if output.exists():
        os.rename(output.path, (commit.run / "replaced").path)
    log.debug("publish: old result retired")
    os.rename(commit.draft.path, output.path)


def _copy(commit: Commit, output: Location) -> None:
    """An object store cannot rename. Without its root a Zarr group does not open, so that goes first and comes last."""
    draft = commit.draft
    foreign = set(output.children()) - {*commit.replaced, *draft.children()}
    if foreign or ((output / _ROOT).exists() and not is_result(output)):
        raise _not_ours(output)
    unpublish(output)
    log.debug("publish: old result retired")
    draft.copy_files([name for name in draft.files() if name != _ROOT], output)
    log.debug("publish: chunks copied")
    draft.copy_files([_ROOT], output)


def _flush_to_disk(draft: Location) -> None:
    """Or a power cut could take the new result after the old one is gone."""
    for path in draft.filesystem.find(draft.path):
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def _not_ours(output: Location) -> SettingsError:
    return SettingsError(f"{output} exists and is not a dmapdist result, so it will not be replaced.")
