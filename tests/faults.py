"""Faults at named steps, and the real processes and servers that suffer them."""

import http.server
import io
import json
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np


@contextmanager
def at_step(step, action, occurrence=1):
    """Call ``action`` when a log line that starts with ``step`` appears. Yields the lines so far."""
    lines = []

    class Trigger(logging.Handler):
        def handle(self, record):
            lines.append(record.getMessage())
            if lines[-1].startswith(step) and sum(line.startswith(step) for line in lines) == occurrence:
                action()

    log, trigger = logging.getLogger("dmapdist"), Trigger()
    level = log.level
    log.addHandler(trigger)
    log.setLevel(logging.DEBUG)
    try:
        yield lines
    finally:
        log.removeHandler(trigger)
        log.setLevel(level)


class Outcome(NamedTuple):
    code: int
    summary: dict | None


class Process:
    """The ``dmapdist`` command in a process of its own, which sends ``sent`` to itself, or to ``victim``, at a step.

    It is forked from one that has imported the package, which saves seconds. ``setup`` runs in it first.
    """

    def __init__(self, *arguments, step="never", sent=signal.SIGKILL, occurrence=1, setup=None, victim=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["dmapdist.jobs", "s3fs"])
        self._printed, sender = context.Pipe(duplex=False)
        self._process = context.Process(
            target=_command, args=([*map(str, arguments)], step, sent, victim, occurrence, setup, sender)
        )
        self._process.start()

    def wait(self, seconds=200):
        self._process.join(seconds)
        if self._process.is_alive():
            self._process.kill()
            raise TimeoutError
        with suppress(EOFError, ValueError):
            if self._printed.poll():
                return Outcome(self._process.exitcode, json.loads(self._printed.recv()))
        return Outcome(self._process.exitcode, None)


def _command(arguments, step, sent, victim, occurrence, setup, sender):
    from dmapdist.cli import main

    if setup:
        setup()
    log = logging.getLogger("dmapdist")
    with (
        at_step(step, lambda: os.kill(victim or os.getpid(), sent), occurrence),
        redirect_stdout(io.StringIO()) as printed,
    ):
        log.setLevel = lambda _: None  # the command would turn off the lines that name the steps
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        code = main([*arguments, *["--json"] * (arguments[0] in ("run", "refresh", "plan"))])
    sender.send(printed.getvalue())
    sys.exit(code)


def checkpoint_every_step():
    """Small jobs end before a checkpoint is worth its cost."""
    from dmapdist.fit import checkpoints

    checkpoints.SHARE_OF_RUN = 1e9


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=90, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def is_listening(port, host="127.0.0.1"):
    with suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


@contextmanager
def background(*command, **options):
    """A process and its children, ended on the way out. A failure shows what it printed."""
    with tempfile.TemporaryFile() as printed:
        process = subprocess.Popen(
            [*map(str, command)], stdout=printed, stderr=printed, start_new_session=True, **options
        )
        try:
            yield process
        except BaseException:
            printed.seek(0)
            print(printed.read().decode(errors="replace")[-4000:])
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def s3_options(host, port):
    return {"key": "test", "secret": "not-a-secret", "endpoint_url": f"http://{host}:{port}"}


@contextmanager
def s3_server():
    """A moto server on loopback with the bucket ``bucket``. Yields the options that reach it."""
    import s3fs

    port = free_port()
    with background(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port):
        wait_until(lambda: is_listening(port))
        s3fs.S3FileSystem(**s3_options("127.0.0.1", port)).mkdir("bucket")
        yield s3_options("127.0.0.1", port)


def write_job(path, **content):
    """A job file. JSON's strings, numbers and lists are valid TOML."""

    def lines(table, prefix):
        yield from (f"{key} = {_toml(value)}" for key, value in table.items() if not isinstance(value, dict))
        for key, value in table.items():
            if isinstance(value, dict):
                yield f"[{prefix}{key}]"
                yield from lines(value, f"{prefix}{key}.")

    Path(path).write_text("\n".join(lines(content, "")) + "\n", encoding="utf-8")
    return str(path)


def _toml(value):
    return json.dumps(value, default=str)


def assert_same_answer(result, expected):
    """For modes with well-separated rates, at the default ``tol``."""
    np.testing.assert_allclose(result.rate, expected.rate, atol=1e-4 * float(expected.rate.max()), rtol=0)
    errors = (result.eigenvector - expected.eigenvector).values
    assert np.sqrt(expected.stationary.values @ errors**2).max() < 0.01
    np.testing.assert_array_equal(result.isolated, expected.isolated)
    np.testing.assert_array_equal(result.points, expected.points)


@contextmanager
def web_server(folder, query="", ranges=True, listings=False, absent=404):
    """Serves a folder on loopback, by default as an object store's website does. Yields its URL.

    With a ``query`` it refuses every request that lacks exactly that signature.
    """

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            file = Path(self.translate_path(self.path))
            if self.path.partition("?")[2] != query:
                return self.send_error(403)
            if not (file.is_file() or (listings and file.is_dir())):
                return self.send_error(absent)
            if file.is_dir() or not (ranges and "Range" in self.headers):
                return super().do_GET()
            content, (first, last) = file.read_bytes(), self.headers["Range"].removeprefix("bytes=").split("-")
            first, last = (int(first), int(last or len(content))) if first else (len(content) - int(last), len(content))
            part = content[first : last + 1]
            self.send_response(206 if part else 416)
            self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}")
            self.send_header("Content-Length", len(part))
            self.end_headers()
            self.wfile.write(part)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.handle_error = lambda *_: None  # a client may hang up once it has enough
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def kill_while_growing(seed, home, place):
    """Kill ``ingest``, ``ingest --append`` or ``transform --append`` at a seeded step, and try again.

    Readers find the old rows or all of them, and the retry adds each row once. Returns what was done and found.
    """
    import dmapdist
    from dmapdist.cli import main

    random = np.random.default_rng(seed)
    points, command = random.random((300, 2)), ["append", "ingest", "transform"][seed % 3]
    for name, rows in {"old": points[:200], "new": points[200:], "all": points}.items():
        np.save(home / f"{name}.npy", rows)
    output = place / "out.zarr"
    steps = ["publish: draft is whole", "publish: committed", "publish: old result retired", "publish: in place"]
    growth = ["ingest: wrote file", "ingest: wrote points", "ingest: grew file", "ingest: grew points"]
    if command == "transform":
        fit = dmapdist.diffusion_map(points, n_modes=2, epsilon=0.03, output=home / "fit.zarr", overwrite=True)
        expected, steps = fit.eigenvector.values, ["interpolate: done", *steps]
        first, arguments = (
            ["transform", home / "fit.zarr", home / name, output.url] for name in ("old.npy", "all.npy")
        )
    elif command == "append":
        expected, steps = points, growth
        first, arguments = (["ingest", home / name, output.url] for name in ("old.npy", "new.npy"))
    else:
        expected, steps, first, arguments = points, growth + steps, None, ["ingest", home / "all.npy", output.url]
    if first:
        assert main([*map(str, first)]) == 0
        arguments.append("--append")

    def rows_found():
        if command == "transform":
            values = dmapdist.open_result(output.url).eigenvector.values
        elif first or (output / "zarr.json").exists():
            values = dmapdist.open_points(output.url).values[0:300]
        else:
            return 0
        np.testing.assert_allclose(values, expected[: len(values)], atol=2e-3 * (command == "transform"))
        return len(values)

    step, sent = steps[seed // 3 % len(steps)], random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
    code = Process(*arguments, step=step, sent=int(sent), setup=partial(_adopt, dict(os.environ))).wait().code
    assert code == (75 if sent == signal.SIGTERM else -signal.SIGKILL), (seed, step, code)
    survived = rows_found()
    assert survived in (200 if first else 0, 300), (seed, step)
    assert main([*map(str, arguments)]) == 0, (seed, step)
    assert (rows_found(), place.children()) == (300, ["out.zarr"]), (seed, step)
    return {"command": command, "step": step, "signal": signal.Signals(sent).name, "rows": survived}


def s3_environment(options):
    """For commands that take no storage options."""
    names = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "endpoint_url": "AWS_ENDPOINT_URL"}
    return {names[name]: value for name, value in options.items()}


def _adopt(environment):
    os.environ.update(environment)


def kill_one(client):
    address, pid = min(client.run(os.getpid).items())
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: address not in client.nthreads())
