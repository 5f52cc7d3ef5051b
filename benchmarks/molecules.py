"""From trajectory files to states and rates, beside MDTraj with deeptime."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg

import dmapdist
from benchmarks.harness import CORES, folder, measure, real_data, report
from tests.motion import hopping, passage_in_double_well, peptide, relaxing, well

LAG, COMPONENTS, STATES, CENTRES = 10, 2, 4, 100
HEIGHTS, STEP = (4, 3), 0.02
FORMATS = "dcd", "xtc"


def write_runs(place: Path, runs: int, frames: int, seed: int) -> list[str]:
    """A chain of 21 atoms, turned at random in each frame. Two dihedrals hop between wells, and the others wiggle."""
    from scipy.spatial.transform import Rotation

    rng = np.random.default_rng(seed)
    slow = [hopping(rng, partial(well, height=height), runs, frames, STEP)[0] for height in HEIGHTS]
    for run in range(runs):
        angles = np.pi + 0.15 * relaxing(rng, (18, frames), 2).T
        angles[:, [6, 11]] = 0.9 * np.column_stack([x[run] for x in slow]) + [2, -2]
        chain = peptide(angles)
        chain.xyz = chain.xyz @ Rotation.random(frames, rng).as_matrix()
        for suffix in FORMATS:
            chain.save(place / f"run-{seed}-{run}.{suffix}")
    chain[0].save(place / "top.pdb")
    return [str(place / f"run-{seed}-{run}") for run in range(runs)]


def ours(files: list[str], topology: str) -> tuple[Any, Any]:
    points = dmapdist.open_frames(files, topology, tica=COMPONENTS, tica_lag=LAG)
    result = dmapdist.diffusion_map(points, n_modes=STATES + 1)
    membership = dmapdist.cluster(result, STATES)["membership"]
    return result, dmapdist.transition_rate(result, membership[:, 0] > 0.9, membership[:, 1] > 0.9, lag=LAG)


def theirs(files: list[str], topology: str) -> tuple[Any, Any]:
    """As an expert would write it: k-means sees every tenth frame, and each file is loaded once."""
    import mdtraj
    from deeptime.clustering import KMeans
    from deeptime.decomposition import TICA
    from deeptime.markov.msm import MaximumLikelihoodMSM

    reference = mdtraj.load(topology)

    def features(some: list[str]) -> list[np.ndarray]:
        runs = (mdtraj.load(file, top=reference.topology).superpose(reference) for file in some)
        return [run.xyz.reshape(len(run), -1) for run in runs]

    aligned = features(files)
    tica = TICA(LAG, dim=COMPONENTS).fit_fetch(aligned)
    slow = [tica.transform(run) for run in aligned]
    cells = KMeans(CENTRES, fixed_seed=1, n_jobs=CORES).fit_fetch(np.concatenate(slow)[::10])
    model = MaximumLikelihoodMSM(lagtime=LAG).fit_fetch([cells.transform(run) for run in slow])
    memberships = model.pcca(STATES).memberships
    heaviest = np.argsort(-model.stationary_distribution @ memberships)
    passage = model.mfpt(*(np.flatnonzero(memberships[:, state] > 0.9) for state in heaviest[:2]))
    functions = np.zeros((CENTRES, STATES - 1))
    functions[model.count_model.state_symbols] = model.eigenvectors_right(STATES)[:, 1:]
    return lambda some: [functions[cells.transform(tica.transform(run))] for run in features(some)], passage


def covariances(runs: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    now, later = (np.concatenate([run[rows] for run in runs]) for rows in (slice(-LAG), slice(LAG, None)))
    now, later = now - now.mean(axis=0), later - later.mean(axis=0)
    return now.T @ now, now.T @ later, later.T @ later


def vamp2(runs: list[np.ndarray]) -> float:
    """Of some functions along some trajectories, with the constant's 1."""
    now, across, later = covariances(runs)
    return 1 + float(np.trace(np.linalg.solve(now, across) @ np.linalg.solve(later, across.T)))


def scores(train: list[str], held_out: list[str], topology: str) -> dict[str, float]:
    """Each side's three slowest processes, learnt on some files and scored on others."""
    result, rate = ours(train, topology)
    now, across, _ = covariances(np.split(result.eigenvector.values, 1 + np.flatnonzero(np.diff(result.segment))))
    slowest = scipy.linalg.eigh(across + across.T, now)[1][:, 1 - STATES :]
    placed = [dmapdist.transform(result, file).eigenvector.values @ slowest for file in held_out]
    functions, passage = theirs(train, topology)
    return {
        "vamp2": f"{vamp2(placed):.4f}",
        "their_vamp2": f"{vamp2(functions(held_out)):.4f}",
        "passage": float(rate.passage_time),
        "stderr": float(rate.passage_time_stderr),
        "their_passage": float(passage),
    }


def bench_pipeline(runs: int = 10, frames: int = 100_000) -> None:
    """Files → four states → a rate, and the VAMP-2 score on two other files."""
    with folder() as place:
        train, held_out = write_runs(place, runs, frames, 0), write_runs(place, 2, frames, 1)
        topology = str(place / "top.pdb")

        def run(side: Any, names: list[str], suffix: str) -> None:
            side([f"{name}.{suffix}" for name in names], topology)

        for suffix in FORMATS:
            mine, other = (
                measure(partial(run, side, train, suffix), warm_up=partial(run, side, held_out[:1], suffix))
                for side in (ours, theirs)
            )
            report(format=suffix, frames=runs * frames, seconds=mine.seconds, gb=mine.gb, their_seconds=other.seconds,
                   their_gb=other.gb, ratio=other.seconds / mine.seconds)  # fmt: skip
        report(**scores(*([f"{name}.dcd" for name in names] for names in (train, held_out)), topology))


def bench_alanine() -> None:
    """The passage time between alanine dipeptide's two ψ basins, in ps, at several lags."""
    if (angles := real_data("ala2_dihedrals.npz")) is None:
        return
    psi = angles["points"][:, 1]
    source, sink = (psi > 2.1) | (psi < -2.93), (psi > -0.84) & (psi < 0.42)
    for name, period in (("ala2_dihedrals.npz", 2 * np.pi), ("ala2_distances45.npz", None)):
        points = dmapdist.open_points(real_data(name)["points"], trajectory=angles["trajectory"], time=1)
        result = dmapdist.diffusion_map(points, period=period)
        for lag in (1, 5, 10, 50):
            rate = dmapdist.transition_rate(result, source, sink, lag=lag)
            report(data=name, lag=lag, passage=float(rate.passage_time), stderr=float(rate.passage_time_stderr))


def bench_coverage(repeats: int = 100) -> None:
    """How often two standard errors reach the truth, for four runs in a double well with 70 crossings in all."""
    covered = []
    for seed in range(repeats):
        x, step = hopping(np.random.default_rng(seed), partial(well, height=3), 4, 8000, STEP)
        points = dmapdist.open_points(list(x[:, :, None]), time=step)
        result, ends = dmapdist.diffusion_map(points, epsilon=0.005, n_modes=3), (x.ravel() < -0.8, x.ravel() > 0.8)
        energy, states = dmapdist.free_energy(result, bins=[[-3, 0, 3]]), dmapdist.cluster(result, 2)
        rates = [dmapdist.transition_rate(result, *ends, **clock) for clock in ({"lag": 10}, {"diffusion": 1})]
        found = [
            (energy[0] - np.log(2), energy.stderr[0]),
            (states.cluster_weight[0] - 0.5, states.stderr[0]),
            *((rate.rate - 1 / passage_in_double_well(3), rate.stderr) for rate in rates),
        ]
        covered.append([bool(abs(error) < 2 * stated) for error, stated in found])
    names = "free_energy", "cluster_weight", "rate_by_lag", "rate_by_diffusion"
    report(**dict(zip(names, np.mean(covered, axis=0).tolist(), strict=True)))
