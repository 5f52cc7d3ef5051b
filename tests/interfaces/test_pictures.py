"""Plots draw the result's own numbers, and the report and ``info`` keep users' text as text."""

from html.parser import HTMLParser

import dask.array
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from dmapdist import SettingsError, diffusion_map, open_points, open_result
from dmapdist.cli import main
from dmapdist.interfaces import plots
from dmapdist.interfaces.binning import bin_samples

HOSTILE = ["<script>alert(1)</script>", "$\\frac{$ \x1b[2J & co"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("pictures") / "out.zarr"
    frame = pd.DataFrame(np.random.default_rng(0).random((500, 2)) * [2, 1], columns=HOSTILE)
    frame = frame.assign(kind=["$a", "b$_$"] * 250, date=pd.date_range("2020", periods=500))
    diffusion_map(open_points(frame), epsilon=0.02, n_modes=3, output=path)
    return path


@pytest.fixture
def ax():
    return Figure().subplots()


@given(st.integers(0, 2**32), st.sampled_from([0, -1e6]), st.integers(40, 1000))
def test_bins_are_numpys(seed, offset, chunk):
    x, y, values = np.random.default_rng(seed).normal(size=(3, 1000)) * [[1e-3], [50], [1]] + offset
    x.sort()
    bins = bin_samples(dask.array.from_array(x, chunk), y, values, 32)
    shape, limits = bins.totals.shape[1:], np.reshape(bins.extent, (2, 2))
    assert all(16 <= size <= 34 for size in shape)
    np.testing.assert_array_equal(bins.totals[0], np.histogram2d(x, y, shape, limits)[0])
    np.testing.assert_allclose(bins.totals[1], np.histogram2d(x, y, shape, limits, weights=values)[0], atol=1e-9)


def test_spectrum_has_error_bars(stored, ax):
    result = open_result(stored).assign(rate_stderr=("mode", [0.1, 0.2, 0.3]))
    (bars,) = plots.spectrum(result, ax).containers[0].lines[2]
    expected = result.rate.values[:, None] + np.outer([0.1, 0.2, 0.3], [-1, 1])
    np.testing.assert_allclose(np.array(bars.get_segments())[:, :, 1], expected)


def test_few_samples_are_dots(stored, ax):
    result = open_result(stored)
    (dots,) = plots.embedding(result, (1, 3), color="kind", ax=ax).collections
    np.testing.assert_array_equal(dots.get_offsets(), result.eigenvector.sel(mode=[1, 3]))
    np.testing.assert_array_equal(dots.get_array(), [0, 1] * 250)
    ax.figure.draw_without_rendering()
    with pytest.raises(SettingsError, match="no mode 4"):
        plots.embedding(result, (1, 4), ax=ax)


def test_many_samples_are_binned(stored, ax, monkeypatch):
    monkeypatch.setattr(plots, "_MOST_DOTS", 10)
    result = open_result(stored)
    (image,) = plots.mode(result, ax=ax).images
    left, right, _, _ = image.get_extent()
    means = image.get_array().mean(axis=0)
    # The slowest mode of a box is a cosine along its long side.
    cosine = np.cos(np.pi / 2 * np.linspace(left, right, len(means)))
    assert abs(np.ma.corrcoef(means, cosine)[0, 1]) > 0.97
    assert plots.mode(result, over="date", ax=Figure().subplots()).images[0].get_array().sum() == 500


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.filterwarnings("ignore:Glyph")
def test_report(stored):
    assert main(["report", str(stored)]) == 0
    page, result = Page(stored.with_suffix(".html").read_text(encoding="utf-8")), open_result(stored)
    assert "script" not in page.tags
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 4
    for text in (*HOSTILE, result.attrs["method_reason"]):
        assert text in page.text


def test_report_replaces_no_other_file(stored, tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    assert main(["report", str(stored), str(tmp_path / "notes.html")]) == 2
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_info(stored, capsys):
    assert main(["info", str(stored)]) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    assert shown.startswith("Read this first")
    assert ["time", "step", "1", "days"] in [line.split() for line in shown.splitlines()]
    assert main(["info", str(stored.parent)]) == 65
