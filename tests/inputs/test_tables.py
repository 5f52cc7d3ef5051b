"""Text tables, Parquet and COLVAR files give the numbers that were written, or say what is unclear."""

import gzip
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmapdist import DmapError, InputError, SettingsError, diffusion_map, open_points
from dmapdist.inputs.formats.text import delimited, lines, logs

VALUES = np.array([[1.5, -2.25], [0.125, 1234.5], [-3.0, 7.75], [4.5, 0.5], [2.0, -1.0], [8.25, 3.0]])


def table(header="x,y", row="{0},{1}", decimal=".", top="", end="\n", bottom=""):
    lines = [row.format(*(str(value).replace(".", decimal) for value in pair), i=i) for i, pair in enumerate(VALUES)]
    return top + end.join([header] * bool(header) + lines) + end + bottom


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_points(tmp_path / name, **options)

    return read


SAVED = {
    "clean": table(),
    "no final line end": table().rstrip(),
    "tabs": table("x\ty", "{0}\t{1}"),
    "European spreadsheet": table("x;y", "{0};{1}", ",", "\ufeffSurvey 2024;\r\n;\r\n", "\r\n", ";\r\n;\r\n"),
    "unpadded title": table(top="Measurements of March\n\n"),
    "title with a comma": table(top="Measurements at sea, March\n"),
    "separator hint": table("x;y", "{0};{1}", top="sep=;\n"),
    "old line ends": table(end="\r"),
    "blank rows between": table(end="\n\n"),
    "empty cells between": table(end="\n,\n"),
    "quoted decimal commas": table('"x","y"', '"{0}","{1}"', ","),
    "padded cells": table(" x , y ", " {0} , {1} "),
    "blank columns around": table(",x,y,", ",{0},{1},"),
    "trailing delimiter": table("x,y", "{0},{1},"),
    "pandas index": table(",x,y", "{i},{0},{1}"),
    "R row names": table('"x" "y"', '"r{i}" {0} {1}'),
    "aligned columns": table("#   x     y", "  {0}    {1}"),
    "aligned with decimal commas": table("x y", "{0} {1}", ","),
    "units row": table("x,y\n(m),(m)"),
    "comments": table(top="# made by hand, twice\n", bottom="# end\n"),
    "header repeated": table().replace("4.5,0.5", "x,y\n4.5,0.5"),
    "thousands": table("x;y", "{0};{1}", ",").replace("1234,5", "1.234,5"),
    "quoted thousands": table().replace("1234.5", '"1,234.5"'),
    "typographic minus": table().replace("-", "−"),
    "time and text": table("Time (s),x,name,y", '{i},{0},"a, {i}\nb",{1}'),
    "dates": table("day,x,y", "2024-01-1{i},{0},{1}"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it(read, form):
    points = read(SAVED[form])
    np.testing.assert_array_equal(points.values, VALUES)
    assert points.recipe.names.tolist() == ["x", "y"]


@pytest.mark.parametrize("header", ["", "0,1", "9000.5,9010.5", "@ title"])
def test_no_names(read, header):
    np.testing.assert_array_equal(read(table(header)).values, VALUES)


def test_encodings_and_compression(read):
    np.testing.assert_array_equal(read(gzip.compress(table().encode()), "t.csv.gz").values, VALUES)
    wide = table("µ\ty", "{0}\t{1}").encode("utf-16")
    assert read(wide, encoding="utf-16").recipe.names.tolist() == ["µ", "y"]
    with pytest.raises(InputError, match="encoding="):
        read(wide)


UNCLEAR = [
    (table().replace("7.75", "7.7x"), "Line 4 .* '7.7x' in the column 'y'"),
    (table().replace("-2.25", "oops"), "Line 2 "),
    (table().replace(",-2.25", ""), "Line 2 .* 1 cells"),
    (table("").replace("-2.25", "oops"), "Line 1 "),
    (table().replace("7.75", ""), "row 3 .* 'y'"),
    (table().replace("7.75", "#N/A"), "row 3 .* 'y'"),
    (table().replace("7.75", "7,75"), "Line 4 .* 3 cells"),
    (table(row="{0},{1}%"), "'-2.25%'"),
    (table("x;y", "{0};{1}", ",").replace("7,75", "7.75"), "'7.75'"),
    (table("name,x,y", "a{i},{0},{1}", bottom="Total,13.4,1243.5\n"), "summary"),
    ("day,x\n2024-01-01,NaN\n2024-01-02,1.5\n2024-01-03,2.5\n", "row 1 .* 'x'"),
    ("2024-01-01,\n2024-01-02,1.5\n2024-01-03,2.5\n", "Line 1 "),
    ("site,x\nOslo,broken\nRome,1.5\nBern,2.5\n", "Line 1 or line 2 "),
    (table("x,x"), "called 'x'"),
    (table("q,x,y", "{i},{0},{1}"), "'q' .* equal steps"),
    (table(",y"), "has no heading"),
    ("secs,x\n" + "".join(f"{i * i},{i % 3}.5\n" for i in range(30)), "'secs' .* only ever rises"),
    (table("x,weight"), "weight or a coordinate"),
    ("x\ty\n1,234\t2,500\n7,100\t3,250\n", "decimals or thousands"),
    ("x\n1,5\n2,25\n7,1\n", "one with decimal commas"),
    ("a,b\nc,d\n", "no column of numbers"),
    ("x,y\n", "no column of numbers"),
    ("", "no rows"),
]


@pytest.mark.parametrize(("content", "message"), UNCLEAR)
def test_an_unclear_table_names_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_the_decimal_mark_settles_it(read):
    np.testing.assert_array_equal(read("x\n1,5\n2,25\n7,1\n", decimal=",").values, [[1.5], [2.25], [7.1]])
    np.testing.assert_array_equal(read("x\ty\n1,234\t2\n7,100\t3\n", decimal=".").values, [[1234, 2], [7100, 3]])


@given(
    st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 3), min_size=1, max_size=40),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), ("|", ".")]),
)
def test_numbers_survive_exactly(tmp_path_factory, rows, marks):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    pd.DataFrame(rows, columns=list("abc")).to_csv(path, sep=marks[0], decimal=marks[1])
    np.testing.assert_array_equal(open_points(path, columns=list("abc")).values, rows)


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    columns = {"date": pd.date_range("2020", periods=400), "site": ["north"] * 150 + ["<b>"] * 250}
    return pd.DataFrame(columns | {name: random.random(400) for name in ("x", "y", "mass")})


@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
def test_columns_by_name(tmp_path, monkeypatch, frame, kind):
    monkeypatch.setattr(delimited, "text_blocks", lambda *given: lines.text_blocks(*given[:2], 3000))
    frame.to_csv(tmp_path / "t.csv")
    frame.set_axis(frame.index[::-1] ** 2).to_parquet(tmp_path / "t.parquet", row_group_size=90)
    points = open_points(frame if kind == "frame" else tmp_path / f"t.{kind}", weights="mass", trajectory="site")
    result = diffusion_map(points, epsilon=0.02, n_modes=2, output=tmp_path / "out.zarr")
    np.testing.assert_array_equal(result.points, frame[["x", "y"]])
    np.testing.assert_allclose(result.weight, frame.mass / frame.mass.sum())
    np.testing.assert_array_equal(result.date, frame.date)
    np.testing.assert_array_equal(result.segment, frame.site != "north")
    assert result.site.values.tolist() == frame.site.tolist()


def test_several_files_are_matched_by_name(tmp_path, frame):
    for number, rows in ((2, frame[:100]), (10, frame[100:][["y", "date", "x"]])):
        rows.drop(columns="mass", errors="ignore").to_csv(tmp_path / f"part{number}.csv", index=False)
    points = open_points(tmp_path / "part*.csv")
    np.testing.assert_array_equal(points.values, frame[["x", "y"]])
    assert points.timeline.edges.tolist() == [0, 400]
    assert open_points(tmp_path / "part*.csv", trajectory="file").timeline.edges.tolist() == [0, 100, 400]


def test_a_missing_library_gives_the_install_command(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DmapError, match=r"pip install 'dmapdist\[tables\]'"):
        read(table())


HEADER = "#! FIELDS time phi d metad.bias\n#! SET min_phi -pi\n#! SET max_phi pi\n"


def frames(times, bias=0):
    return "".join(f" {t:.1f} {np.sin(t):.4f} {t % 3} {bias + t % 5}\n" for t in times)


def test_colvar_periods_and_bias(read):
    points = read(HEADER + frames(range(200)), "COLVAR", columns=["phi", "d"], kt=2.5)
    result = diffusion_map(points, epsilon=0.5, n_modes=2)
    weights = np.exp(np.arange(200) % 5 / 2.5)
    np.testing.assert_allclose(result.weight, weights / weights.sum())
    assert result.attrs["period"] == [2 * np.pi, 0]
    assert result.attrs["time_step"] == 1


def test_colvar_restarts(read, monkeypatch):
    monkeypatch.setattr(logs, "text_blocks", partial(lines.text_blocks, size=100))
    reordered = "#! FIELDS time d phi metad.bias\n 14.0 0 0.5 0\n"
    content = HEADER + frames(range(10)) + " 10.0 0.1" + HEADER + frames(range(7, 14)) + reordered
    points = read(content + HEADER + frames(range(3)) + " 3.0 0.", "COLVAR", columns="phi")
    np.testing.assert_array_equal(points.sample_labels["time"], [*range(15), 0, 1, 2])
    np.testing.assert_allclose(points.values[:, 0], [*np.sin(range(14)), 0.5, *np.sin(range(3))], atol=1e-4)
    assert points.timeline.edges.tolist() == [0, 15, 18]


def test_biased_runs_are_pooled_by_effective_size(tmp_path):
    for name, count, bias in (("a", 50, 0), ("b", 100, 5000)):
        (tmp_path / name).write_text(HEADER + frames(range(count), bias))
    weights = open_points([tmp_path / "a", tmp_path / "b"], columns="phi", kt=1).weights
    one = np.exp(np.arange(50) % 5)
    np.testing.assert_allclose(weights, np.tile(one * one.sum() / (one @ one), 3))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("", {}, "--columns phi"),
        ("", {"columns": "phi", "bias": "metad.bias"}, "--kt"),
        ("", {"columns": "phi", "weights": "metad.bias"}, "--kt"),
        ("", {"columns": "psi"}, "no column 'psi'"),
        (" 5 1 2\n", {"columns": "phi"}, "Line 9 "),
    ],
)
def test_unclear_colvar(read, rows, options, message):
    with pytest.raises((InputError, SettingsError), match=message):
        read(HEADER + frames(range(5)) + rows + frames([6]), "COLVAR", **options)


@pytest.mark.parametrize(
    ("content", "options", "names"),
    [
        (table("x:y", "{0}:{1}"), {"delimiter": ":"}, ["x", "y"]),
        (table("a, b\ty", "{0}\t{1}"), {"delimiter": "tab"}, ["a, b", "y"]),
        (table("3,1.5"), {"header": True}, ["3", "1.5"]),
        (table(top="u,v\n1.5,2.5\n\n"), {"header": 3}, ["x", "y"]),
        (table(), {"header": 0}, ["x", "y"]),
        (table("#x,y"), {}, ["x", "y"]),
        (table("#x  y", " {0}  {1}"), {}, ["x", "y"]),
    ],
)
def test_a_stated_layout(read, content, options, names):
    points = read(content, **options)
    np.testing.assert_array_equal(points.values, VALUES)
    assert points.recipe.names.tolist() == names


def test_no_header_keeps_the_first_row(read):
    np.testing.assert_array_equal(read(table("0,1"), header=False).values, [[0, 1], *VALUES])
    with pytest.raises(InputError, match="Line 1 "):
        read(table(), header=False)


def test_a_later_header_loses_and_swaps_no_rows(read):
    with pytest.raises(InputError, match="Line 2 "):
        read("# x\ty\n1.5\t2.5\n" + table("# x\ty\tz", "{0}\t{1}\t0.5"))
    with pytest.raises(InputError, match=r"Line 8 .* another header"):
        read(table("# x y", "{0} {1}") + table("# y x", "{1} {0}"))


@pytest.mark.parametrize("codes", [np.arange(3000) ** 2 % 7, np.arange(3000) // 1200 + 1.0])
def test_numbers_of_clusters_are_not_a_coordinate(codes):
    frame = pd.DataFrame(np.random.default_rng(0).random((3000, 2)), columns=["x", "y"]).assign(leiden=codes)
    with pytest.raises(InputError, match="'leiden' may number clusters"):
        open_points(frame)
    assert open_points(frame, labels="leiden").features == 2
    assert open_points(frame.assign(leiden=np.r_[codes[:-1], 0.5])).features == 3
    assert open_points((frame * 9).round()).features == 3
