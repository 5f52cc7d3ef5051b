"""What the report says, and how a real browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from dmapdist import diffusion_map, open_points, open_result
from dmapdist.interfaces import plots
from dmapdist.interfaces.report import render_report
from dmapdist.interfaces.summary import summarise

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
NAMES = ["<img src=x onerror=alert(1)>", "</td><script>" + "long" * 30]
# The report allows no scripts, so a page around it does the measuring.
MEASURE = """
const page = document.querySelector("iframe").contentDocument, all = selector => [...page.querySelectorAll(selector)];
const lines = cell => {
    const range = page.createRange();
    range.selectNodeContents(cell);
    return range.getClientRects().length;
};
document.body.textContent = JSON.stringify({
    numbers: all("thead + tbody td").length,
    broken: all("td").filter(cell => /^[-+<., \\de]+$/.test(cell.textContent) && lines(cell) > 1).length,
    scrolling: all("html, section").filter(part => part.scrollWidth > part.clientWidth).length,
    pictures: all("img").map(picture => picture.naturalWidth > 0),
    scripts: all("script").length,
    text: page.body.innerText,
});
"""


@pytest.fixture(scope="module")
def pieces():
    """Two boxes far apart, and one sample far from both."""
    points = np.random.default_rng(0).random((601, 2)) * [2, 1]
    points[400:600] = points[400:600] / 2 + 10
    points[600] = 1000
    return diffusion_map(open_points(pd.DataFrame(points, columns=NAMES)), epsilon=0.02, n_modes=5, method="blocks")


def tables(result):
    return {table.title: table for table in summarise(result)}


def test_it_opens_with_pieces_strays_and_unresolved_rates(pieces):
    first = dict(summarise(pieces)[0].rows)
    assert first["pieces"] == "The data falls into 2 separate pieces. Mode 1 only tells groups apart."
    assert first["strays"].startswith("1 of 601 samples, with 0.17% of the weight")
    assert first["rates"].startswith("Mode 1 is unresolved")
    assert tables(pieces)["Spectrum"].rows[0][1].startswith("< ")


def test_the_embedding_skips_modes_that_only_tell_pieces_apart(pieces):
    ax = plots.embedding(pieces, ax=Figure().subplots())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("mode 2", "mode 3")
    assert plots.telling_modes(pieces.sel(mode=[1, 2])) == [1, 2]
    assert "ask for more modes" in render_report(pieces.sel(mode=[1]))


@given(st.floats(-12, 9), st.floats(-5, -0.5))
def test_rates_are_rounded_to_the_digits_that_are_known(pieces, size, accuracy):
    rate, error = 10**size, 10 ** (size + accuracy)
    mode = pieces.sel(mode=[2]).assign(
        rate=("mode", [rate]), rate_stderr=("mode", [error]), rate_tolerance=("mode", [error / 20])
    )
    shown = Decimal(tables(mode)["Spectrum"].rows[0][1])
    assert abs(float(shown) - rate) <= error / 10
    assert rate > 10 or 10.0 ** shown.as_tuple().exponent >= error / 101


@pytest.mark.parametrize("name", ["adaptive", "blocks", "grid", "landmarks"])
def test_format_1_gets_a_report(tmp_path, name):
    zipfile.ZipFile(Path(__file__).parents[1] / "results" / "stored" / f"format-1-{name}.zip").extractall(tmp_path)
    page = render_report(open_result(tmp_path))
    assert "modes 1 and 2" in page and "No rate is zero" in page


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_in_a_browser(pieces, tmp_path):
    report = html.escape(render_report(pieces, title=NAMES[0]))
    frame = f'<iframe width="1100" height="800" style="border: 0" srcdoc="{report}"></iframe>'
    around = tmp_path / "around.html"
    around.write_text(f'<meta charset="utf-8">{frame}<script>onload = () => {{{MEASURE}}}</script>', encoding="utf-8")
    options = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    # No name resolves, and no service of the browser's starts.
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-quic", "--disable-sync"]
    options += ["--disable-background-networking", "--disable-component-update"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--no-sandbox")  # as root it does not start otherwise
    command = [BROWSER, *options, "--dump-dom", around.as_uri()]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", page, re.DOTALL)[1]))
    assert seen["numbers"] >= 20
    assert (seen["broken"], seen["scrolling"], seen["scripts"]) == (0, 0, 0)
    assert seen["pictures"] == [True] * 5
    assert all(name in seen["text"] for name in NAMES)
