"""One HTML page about a result. It has no scripts and loads nothing."""

import base64
import io
from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.extras import require
from dmapdist.interfaces import plots
from dmapdist.interfaces.summary import Table, summarise
from dmapdist.reopened.fitted import separating

OPENING = '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="generator" content="dmapdist">'
_HEAD = """
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 64em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word }
h2 { font-size: 1.1em; border-bottom: 1px solid #d0d7de; padding-bottom: .2em }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26em, 100%), 1fr)); gap: 1em 2.5em }
section.wide, main > :last-child { grid-column: 1 / -1; overflow-x: auto }
main > :first-child { background: #f3f6f9; border-radius: 6px; padding: 0 1em 1em }
figure { margin: 0 } img { width: 100% } figcaption { color: #57606a; font-size: .9em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .15em 1.2em .15em 0 }
th { font-weight: 600 } td { overflow-wrap: anywhere; min-width: 7em }
thead th, thead + tbody td { white-space: nowrap; min-width: 0 }
</style>
"""


def render_report(result: xr.Dataset, title: str = "result") -> str:
    """What a reader must know, then the pictures, the spectrum, the settings, the choices made and the audit."""
    first, *tables = summarise(result)
    figures = [_figure(draw, caption) for caption, draw in _pictures(result).items()]
    heading = escape(f"Diffusion map: {title}")
    body = "\n".join([_section(first, True), *figures, *(_section(table, bool(table.headings)) for table in tables)])
    head = f"{OPENING}{_HEAD}<title>{heading}</title></head>"
    return f"{head}<body><h1>{heading}</h1><main>\n{body}\n</main></body></html>\n"


def _pictures(result: xr.Dataset) -> dict[str, Callable[..., Any]]:
    """By their captions."""
    numbers, apart, pair = result["mode"].values, separating(result), plots.telling_modes(result)
    pictures: dict[str, Callable[..., Any]] = {}
    without = ""
    if result.attrs.get("isolated_count"):
        # One far stray would squeeze all the other samples into a corner.
        result = result.assign(eigenvector=result["eigenvector"].where(~result["isolated"]))
        without = " Strays are left out."
    if len(pair) == 2:
        which = "which do more than tell groups apart" if apart.any() else "the two slowest"
        which = "the last two" if np.count_nonzero(~apart) < 2 else which
        caption = f"The samples in modes {pair[0]} and {pair[1]}, {which}.{without}"
        pictures[caption] = partial(plots.embedding, result, pair)
    if "points" in result:
        slowest = "the slowest within a group" if apart.any() else "the slowest"
        for chosen, role in ((~apart, slowest), (apart, "which only tells groups apart")):
            for number in numbers[chosen][:1].tolist():
                pictures[f"Mode {number}, {role}, over the data.{without}"] = partial(plots.mode, result, number)
    gap = "A gap after a few small rates means a few slow processes or clusters."
    pictures[f"The rates, not in physical time. {gap}"] = partial(plots.spectrum, result)
    pictures["The solvers' convergence."] = partial(plots.convergence, result)
    return pictures


def _figure(draw: Callable[..., Any], caption: str) -> str:
    # Not through pyplot, which needs a display or the main thread.
    figure = require("matplotlib.figure", "plot", "The report").Figure((5, 3.6), dpi=160, layout="constrained")
    draw(ax=figure.subplots())
    picture = io.BytesIO()
    figure.savefig(picture, format="png", metadata={"Software": None})
    source, caption = base64.b64encode(picture.getvalue()).decode(), escape(caption)
    return (
        f'<figure><img alt="{caption}" src="data:image/png;base64,{source}"><figcaption>{caption}</figcaption></figure>'
    )


def _section(table: Table, wide: bool) -> str:
    def row(cells: tuple[str, ...], headings: int) -> str:
        tags = ["th"] * headings + ["td"] * (len(cells) - headings)
        return (
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for tag, cell in zip(tags, cells, strict=True)) + "</tr>"
        )

    head = f"<thead>{row(table.headings, len(table.headings))}</thead>" if table.headings else ""
    body = "".join(row(cells, 1) for cells in table.rows)
    opening = '<section class="wide">' if wide else "<section>"
    return f"{opening}<h2>{escape(table.title)}</h2><table>{head}<tbody>{body}</tbody></table></section>"
