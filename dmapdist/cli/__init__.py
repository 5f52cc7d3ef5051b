"""The ``dmapdist`` command. Each command's module imports the numerical libraries only when it runs."""

import argparse
import logging
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from dmapdist.cli import run
from dmapdist.errors import DmapError, SettingsError, TransientError
from dmapdist.version import __version__

_COMMANDS = (run,)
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
    for command in _COMMANDS:
        command.register(commands)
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
