"""Trajectories of a made-up peptide, against MDTraj's own geometry."""

import struct

import mdtraj
import numpy as np
import pytest
from motion import peptide
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from dmapdist import InputError, SettingsError, diffusion_map, open_frames, open_points, open_result, transform
from dmapdist.cli import main

KINDS = ["aligned", "distances", "dihedrals"]
FIT = {"n_modes": 2, "kernel": "gaussian", "epsilon": 0.5, "min_cluster_size": 1}


def rows(points):
    return points.resolved().read(slice(0, points.count))[0]


@pytest.fixture(scope="module")
def chain():
    return peptide(np.random.default_rng(0).vonmises(np.pi, 1, (120, 9)), step=2.5)


@pytest.fixture
def top(chain, tmp_path):
    chain[0].save(tmp_path / "top.pdb")
    return str(tmp_path / "top.pdb")


def saved(trajectory, path):
    trajectory.save(path)
    return str(path)


@pytest.mark.parametrize("suffix", ["dcd", "xtc", "trr"])
def test_features_are_mdtrajs(chain, top, tmp_path, suffix):
    path = saved(chain, tmp_path / f"run.{suffix}")
    read = mdtraj.load(path, top=top)
    points = {kind: open_frames(path, top, features=kind) for kind in KINDS}
    found = {kind: rows(points[kind]) for kind in KINDS}
    np.testing.assert_allclose(found["distances"], [pdist(frame) for frame in read.xyz], atol=1e-5)
    angles = np.hstack([mdtraj.compute_psi(read)[1], mdtraj.compute_phi(read)[1]])
    np.testing.assert_allclose(found["dihedrals"], angles[:, [0, 3, 1, 4, 2, 5]], atol=1e-4)
    assert points["dihedrals"].period == (2 * np.pi,) * 6
    assert list(points["dihedrals"].recipe.names[:2]) == ["psi_GLY1", "phi_GLY2"]
    aligned, centred = found["aligned"].reshape(read.xyz.shape), read.xyz - read.xyz.mean(axis=1, keepdims=True)
    best = [Rotation.align_vectors(aligned[0], frame)[0].apply(frame) for frame in centred.astype(float)]
    np.testing.assert_allclose(aligned, best, atol=1e-4)
    timeline = points["aligned"].timeline
    assert timeline is None if suffix == "dcd" else (timeline.step, timeline.units) == (2.5, "ps")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bonds", [True, False])
def test_turning_and_wrapping_change_nothing(chain, tmp_path, kind, bonds):
    """The box is skewed, and less than twice as wide as the ends of the chain are apart."""
    rng, moved = np.random.default_rng(1), chain[:]
    turned = np.einsum("fij,faj->fai", Rotation.random(len(chain), rng).as_matrix(), chain.xyz)
    box = np.array([[1.7, 0, 0], [0.5, 1.7, 0], [0.4, -0.6, 1.7]])
    moved.xyz = ((turned + rng.normal(size=(len(chain), 1, 3))) @ np.linalg.inv(box) % 1) @ box
    moved.unitcell_vectors = np.tile(box, (len(chain), 1, 1))
    topology = chain.topology if bonds else mdtraj.Topology.from_dataframe(chain.topology.to_dataframe()[0])
    expected = rows(open_frames(chain, select="name CA", features=kind))
    for suffix in ("trr", "dcd"):
        found = rows(open_frames(saved(moved, tmp_path / f"run.{suffix}"), topology, "name CA", kind))
        np.testing.assert_allclose(np.sin((found - expected) / 2), 0, atol=1e-4)


def test_an_unusual_dcd_file_gives_the_same_features(chain, top, tmp_path):
    path = tmp_path / "run.dcd"
    usual = open_frames(saved(chain, path), top)
    expected, words = rows(usual), np.fromfile(path, "<u4")
    swapped = words.byteswap()
    swapped[1] = words[1]  # the letters CORD
    swapped.tofile(path)
    big_endian = open_frames(path, top)
    assert usual.values.file.records and not big_endian.values.file.records
    np.testing.assert_array_equal(rows(big_endian), expected)


def test_times(chain, top, tmp_path):
    path = saved(chain, tmp_path / "run.dcd")
    with open(path, "r+b") as file:  # 500 steps of 2 fs, as OpenMM writes them
        file.seek(16), file.write(struct.pack("<i", 500)), file.seek(44), file.write(struct.pack("<f", 0.04090966))
    assert open_frames(path, top).timeline.step == 1
    assert open_frames(path, top, time=0.2).timeline.step == 0.2
    restarted = saved(chain[np.r_[0:71, 70:120]], tmp_path / "restarted.xtc")
    assert open_frames(restarted, top).timeline.edges.tolist() == [0, 71, 121]
    every = open_frames(restarted, top, rows=slice(5, 60, 4))
    np.testing.assert_array_equal(rows(every), rows(open_frames(restarted, top))[5:60:4])
    assert every.timeline.step == 10 and every.sample_labels["frame"].values.tolist() == list(range(5, 60, 4))


@pytest.mark.parametrize("suffix", ["dcd", "xtc", "trr"])
def test_a_killed_run_keeps_its_whole_frames(chain, top, tmp_path, suffix):
    path = tmp_path / f"run.{suffix}"
    whole = rows(open_frames(saved(chain, path), top))
    path.write_bytes(path.read_bytes()[:-30])
    np.testing.assert_array_equal(rows(open_frames(path, top)), whole[:-1])


def test_new_files_need_no_topology_and_keep_the_reference(chain, top, tmp_path, client):
    files = [saved(chain[:70], tmp_path / "a.xtc"), saved(chain[70:], tmp_path / "b.xtc")]
    result = diffusion_map(open_frames(files, top, "name CA C"), client=client, **FIT)
    np.testing.assert_allclose(
        result.points, rows(open_frames([chain[:70], chain[70:]], select="name CA C")), atol=0.02
    )
    stripped = chain[70:].atom_slice(chain.topology.select("name CA C"))
    for new in (files[1], open_frames(files[1], top, "name CA C"), chain[70:], stripped):
        np.testing.assert_allclose(transform(result, new).eigenvector, result.eigenvector[70:], atol=0.05)


def test_commands_and_job_files(chain, top, tmp_path):
    first, second = saved(chain[:70], tmp_path / "a.dcd"), saved(chain[70:], tmp_path / "b.dcd")
    store, output = str(tmp_path / "points.zarr"), str(tmp_path / "out.zarr")
    expected = rows(open_frames([first, second], top))
    assert main(["ingest", first, store, "--topology", top]) == 0
    assert main(["ingest", second, store, "--topology", top, "--append"]) == 0
    np.testing.assert_array_equal(rows(open_points(store)), expected)
    (tmp_path / "job.toml").write_text(
        'input = "a.dcd"\noutput = "out.zarr"\n[points]\ntopology = "top.pdb"\nfeatures = "dihedrals"\n'
    )
    assert main(["run", "--config", str(tmp_path / "job.toml"), "--n-modes", "2"]) == 0
    assert open_result(output).attrs["period"] == [2 * np.pi] * 6
    assert main(["transform", output, second, str(tmp_path / "new.zarr")]) == 0


def test_mdanalysis_objects(chain, top, tmp_path):
    library, path = pytest.importorskip("MDAnalysis"), saved(chain, tmp_path / "run.trr")
    universe, expected = library.Universe(top, path), rows(open_frames(path, top, "name CA"))
    for points in (open_frames(universe.select_atoms("name CA")), open_frames(path, universe, "name CA")):
        np.testing.assert_allclose(rows(points), expected, atol=1e-5)
        assert points.timeline.step == 2.5


def test_refusals(chain, top, tmp_path):
    path = saved(chain, tmp_path / "run.xtc")
    (tmp_path / "empty.dcd").write_bytes(b"")
    (tmp_path / "stub.xtc").write_bytes((tmp_path / "run.xtc").read_bytes()[:40])
    chain[:3].save(tmp_path / "v.trr")
    velocities = bytearray((tmp_path / "v.trr").read_bytes())
    second = len(velocities) // 3 + 52
    velocities[second : second + 8] = bytes(4) + velocities[second : second + 4]
    (tmp_path / "v.trr").write_bytes(velocities)
    for error, message, arguments in [
        (InputError, "only velocities", (tmp_path / "v.trr", top)),
        (SettingsError, "needs topology=", (path,)),
        (InputError, "has 12 atoms, but the topology has 3", (path, chain.topology.subset([0, 1, 2]))),
        (InputError, "no topology file", (path, "absent.pdb")),
        (InputError, "matches no atom", (path, top, "name ZZ")),
        (SettingsError, "MDTraj's language", (path, top, "name CA and (")),
        (SettingsError, "atom 12", (path, top, [0, 1, 12])),
        (InputError, "not in a line", (path, top, [0, 1])),
        (SettingsError, "features", (path, top, None, "angles")),
        (InputError, "does not begin as a DCD", (tmp_path / "empty.dcd", top)),
        (InputError, "Cannot read", (tmp_path / "stub.xtc", top)),
    ]:
        with pytest.raises(error, match=message):
            open_frames(*arguments)
