"""Let a worker reuse freed memory while it solves.

A nanny sets ``MALLOC_TRIM_THRESHOLD_``, after which glibc gets every array over 128 kB from the system afresh. Faulting
those pages in takes a third of a solver's time.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_VARIABLES = {
    _TRIM_THRESHOLD: "MALLOC_TRIM_THRESHOLD_",
    _TOP_PAD: "MALLOC_TOP_PAD_",
    _MMAP_THRESHOLD: "MALLOC_MMAP_THRESHOLD_",
}
_DEFAULT_BYTES = 2**17
# The thresholds are those that glibc reaches when left to itself. The pad keeps a thread's last heap mapped.
_WHILE_SOLVING = {_TRIM_THRESHOLD: 2**26, _TOP_PAD: 2**26, _MMAP_THRESHOLD: 2**25}

_is_pinned = platform.libc_ver()[0] == "glibc" and _VARIABLES[_TRIM_THRESHOLD] in os.environ
_libc = ctypes.CDLL(None) if _is_pinned else None
_lock, _users = threading.Lock(), 0


@contextmanager
def reusing_memory() -> Iterator[None]:
    """The last to leave puts the worker's own settings back."""
    _count_user(1)
    try:
        yield
    finally:
        _count_user(-1)
        return_free_memory()


def return_free_memory() -> None:
    if _libc:
        _libc.malloc_trim(0)


def _count_user(change: int) -> None:
    global _users
    with _lock:
        _users += change
        for option, size in _WHILE_SOLVING.items() if _libc else ():
            given = os.environ.get(_VARIABLES[option], "")
            _libc.mallopt(option, size if _users else int(given) if given.isdigit() else _DEFAULT_BYTES)  # type: ignore[union-attr]
