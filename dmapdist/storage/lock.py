"""A lock on a folder, local or in an object store, that expires when its holder dies.

Lock files are numbered, each is created exclusively, and the highest number holds the lock. Taking over
from a dead holder means creating the next number, so only one of several rivals can succeed, and a
holder that was merely frozen finds out when it next checks.
"""

import json
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from dmapdist.errors import BusyError, SettingsError
from dmapdist.progress import log
from dmapdist.storage.locations import Location

LEASE_SECONDS = 60.0
"""A holder that has not renewed its lock for this long counts as dead."""
_RENEWALS_PER_LEASE = 6
_RELEASED = b"released"
_LOCK_NAME = re.compile(r"lock-(\d+)")


@dataclass(frozen=True)
class Lock:
    folder: Location
    number: int
    content: bytes

    @property
    def file(self) -> Location:
        return self.folder / f"lock-{self.number}"

    def is_held(self) -> bool:
        return _highest_number(self.folder) == self.number and self.file.read() == self.content

    def check(self) -> None:
        if not self.is_held():
            raise BusyError(f"Another run has taken over {self.folder}.")


@contextmanager
def locked(folder: Location) -> Iterator[Lock]:
    """Hold the lock, and afterwards remove the folder if nothing else is in it."""
    lock, released = _acquire(folder), threading.Event()

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            try:
                if lock.is_held():
                    lock.file.write(lock.content)
            except Exception as error:  # each store has its own; the next renewal may succeed
                log.warning("Could not renew the lock on %s: %s", folder, error)

    renewer = threading.Thread(target=renew, name="dmapdist-lock", daemon=True)
    renewer.start()
    try:
        yield lock
    finally:
        released.set()
        renewer.join()
        if lock.is_held():
            _release(lock)
        _remove_if_empty(folder)


def is_lock_file(name: str) -> bool:
    return _LOCK_NAME.fullmatch(name.partition(".")[0]) is not None


def holder(folder: Location) -> str | None:
    """A description of the live run that holds the lock, if there is one."""
    return _live_holder(folder / f"lock-{_highest_number(folder)}")


def _acquire(folder: Location) -> Lock:
    process = {"host": socket.gethostname(), "pid": os.getpid(), "table": _process_table(), "id": uuid.uuid4().hex}
    content, rival = json.dumps(process).encode(), None
    for _ in range(3):
        number = _highest_number(folder)
        if rival := _live_holder(folder / f"lock-{number}"):
            break
        lock = Lock(folder, number + 1, content)
        # A rival may create this very file, or remove the folder on its way out.
        with suppress(FileExistsError, FileNotFoundError):
            _create_exclusively(lock)
            if lock.is_held():
                return lock
    raise BusyError(
        f"Another run{f' ({rival})' if rival else ''} holds {folder}. "
        f"If it has died, its lock expires within {LEASE_SECONDS:g} s."
    )


def _release(lock: Lock) -> None:
    try:
        # The highest goes last, or a dead holder's file would briefly hold the lock again.
        for name in sorted(filter(is_lock_file, lock.folder.children()), key=lambda name: name == lock.file.name):
            (lock.folder / name).remove()
    except SettingsError:  # the store denies deletes, and the next run should be told that, not that it is busy
        lock.file.write(_RELEASED)
        raise


def _create_exclusively(lock: Lock) -> None:
    target = lock.file
    if not target.is_local:
        try:
            with target.reached() as filesystem:
                filesystem.pipe_file(target.path, lock.content, mode="create")
        except FileNotFoundError as error:
            raise SettingsError(f"Cannot write to {lock.folder}: {error}") from error
        return
    lock.folder.make_folder()
    try:
        with open(target.path, "xb") as file:
            file.write(lock.content)
    except FileExistsError:
        raise
    except OSError:  # a full disk leaves an empty file, which would keep others out until it expired
        target.remove()
        _remove_if_empty(lock.folder)
        raise


def _highest_number(folder: Location) -> int:
    return max((int(match[1]) for match in map(_LOCK_NAME.fullmatch, folder.children()) if match), default=0)


def _live_holder(file: Location) -> str | None:
    content = file.read()
    try:
        if content in (None, _RELEASED) or not _is_fresh(file, time.time()):
            return None
        process = json.loads(content or b"")
    except FileNotFoundError:
        return None
    except ValueError:
        return "just starting"
    if process["table"] == _process_table() and not _is_running(process["pid"]):
        return None
    return f"process {process['pid']} on {process['host']}"


def _is_fresh(file: Location, now: float) -> bool:
    with file.reached() as filesystem:
        return now - filesystem.modified(file.path).timestamp() <= LEASE_SECONDS


def _process_table() -> str:
    """Tells apart the machines, boots and containers within which a process number means something."""
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace}"


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _remove_if_empty(folder: Location) -> None:
    if folder.is_local:
        with suppress(OSError):
            os.rmdir(folder.path)
