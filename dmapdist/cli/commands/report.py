"""``dmapdist report``: one HTML page about a stored result."""

import argparse
from pathlib import Path
from typing import Any

from dmapdist.errors import SettingsError


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="write an HTML page about a result",
        description="Write one self-contained page with a result's pictures, settings, choices and audit.",
    )
    parser.add_argument("result", metavar="RESULT", help="the path or URL of a stored result")
    parser.add_argument(
        "page", nargs="?", type=Path, metavar="PAGE", help="the file to write (default: the result's name, as .html)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace PAGE even if it is not an earlier report")
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist import open_result
    from dmapdist.interfaces.report import OPENING, render_report
    from dmapdist.storage.locations import Location

    result, location = open_result(options.result), Location.of(options.result)
    beside = Path(str(location))
    page = options.page or (beside if location.is_local else Path(beside.name)).with_suffix(".html")
    if page.is_dir() or not page.parent.is_dir():
        raise SettingsError(f"{page} must be a file in a folder that exists.")
    if page.exists() and not options.overwrite:
        with page.open("rb") as earlier:
            if earlier.read(len(OPENING)) != OPENING.encode():
                raise SettingsError(f"{page} exists and is not a report. Pass --overwrite to replace it.")
    page.write_text(render_report(result, title=beside.name), encoding="utf-8")
    print(page)
