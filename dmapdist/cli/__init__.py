"""The ``dmapdist`` command."""

import argparse
import logging
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from dmapdist.errors import DmapError, SettingsError, TransientError
from dmapdist.version import __version__

_BUG, _INTERRUPTED = 70, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message} (see '{self.prog} --help')")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="dmapdist",
        description="Exact diffusion maps with Sinkhorn weights, out of core, on Dask.",
        epilog="Exit codes: 0 done, 2 usage, 3 not converged, 65 bad input, 70 a bug, 75 worth retrying.",
    )
    parser.add_argument("--version", action="version", version=f"dmapdist {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(import_module("dmapdist.cli.commands").__path__):
        import_module(f"dmapdist.cli.commands.{module.name}").register(commands)
    log, handler = logging.getLogger("dmapdist"), logging.StreamHandler()
    try:
        options = parser.parse_args(arguments)
        handler.setFormatter(logging.Formatter("%(message)s" if sys.stderr.isatty() else "%(asctime)s %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.WARNING if getattr(options, "quiet", False) else logging.INFO)
        options.execute(options)
    except (DmapError, OSError) as error:
        print(f"dmapdist: error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", TransientError.exit_code)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception:
        traceback.print_exc()
        return _BUG
    finally:
        log.removeHandler(handler)
    return 0
