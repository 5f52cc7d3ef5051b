"""``dmapdist compile``: fill numba's cache."""

import argparse
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "compile",
        help="compile the inner loops ahead of their first use",
        description="Fill numba's cache by running small jobs, as the last step of building an image. Set "
        "NUMBA_CACHE_DIR, and NUMBA_CPU_NAME and NUMBA_CPU_FEATURES if the image will run on other processors.",
    )
    parser.set_defaults(execute=execute, quiet=True)


def execute(_options: argparse.Namespace) -> None:
    from dmapdist.jobs.compiling import compile_ahead

    compile_ahead()
