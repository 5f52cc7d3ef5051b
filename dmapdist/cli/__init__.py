"""The ``dmapdist`` command."""

import argparse
import json
import logging
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from typing import NoReturn

from dmapdist.cli.stopping import stop_on_sigterm
from dmapdist.errors import BUG, SettingsError, describe, exit_code, redact
from dmapdist.version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message} (see '{self.prog} --help')")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="dmapdist",
        description="Exact diffusion maps with Sinkhorn weights, out of core, on Dask.",
        epilog="Exit codes: 0 done or unchanged, 2 usage, 3 not converged, 65 bad input, 70 a bug, 75 worth retrying.",
    )
    parser.add_argument("--version", action="version", version=f"dmapdist {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(import_module("dmapdist.cli.commands").__path__):
        import_module(f"dmapdist.cli.commands.{module.name}").register(commands)
    log, handler = logging.getLogger("dmapdist"), logging.StreamHandler()
    report = partial(_report, as_json="--json" in (sys.argv[1:] if arguments is None else arguments))
    try:
        options = parser.parse_args(arguments)
        handler.setFormatter(logging.Formatter("%(message)s" if sys.stderr.isatty() else "%(asctime)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.WARNING if getattr(options, "quiet", False) else logging.INFO)
        with stop_on_sigterm(report):
            options.execute(options)
    except (Exception, KeyboardInterrupt) as error:
        return report(error)
    finally:
        log.removeHandler(handler)
    return 0


def _report(error: BaseException, as_json: bool) -> int:
    code = exit_code(error)
    if code == BUG:
        print(redact("".join(traceback.format_exception(error))), end="", file=sys.stderr, flush=True)
    else:
        print(f"dmapdist: error: {describe(error)['error']}", file=sys.stderr, flush=True)
    if as_json:
        print(json.dumps(describe(error)), flush=True)
    return code
