"""A format and a step are each one new file."""

import inspect
import sys

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr

from dmapdist import SettingsError, diffusion_map, open_points, open_result, patterns
from dmapdist.cli import main
from dmapdist.inputs import arguments, formats, prepare, views
from dmapdist.inputs.formats import dispatch
from dmapdist.inputs.prepare import step
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.prepare.repeating import prepare_like

FORMAT = '''
import numpy as np
from dmapdist.inputs.formats.request import Format, Opened
from dmapdist.inputs.options import Option
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.recipe import Recipe

def read(location, request):
    """Raw numbers, less the first row that was ever seen."""
    values = np.frombuffer(location.read()).reshape(-1, request.options["toy_width"])
    zero = request.learnt.get("zero", values[0])
    return Opened(Points(values - zero, recipe=Recipe(learnt={"zero": zero})))

TOY = Format("toy", lambda _, request: request.suffix == ".toy", read, (Option("toy_width", "features", "N", int),))
'''
STEP = '''
from dataclasses import replace
import numpy as np
from dmapdist.inputs.options import Option
from dmapdist.inputs.prepare.step import Step
from dmapdist.inputs.views import in_steps, map_rows

class Largest(Step):
    """Fills gaps with 0, and scales each feature to a given largest value."""
    NAME, ORDER, TAKES_GAPS = "largest", 10, True
    OPTIONS = (Option("largest", "of each feature", "X", float),)

    def learn(self, points, run):
        return {"factor": self.given["largest"] / np.max([np.nanmax(x, 0) for x in in_steps(points.values)], 0)}

    def apply(self, points, run):
        return replace(points, values=map_rows(points.values, self._scaled))

    def _scaled(self, block):
        return np.nan_to_num(block) * self.learnt["factor"]

    def undo(self, values, differences):
        return values / self.learnt["factor"]
'''
DATA = np.random.default_rng(0).random((200, 3)) * [1, 2, 3]
FIT = {"n_modes": 2, "epsilon": 1.0, "kernel": "gaussian", "min_cluster_size": 1}


def rows(points):
    points = points.resolved()
    return points.read(slice(0, points.count))[0]


@pytest.fixture
def toys(tmp_path, monkeypatch):
    for package, code in ((formats, FORMAT), (prepare, STEP)):
        (folder := tmp_path / package.__name__).mkdir()
        (folder / "toy.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    DATA[:120].tofile(tmp_path / "a.toy")
    DATA[120:].tofile(tmp_path / "b.toy")
    dispatch.formats.cache_clear(), step.step_kinds.cache_clear()
    yield str(tmp_path / "a.toy"), str(tmp_path / "b.toy")
    dispatch.formats.cache_clear(), step.step_kinds.cache_clear()
    for package in (formats, prepare):
        sys.modules.pop(f"{package.__name__}.toy", None)


def test_they_are_stored_and_repeated(toys, tmp_path):
    first, second = toys
    output = str(tmp_path / "out.zarr")
    settings = ["--n-modes", "2", "--epsilon", "1", "--min-cluster-size", "1"]
    assert main(["run", first, output, "--toy-width", "3", "--largest", "2", *settings]) == 0
    result, moved = open_result(output), DATA - DATA[0]
    expected = 2 * moved / moved[:120].max(axis=0)
    np.testing.assert_allclose(result.points, expected[:120])
    np.testing.assert_allclose(rows(prepare_like(result, second)), expected[120:])
    again = diffusion_map(open_points(second, toy_width=3, largest=2), like=result, n_modes=2)
    np.testing.assert_allclose(again.points, expected[120:])
    np.testing.assert_allclose(patterns(result), patterns(result, moved[:120]), atol=1e-9)
    with pytest.raises(SettingsError, match="another largest"):
        diffusion_map(open_points(second, toy_width=3, largest=5), like=result, n_modes=2)


def test_several_sources_share_what_is_learnt_and_ingest_keeps_it(toys, tmp_path):
    np.testing.assert_allclose(rows(open_points(list(toys), toy_width=3)), DATA - DATA[0])
    assert main(["ingest", toys[0], str(tmp_path / "in.zarr"), "--toy-width", "3"]) == 0
    result = diffusion_map(tmp_path / "in.zarr", **FIT)
    np.testing.assert_allclose(rows(prepare_like(result, toys[1])), DATA[120:] - DATA[0])


def test_gaps_reach_a_step_and_every_step_is_undone(toys):
    values = np.column_stack([DATA, np.full(200, np.nan)])
    values[0, 1] = values[7, 2] = np.nan
    field = xr.DataArray(values.reshape(200, 2, 2), {"time": np.arange(200)}, ("time", "y", "x"))
    result = diffusion_map(open_points(field, largest=1, standardize=True, pca=3, delays=2), **FIT)
    recipe = Recipe.of(result)
    np.testing.assert_allclose(recipe.undo(result.points.values), np.nan_to_num(values[2:, :3]), atol=1e-12)
    np.testing.assert_array_equal(rows(prepare_like(result, field[7:12])), result.points[7:10])
    np.testing.assert_array_equal(recipe.lead_in["time"], [0, 1])


def test_options_are_known_and_used(toys):
    assert set(inspect.signature(open_points).parameters) - set(arguments.all_options()) == {
        "source", "storage_options", "options",
    }  # fmt: skip
    with pytest.raises(SettingsError, match="Did you mean toy_width"):
        open_points(DATA, toy_widht=3)
    with pytest.raises(SettingsError, match="no use for it"):
        open_points(DATA, toy_width=3)


@pytest.mark.parametrize("container", [np.asarray, zarr.array, lambda x: dask.array.from_array(x, chunks=(70, 2))])
def test_rows_are_mapped_with_what_lies_beside_them(container):
    values = open_points(container(DATA)).values
    mapped = views.map_rows(values, lambda block, time: block - time[:, None], np.arange(200))
    np.testing.assert_array_equal(mapped[50:160], (DATA - np.arange(200)[:, None])[50:160])


def test_a_bias_is_remembered_by_ingest(tmp_path):
    (tmp_path / "COLVAR").write_text("#! FIELDS time a m.bias\n0 1 0\n1 2 1\n")
    assert main(["ingest", str(tmp_path / "COLVAR"), str(tmp_path / "in.zarr"), "--kt", "1"]) == 0
    assert open_points(tmp_path / "in.zarr").recipe.biased
