"""What holds for every kernel and method. Losing a worker is in runtime/test_losing_workers.py."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.linalg
from contract import CASES, COUNT, POINTS, SINK, SOURCE, WEIGHTS, fit, matrix
from reference import assert_matches_dense, dense_solve

import dmapdist
from dmapdist.kernels import Kernel

SHUFFLE = np.random.default_rng(0).permutation(COUNT)
VALUES = np.sin(3 * POINTS)


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def result(case, tmp_path_factory):
    path = tmp_path_factory.mktemp(case) / "fit.zarr"
    fit(case, output=path)
    return dmapdist.open_result(path)


@pytest.fixture(scope="module")
def dense(case, result):
    gram = matrix(case, result)
    if case != "variable":
        return dense_solve(POINTS, result.epsilon, weights=WEIGHTS, matrix=gram, strays=result.isolated.values)
    steps = gram * (result.weight * result.scaling).values
    return dense_solve(POINTS, 1.0, matrix=gram)._replace(markov=steps / steps.sum(axis=1, keepdims=True))


def test_the_fit_is_the_dense_one_and_says_what_ran(case, result, dense):
    assert result.attrs["method"] == CASES[case].get("method", result.attrs["method"])
    np.testing.assert_allclose(result.weight, WEIGHTS / WEIGHTS.sum())
    if case == "variable":
        rates = np.sort(np.linalg.eigvals((np.eye(COUNT) - dense.markov) / result.width.values[:, None] ** 2).real)
        np.testing.assert_allclose(result.rate, rates[1:4], rtol=1e-3)
    else:
        assert_matches_dense(result.compute(), dense)


def test_the_order_of_rows_changes_nothing(case, result):
    other = fit(case, SHUFFLE)
    np.testing.assert_allclose(other.rate, result.rate, atol=2e-4 * float(result.rate.max()))
    found, expected = other.eigenvector.values[:, 0], result.eigenvector.values[SHUFFLE, 0]
    # Signs follow the samples' coordinates, and affinities have none.
    sign = np.sign(found @ expected) if case == "precomputed" else 1
    np.testing.assert_allclose(sign * found, expected, atol=0.01)


def test_units_change_only_the_rates_units(case, result):
    factor = 1e4 if "epsilon" in CASES[case] else 1
    np.testing.assert_allclose(fit(case, scale=100.0).rate * factor, result.rate, atol=2e-4 * float(result.rate.max()))


def test_transform_returns_the_modes_or_refuses(case, result):
    if case in ("precomputed", "variable"):
        with pytest.raises(dmapdist.DmapError, match=r"kernel|affinities"):
            dmapdist.transform(result, POINTS[:5])
    else:
        found = dmapdist.transform(result, POINTS[::9]).eigenvector
        np.testing.assert_allclose(found, result.eigenvector[::9], atol=0.01)


def test_evolve(case, result, dense):
    if case == "variable":
        generator = (dense.markov - np.eye(COUNT)) / result.width.values[:, None] ** 2
        found, expected = dmapdist.evolve(result, VALUES, 0.3), scipy.linalg.expm(0.3 * generator) @ VALUES
    else:
        found, expected = dmapdist.evolve(result, VALUES, steps=4), np.linalg.matrix_power(dense.markov, 4) @ VALUES
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_committor_also_of_a_result_whose_rows_were_moved(result, dense):
    expected = np.linalg.solve(np.eye(COUNT) - dense.markov * ~(SOURCE | SINK)[:, None], SINK)
    np.testing.assert_allclose(dmapdist.committor(result, SOURCE, SINK), expected, atol=2e-4)
    try:
        moved = dmapdist.committor(result.isel(sample=SHUFFLE), SOURCE[SHUFFLE], SINK[SHUFFLE])
    except dmapdist.InputError as error:
        assert "order" in str(error)
    else:
        np.testing.assert_allclose(moved, expected[SHUFFLE], atol=2e-4)


def test_part_of_a_result_has_no_chain(result):
    with pytest.raises(dmapdist.InputError, match="whole"):
        dmapdist.committor(result.isel(sample=slice(900)), SOURCE[:900], SINK[:900])


def test_an_unknown_kernel_class_is_refused():
    @dataclass(frozen=True)
    class Stranger(Kernel):
        name = "stranger"

    with pytest.raises(dmapdist.SettingsError, match="Stranger is unknown"):
        dmapdist.diffusion_map(POINTS, kernel=Stranger())
