"""Several biased runs: umbrella windows get MBAR weights, and are never pooled as runs of one ensemble."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

from dmapdist import InputError, SettingsError, diffusion_map, free_energy, open_points, open_result
from dmapdist.cli import main

KT, KAPPA = 2.494, 150.0
X = np.linspace(-2, 2, 4001)
ENERGY = KT * (6 * (X**2 - 1) ** 2 + 1.5 * X)
CENTERS = np.linspace(-1.4, 1.4, 15)


def draw(rng, energy, count, grid=X):
    chances = np.exp((energy.min() - energy) / KT)
    return rng.choice(grid, count, p=chances / chances.sum()) + rng.uniform(-5e-4, 5e-4, count)


def windows(seed, count, centers=CENTERS):
    rng = np.random.default_rng(seed)
    samples = [draw(rng, ENERGY + KAPPA / 2 * (X - center) ** 2, count) for center in centers]
    return [
        pd.DataFrame({"y": rng.normal(0, 0.1, count), "x": x, "spring": KAPPA / 2 * (x - center) ** 2})
        for x, center in zip(samples, centers, strict=True)
    ]


def test_weights_solve_the_mbar_equations():
    runs = [run[: 100 + 20 * number] for number, run in enumerate(windows(0, 400))]
    points = open_points(runs, columns=["y", "x"], bias="spring", kt=KT, centers=CENTERS, kappa=KAPPA)
    restraints = KAPPA / 2 / KT * (points.values[:, 1:] - CENTERS) ** 2
    free = -logsumexp(np.log(points.weights)[:, None] - restraints, axis=0)
    expected = -logsumexp(free - restraints, b=[len(run) for run in runs], axis=1)
    np.testing.assert_allclose(np.log(points.weights), expected, atol=1e-5)


def test_errors_include_those_of_the_windows_weights():
    edges, chances = [-2, 0, 2], np.exp(-ENERGY / KT)
    found = []
    for seed in range(30):
        points = open_points(windows(seed, 200), columns="x", kt=KT, centers=CENTERS, kappa=KAPPA)
        result = diffusion_map(points, epsilon=0.1, n_modes=1, min_cluster_size=1)
        energy = free_energy(result, bins=[edges])[1]
        found.append([energy + np.log(chances[X > 0].sum() / chances.sum()), energy.stderr])
    errors, stated = np.transpose(found)
    assert np.mean(stated) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.25)


def test_periodic_windows_from_the_command_line(tmp_path):
    rng, angles = np.random.default_rng(0), np.linspace(-3.141, 3.141, 2001)
    centers, energy = np.linspace(-np.pi, np.pi, 12, endpoint=False), 3 * KT * np.cos(angles - 1)
    header = "#! FIELDS time phi\n#! SET min_phi -pi\n#! SET max_phi pi"
    for number, center in enumerate(centers):
        phi = draw(rng, energy + 15 * np.angle(np.exp(1j * (angles - center))) ** 2, 1000, angles)
        np.savetxt(tmp_path / f"COLVAR.{number}", np.c_[np.arange(1000), phi], header=header, comments="")
    store, output = str(tmp_path / "points.zarr"), str(tmp_path / "out.zarr")
    restraints = ["--kt", str(KT), "--kappa", "30", "--centers", *(f"{center:.6f}" for center in centers)]
    assert main(["ingest", str(tmp_path / "COLVAR.*"), store, *restraints]) == 0
    assert main(["run", store, output, "--epsilon", "0.05", "--n-modes", "2", "--min-cluster-size", "1"]) == 0
    edges = np.linspace(-np.pi, np.pi, 9)
    found = free_energy(open_result(output), "phi", [edges])
    shares = np.histogram(angles, edges, weights=np.exp(-energy / KT))[0]
    assert (abs(found + np.log(shares / shares.sum())) < 3.5 * found.stderr).all()
    assert found.stderr.max() < 0.2


def test_periods_that_arrays_do_not_declare():
    centers = np.linspace(-0.5, 0.5, 10, endpoint=False)
    turns = (centers[:, None] + np.random.default_rng(0).normal(0, 0.05, (10, 500)) + 0.5) % 1 - 0.5

    def weights(period, **more):
        runs = list(period * turns[:, :, None])
        return open_points(runs, kt=1, centers=period * centers, kappa=400 / period**2, **more).weights

    expected = weights(3, restraint_period=3)
    assert np.ptp(np.log(expected)) < 0.5
    for period in (2 * np.pi, 360):
        np.testing.assert_allclose(weights(period), expected, rtol=1e-5)
    with pytest.raises(InputError, match="restraint_period="):
        weights(3)


@pytest.mark.parametrize("centers", [CENTERS, [-1, 1], [-0.6, -0.2, 0.2]])
def test_windows_are_not_pooled_by_their_own_bias(centers):
    with pytest.raises(InputError, match=r"same ensemble.*centers= and kappa="):
        open_points(windows(0, 500, centers), columns=["y", "x"], bias="spring", kt=KT)


@pytest.mark.parametrize("count", [15, 3000])
def test_runs_of_one_ensemble_are_pooled_whatever_their_biases(count):
    rng, runs = np.random.default_rng(0), []
    for flooded in (0.0, 0.3, 0.6, 0.8):
        x = draw(rng, ENERGY * (1 - flooded), count)
        runs.append(pd.DataFrame({"x": x, "v": 100 * flooded - flooded * np.interp(x, X, ENERGY)}))
    points = open_points(runs, bias="v", kt=KT)
    assert np.average(points.values[:, 0] > 0, weights=points.weights) == pytest.approx(0.053, abs=0.5 / count**0.5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kappa": KAPPA / 2}, InputError, "factor ½"),
        ({"centers": CENTERS[::-1]}, InputError, "order of centers"),
        ({"centers": CENTERS[1:]}, SettingsError, "14 centers, but 15"),
        ({"kappa": None}, SettingsError, "both"),
        ({"kappa": [1, 2]}, SettingsError, "shape"),
        ({"kappa": -1}, SettingsError, "not negative"),
        ({"bias": None, "restrained": "x", "centers": CENTERS[::-1]}, InputError, "cannot have come"),
        ({"bias": None}, SettingsError, "restrained="),
    ],
)
def test_wrong_restraints_are_refused(changes, error, message):
    settings = {"columns": ["y", "x"], "bias": "spring", "kt": KT, "centers": CENTERS, "kappa": KAPPA}
    with pytest.raises(error, match=message):
        open_points(windows(0, 100), **settings | changes)


def test_a_gap_between_windows_is_refused():
    centers = [-1.2, -1, 1, 1.2]
    with pytest.raises(InputError, match=r"windows \[0, 1\] hardly overlap"):
        open_points(windows(0, 300, centers), columns=["y", "x"], restrained="x", kt=KT, centers=centers, kappa=KAPPA)
