"""The folder in which a run works. It is named ``*.dmapdist-work``, and holds:

``lock-N``
    Keeps other runs out.
``run-ID/``
    One run's scratch files and draft result. Tasks left over from a killed run cannot touch a later one's.
``checkpoint/``
    Outlives a run that was cut short.
``commit.json``
    Says that a draft is whole and is to become the output.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from dmapdist.errors import BandwidthError, ConvergenceError, SettingsError
from dmapdist.storage.locations import Location
from dmapdist.storage.lock import Lock, is_lock_file, locked

SUFFIX = ".dmapdist-work"
COMMIT = "commit.json"
_CHECKPOINT = "checkpoint"


class Commit(NamedTuple):
    run: Location
    draft: Location
    replaced: list[str]
    """The names that the old result had in the output."""


@dataclass(frozen=True)
class Workspace:
    lock: Lock
    run: Location
    inherited_commit: bool
    """An earlier run died after it had committed its result."""

    @property
    def folder(self) -> Location:
        return self.lock.folder

    @property
    def checkpoint(self) -> Location:
        return self.folder / _CHECKPOINT

    def new_draft(self) -> Location:
        return self.run / f"draft-{uuid.uuid4().hex[:8]}"

    def clear(self, keep_checkpoint: bool) -> None:
        """Remove what runs have left, except a commit that is still to be carried out."""
        keep = [_CHECKPOINT] if keep_checkpoint and self.checkpoint.children() else []
        if commit := read_commit(self.folder):
            keep += [COMMIT, commit.run.name]
        for name in self.folder.children():
            if name not in keep and not is_lock_file(name):
                (self.folder / name).remove()


def workspace_of(output: Location) -> Location:
    if output.is_bucket or (output.is_local and os.path.ismount(output.path)):
        raise SettingsError(f"{output} is a whole bucket or disk. Name a place inside it, such as {output}/modes.zarr.")
    return output.sibling(SUFFIX)


def existing_workspace(output: Location) -> Location | None:
    folder = output.sibling(SUFFIX)
    return folder if not output.is_bucket and folder.exists() else None


def read_commit(folder: Location) -> Commit | None:
    content = (folder / COMMIT).read()
    if content is None:
        return None
    record = json.loads(content)
    return Commit(folder / record["run"], folder / record["run"] / record["draft"], record["replaced"])


def write_commit(folder: Location, commit: Commit) -> None:
    record = {"run": commit.run.name, "draft": commit.draft.name, "replaced": commit.replaced}
    (folder / COMMIT).write(json.dumps(record).encode())


@contextmanager
def open_workspace(folder: Location, resumable: bool) -> Iterator[Workspace]:
    """Lock the folder for one run. Nothing stays, except a checkpoint that another try can use."""
    with locked(folder) as lock:
        workspace = Workspace(lock, folder / f"run-{uuid.uuid4().hex[:12]}", (folder / COMMIT).exists())
        try:
            workspace.clear(keep_checkpoint=True)
            workspace.run.make_folder()
            yield workspace
            resumable = False
        except (BandwidthError, ConvergenceError):
            resumable = False  # the solve ran to its end, and another try would end the same way
            raise
        except Exception:
            lock.check()  # a run that was taken over has lost its files, which explains its failure
            raise
        finally:
            if lock.is_held():
                workspace.clear(keep_checkpoint=resumable)
            else:
                workspace.run.remove()
