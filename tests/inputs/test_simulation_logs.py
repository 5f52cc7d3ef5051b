"""The text that PLUMED, GROMACS, Colvars and cpptraj write gives its names, its time and every row."""

import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmapdist import InputError, SettingsError, open_points

VALUES = np.random.default_rng(0).normal(size=(40, 4)).round(5)
TIME = np.arange(40) * 10


def lines(*columns, form="%.6f"):
    return "".join(" " + " ".join(form % x for x in row) + "\n" for row in np.column_stack(columns))


@pytest.fixture
def read(tmp_path):
    def read(name, text, **options):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return open_points(tmp_path / name, **options)

    return read


def check(points, names, values, step=10, units=""):
    assert points.recipe.names.tolist() == names
    np.testing.assert_array_equal(points.values, values)
    assert (points.timeline.edges.tolist(), points.timeline.step, points.timeline.units) == ([0, 40], step, units)


@pytest.mark.parametrize(
    ("low", "high", "period"),
    [("-pi", "pi", 2 * np.pi), ("-pi/2", "+pi/2", np.pi), ("0", "2PI", 2 * np.pi), ("-0.5*pi", "(3*pi)/2", 2 * np.pi),
     ("-1e-1", "2^2", 4.1), ("0.0", "sqrt(4)", 2)],
)  # fmt: skip
def test_plumed_periods(read, low, high, period):
    text = f"#! FIELDS time t.1 t.2\n#! SET min_t {low}\n#! SET max_t {high}\n" + lines(TIME, VALUES[:, :2])
    assert read("COLVAR", text).period == read("COLVAR", text, columns="t").period == pytest.approx((period, period))
    with pytest.raises(InputError, match="limits"):
        read("COLVAR", text.replace(f"max_t {high}", "max_t exit()"))


@given(st.integers(1, 38), st.sampled_from(["", "#! FIELDS time a b\n"]))
def test_a_line_that_is_cut_anywhere_is_left_out(tmp_path_factory, cut, restart):
    path, table = tmp_path_factory.mktemp("cut") / "COLVAR", np.abs(VALUES[:, :2]) * 1e-5
    text = "#! FIELDS time a b\n" + lines(TIME, table, form="%e")
    path.write_text(text[: -1 - cut] + restart)
    np.testing.assert_allclose(open_points(path).values, table[:-1])
    path.write_text(text[:-1] + restart)
    np.testing.assert_allclose(open_points(path).values, table)


@pytest.mark.parametrize(
    ("fields", "options", "bias"),
    [
        ("metad.bias metad.rct metad.work", {}, [1, -1, 0]),
        ("m.bias m.rct m.rbias", {}, [0, 0, 1]),
        ("opes.bias opes.rct opes.nlsteps", {}, [1, 0, 0]),
        ("b.bias b.rct b.neff", {}, [1, 0, 0]),
        ("b.bias b.rct b.work", {"bias": "b.rbias"}, [1, -1, 0]),
        ("metad.bias metad.rct wall.bias", {"bias": ["metad.rbias", "wall.bias"]}, [1, -1, 1]),
        ("pull.d_cntr pull.bias pull.d_kappa", {}, [0, 1, 0]),
    ],
)
def test_plumed_biases(read, fields, options, bias):
    points = read("COLVAR", f"#! FIELDS time d {fields}\n" + lines(TIME, VALUES), kt=2.0, **options)
    check(points, ["d"], VALUES[:, :1])
    weights = np.exp(VALUES[:, 1:] @ bias / 2)
    np.testing.assert_allclose(points.weights / points.weights.sum(), weights / weights.sum())


def test_a_bias_of_unknown_kind_is_not_guessed(read):
    with pytest.raises(SettingsError, match=r"b\.rbias"):
        read("COLVAR", "#! FIELDS time d e b.bias b.rct\n" + lines(TIME, VALUES), kt=2.0)


BANNER = '# Created by:\n#   gmx gyrate -f a.xtc\n@    title "R & D"\n@    xaxis  label "Time (ps)"\n@TYPE xy\n'


@pytest.mark.parametrize("legend", ['@ s{} legend "{}"\n', '@ legend string {} "{}"\n'])
@pytest.mark.parametrize("name", ["gyrate.xvg", "gyrate.dat.gz"])
def test_xvg(read, name, legend):
    def part(names, rows, columns):
        return BANNER + "".join(map(legend.format, range(4), names)) + lines(TIME[rows], VALUES[rows, columns])

    names = ["Rg", "Rg x", "Coul. recip.", "weight"]
    text = part(names, slice(25), slice(None)) + part(names[::-1], slice(20, 40), slice(None, None, -1)) + "&\n"
    check(read(name, text, columns=names), names, VALUES, units="ps")
    with pytest.raises(InputError, match="several sets"):
        read(name, text + lines(TIME, VALUES), columns=names)


def test_xvg_without_legends_or_time(read):
    check(
        read("a.xvg", BANNER + '@ yaxis label "RMSD (nm)"\n' + lines(TIME, VALUES[:, 0])),
        ["RMSD (nm)"],
        VALUES[:, :1],
        units="ps",
    )
    check(read("a.xvg", lines(TIME, VALUES[:, :2])), ["s0", "s1"], VALUES[:, :2])
    plane = read("a.xvg", '@ xaxis label "PC 1"\n@ yaxis label "PC 2"\n' + lines(VALUES[:, :2]))
    np.testing.assert_array_equal(plane.values, VALUES[:, :2])
    with pytest.raises(InputError, match="not a time"):
        read("a.xvg", lines(VALUES))


def test_colvars(read):
    def rows(some, extra=""):
        form = "{:12d}  {: .8e}  ( {: .8e} , {: .8e} , {: .8e} )  1.5e-01" + extra + "\n"
        return "".join(form.format(step, *row) for step, row in zip(TIME[some], VALUES[some], strict=True))

    header = "# step        dist    arrow    fa_dist"
    text = f"{header}\n{rows(slice(10))}{rows(slice(9, 20))}{header}  E_wall\n{rows(slice(20, 40), '  0.0')}"
    names = ["dist", "arrow.1", "arrow.2", "arrow.3"]
    check(read("run.colvars.traj", text), names, VALUES, units="MD steps")
    check(read("run.out", text, columns="arrow"), names[1:], VALUES[:, 1:], units="MD steps")


def test_cpptraj(read):
    text = (
        "#Frame  d1  :1@CA\n"
        + lines(TIME[:20], VALUES[:20, :2])
        + "#Frame  :1@CA d1\n"
        + lines(TIME[20:], VALUES[20:, 1::-1])
    )
    check(read("out.dat", text), ["d1", ":1@CA"], VALUES[:, :2], units="frames")
