"""The folder in which a run works. It is named ``*.dmapdist-work``, and holds:

``lock-N``
    Keeps other runs out.
``run-ID/``
    One run's scratch files and draft result. Tasks left over from a killed run cannot touch a later one's.
``checkpoint/``
    Outlives a run that was cut short.
``commit.json``
    Says that a draft is whole and is to become the output.

Anything else in it is someone else's, and stays.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from dmapdist.errors import BandwidthError, SettingsError
from dmapdist.storage.locations import Location
from dmapdist.storage.lock import Lock, is_lock_file, locked

SUFFIX = ".dmapdist-work"
COMMIT = "commit.json"
_CHECKPOINT = "checkpoint"
# A file is written under its name and a random suffix, and then renamed.
_OWN_NAME = re.compile(
    r"(lock-\d+|commit\.json|checkpoint(/manifest\.json|/[0-9a-f]{12}-[\w-]+)?|run-[0-9a-f]{12})(\.[0-9a-f]{32})?"
)
_DRAFT = re.compile(r"run-[0-9a-f]{12}/draft-[0-9a-f]{8}")
_LONGEST_NAME_INSIDE = 200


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
            if name not in keep and not is_lock_file(name) and _OWN_NAME.fullmatch(name):
                (self.folder / name).remove()


def workspace_of(output: Location) -> Location:
    """Beside where the output really is, so that every link to it takes the same lock and a rename can reach it."""
    output = output.resolved()
    if output.is_web:
        raise SettingsError(f"{output} is on a web server, which can only be read. Write to a disk or an object store.")
    if output.is_bucket or (output.is_local and os.path.ismount(output.path)):
        raise SettingsError(f"{output} is a whole bucket or disk. Name a place inside it, such as {output}/modes.zarr.")
    return output.sibling(SUFFIX)


def existing_workspace(output: Location) -> Location | None:
    folder = output.resolved().sibling(SUFFIX)
    return folder if not (output.is_bucket or output.is_web) and folder.exists() else None


def check_workspace(folder: Location, shared: bool = False) -> None:
    """Refuse a folder that merely has the name of one. If it may be ``shared``, only what is in the way counts."""
    names = [f"{_CHECKPOINT}/{name}" for name in (folder / _CHECKPOINT).children()]
    for name in names if shared else folder.children() + names:
        if not _OWN_NAME.fullmatch(name):
            raise _not_ours(folder / name)
    for place in (folder, folder / _CHECKPOINT):
        if (place.info() or {}).get("type") == "file":
            raise _not_ours(place)
    read_commit(folder)


def read_commit(folder: Location) -> Commit | None:
    content = (folder / COMMIT).read()
    if content is None:
        return None
    with suppress(KeyError, TypeError, ValueError):
        record = json.loads(content)
        if _DRAFT.fullmatch(draft := f"{record['run']}/{record['draft']}"):
            return Commit(folder / record["run"], folder / draft, record["replaced"])
    raise _not_ours(folder / COMMIT)


def write_commit(folder: Location, commit: Commit) -> None:
    record = {"run": commit.run.name, "draft": commit.draft.name, "replaced": commit.replaced}
    (folder / COMMIT).write(json.dumps(record).encode())


@contextmanager
def open_workspace(folder: Location, resumable: bool) -> Iterator[Workspace]:
    """Lock the folder for one run. Nothing stays, except a checkpoint that another try can use."""
    check_workspace(folder, shared=True)
    with locked(folder) as lock:
        workspace = Workspace(lock, folder / f"run-{uuid.uuid4().hex[:12]}", (folder / COMMIT).exists())
        try:
            workspace.clear(keep_checkpoint=True)
            workspace.run.make_folder()
            if not folder.is_local:  # better to learn of a denial or of too long a name now than after the solve
                (probe := workspace.run / ("x" * _LONGEST_NAME_INSIDE)).write(b"")
                probe.remove()
            yield workspace
            resumable = False
        except BandwidthError:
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


def _not_ours(place: Location) -> SettingsError:
    return SettingsError(f"dmapdist did not write {place}, so it will neither use nor remove that work folder.")
