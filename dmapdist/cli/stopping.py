"""Turn SIGTERM into an orderly stop, within the 30 s that Kubernetes and SLURM allow before they kill."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from dmapdist.errors import Stopped

_GRACE_SECONDS = 25.0
_MESSAGE = "Stopped by SIGTERM. The same command goes on from the last checkpoint."


@contextmanager
def stop_on_sigterm(report: Callable[[BaseException], int]) -> Iterator[None]:
    """Raise ``Stopped``. If the block has not ended soon after, ``report`` it and exit with the code returned."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended = threading.Event()
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def stop(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: None)  # a second one must not interrupt the checkpoint
        raise Stopped(_MESSAGE)

    def enforce() -> None:
        # Python runs no handler while the main thread is in compiled code, but it writes to this socket at once.
        with receiver:
            while numbers := receiver.recv(64):
                if signal.SIGTERM in numbers and not ended.wait(_GRACE_SECONDS):
                    os._exit(report(Stopped(_MESSAGE)))

    threading.Thread(target=enforce, name="dmapdist-stop", daemon=True).start()
    previous_socket, previous_handler = signal.set_wakeup_fd(sender.fileno()), signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        ended.set()
        signal.signal(signal.SIGTERM, previous_handler)
        signal.set_wakeup_fd(previous_socket)
        sender.close()
