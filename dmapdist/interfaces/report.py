"""One HTML page about a result. It has no scripts and loads nothing."""

import base64
import io
from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any

import xarray as xr

from dmapdist.extras import require
from dmapdist.interfaces import plots
from dmapdist.interfaces.summary import Table, summarise

OPENING = '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="generator" content="dmapdist">'
_HEAD = """
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 64em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word }
h2 { font-size: 1.1em; border-bottom: 1px solid #d0d7de; padding-bottom: .2em }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(26em, 100%), 1fr)); gap: 1em 2.5em }
section { overflow-x: auto }
figure { margin: 0 } img { width: 100% } figcaption { color: #57606a; font-size: .9em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .15em 1.2em .15em 0 }
td { overflow-wrap: anywhere } th { font-weight: 600; white-space: nowrap }
</style>
"""


def render_report(result: xr.Dataset, title: str = "result") -> str:
    """The pictures, the settings, the choices made and the audit."""
    sections = [_section(table) for table in summarise(result)]
    pictures: dict[str, Callable[..., Any]] = {
        "The spectrum. A gap after a few small rates means a few slow processes or clusters.": plots.spectrum
    }
    if result.sizes["mode"] > 1:
        pictures["The samples in the two slowest modes."] = plots.embedding
    if "points" in result:
        pictures["The slowest mode over the data."] = plots.mode
    pictures["The solvers' convergence."] = plots.convergence
    figures = [_figure(partial(draw, result), caption) for caption, draw in pictures.items()]
    heading = escape(f"Diffusion map: {title}")
    body = "\n".join([*figures, *sections])
    head = f"{OPENING}{_HEAD}<title>{heading}</title></head>"
    return f"{head}<body><h1>{heading}</h1><main>\n{body}\n</main></body></html>\n"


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


def _section(table: Table) -> str:
    def row(cells: tuple[str, ...], headings: int) -> str:
        tags = ["th"] * headings + ["td"] * (len(cells) - headings)
        return (
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for tag, cell in zip(tags, cells, strict=True)) + "</tr>"
        )

    lines = [row(table.headings, len(table.headings))] if table.headings else []
    lines += [row(cells, 1) for cells in table.rows]
    return f"<section><h2>{escape(table.title)}</h2><table>{''.join(lines)}</table></section>"
