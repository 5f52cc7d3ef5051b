"""Make a finished draft the output, so that a result is whole or not there.

No store can swap two folders in one step. So a commit record is written first, in one step. From then on
``open_result`` finds the new result wherever it is, and if this run dies the next one finishes the move.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dmapdist.errors import SettingsError, TransientError
from dmapdist.progress import log
from dmapdist.results.ownership import refuse_foreign_files
from dmapdist.results.stored import is_result, missing_chunks
from dmapdist.storage.appending import drop_uncommitted_rows
from dmapdist.storage.locations import Location
from dmapdist.storage.roots import ROOT
from dmapdist.storage.workspace import (
    COMMIT,
    Commit,
    Workspace,
    open_workspace,
    read_commit,
    workspace_of,
    write_commit,
)


@contextmanager
def claim_output(output: Location, folder: Location | None = None) -> Iterator[Workspace]:
    """The output's workspace, locked, with any earlier run's commit carried out and half-done append undone."""
    with open_workspace(folder or workspace_of(output), resumable=True) as workspace:
        _carry_out_commit(workspace, output)
        drop_uncommitted_rows(output)
        yield workspace


def is_vacant(output: Location) -> bool:
    return not output.exists() or (output.is_folder() and not output.children())


def check_output(output: Location, overwrite: bool) -> None:
    if is_vacant(output):
        return
    if not is_result(output):
        raise _not_ours(output)
    if not overwrite:
        raise SettingsError(f"{output} already holds a result. Pass overwrite=True (--overwrite) to replace it.")
    if output.is_local and not os.access(output.path, os.W_OK):
        raise SettingsError(f"Permission denied: {output} is write-protected, so it will not be replaced.")
    refuse_foreign_files(output)


def publish(workspace: Workspace, draft: Location, output: Location, overwrite: bool) -> None:
    if damaged := missing_chunks(draft):
        raise TransientError(f"Some workers' chunks of {damaged[0]!r} did not reach {draft}. Nothing was published.")
    if not is_vacant(output):
        flush_to_disk(draft)  # or a power cut could take the new result after the old one is gone
    log.debug("publish: draft is whole")
    check_output(output, overwrite)
    workspace.lock.check()
    write_commit(workspace.folder, Commit(workspace.run, draft, output.children()))
    log.debug("publish: committed")
    _carry_out_commit(workspace, output)


def unpublish(result: Location) -> None:
    """Remove a result. Its root goes first, so that what is left never opens."""
    (result / ROOT).remove()
    result.remove()


def flush_to_disk(folder: Location) -> None:
    for name in folder.files() if folder.is_local else ():
        with open((folder / name).path, "rb+") as file:
            os.fsync(file.fileno())


def _carry_out_commit(workspace: Workspace, output: Location) -> None:
    """Every step can be repeated."""
    commit = read_commit(workspace.folder)
    if commit is None:
        return
    if (commit.draft / ROOT).exists():
        (_rename if output.is_local else _copy)(commit, output.resolved())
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
    if (root := (output / ROOT).read()) and root != (draft / ROOT).read() and not is_result(output):
        raise _not_ours(output)
    refuse_foreign_files(output, {*commit.replaced, *draft.children()})
    unpublish(output)
    log.debug("publish: old result retired")
    draft.copy_files([name for name in draft.files() if name != ROOT], output)
    log.debug("publish: chunks copied")
    draft.copy_files([ROOT], output)


def _not_ours(output: Location) -> SettingsError:
    return SettingsError(f"{output} exists and is not a dmapdist result, so it will not be replaced.")
