"""``dmapdist info``: describe a stored result."""

import argparse
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "info", help="describe a result", description="Print a result's data, settings, choices, audit and spectrum."
    )
    parser.add_argument("result", metavar="RESULT", help="the path or URL of a stored result")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist import open_result
    from dmapdist.interfaces.summary import as_text

    print(as_text(open_result(options.result)))
