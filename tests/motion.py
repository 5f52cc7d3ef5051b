"""Random motion whose kinetics are known."""

import numpy as np
from scipy.signal import lfilter


def relaxing(rng, shape, memory):
    """Stationary Gaussian series along the last axis, whose correlation decays over ``memory`` steps."""
    decay, noise = np.exp(-1 / memory), rng.normal(size=shape)
    noise[..., 1:] *= np.sqrt(1 - decay**2)
    return lfilter([1], [1, -decay], noise)


def well(x, height):
    return height * (x * x - 1) ** 2


def passage_in_double_well(height):
    """The inverse of the rate from x < −0.8 to x > 0.8, for D = 1."""
    x, dx = np.linspace(-2.5, 2.5, 50_001, retstep=True)
    return np.exp(-well(x, height)).sum() / 2 * np.exp(well(x[abs(x) < 0.8], height)).sum() * dx**2


def hopping(rng, energy, runs, length, step=0.01):
    """(run, row): overdamped motion with D = 1 from equilibrium, drawn from its exact steps on a fine grid."""
    x, dx = np.linspace(-2, 2, 201, retstep=True)
    root, up = np.exp(-energy(x) / 2), np.exp(-np.diff(energy(x)) / 2)
    hops = np.eye(len(x), k=1) + np.eye(len(x), k=-1) - np.diag(np.append(up, 0) + np.append(0, 1 / up))
    rates, modes = np.linalg.eigh(hops / dx**2)
    thresholds = np.cumsum((modes * np.exp(step * rates)) @ modes.T * root / root[:, None], axis=1)
    sites = np.empty((length, runs), int)
    sites[0] = rng.choice(len(x), runs, p=root**2 / (root @ root))
    for row in range(1, length):
        sites[row] = (rng.random((runs, 1)) < thresholds[sites[row - 1]]).argmax(axis=1)
    return x[sites.T] + rng.uniform(-dx / 2, dx / 2, (runs, length)), step


def peptide(dihedrals, step=1.0):
    """An MDTraj trajectory of a glycine backbone, whose dihedrals ψ, ω, φ, ψ, … in each frame are given."""
    import mdtraj

    topology = mdtraj.Topology()
    chain = topology.add_chain()
    for number in range(1, dihedrals.shape[1] // 3 + 2):
        residue = topology.add_residue("GLY", chain, number)
        for name in ("N", "CA", "C"):
            topology.add_atom(name, mdtraj.element.get_by_symbol(name[0]), residue)
    topology.create_standard_bonds()
    atoms = [np.tile(place, (len(dihedrals), 1)) for place in ([-0.05, 0.14, 0], [0.0, 0, 0], [0.15, 0, 0])]
    for angle in dihedrals.T[:, :, None]:
        along, normal = atoms[-1] - atoms[-2], np.cross(atoms[-2] - atoms[-3], atoms[-1] - atoms[-2])
        along, normal = (vector / np.linalg.norm(vector, axis=1, keepdims=True) for vector in (along, normal))
        atoms.append(
            atoms[-1] + 0.05 * along + 0.14 * (np.cos(angle) * np.cross(normal, along) + np.sin(angle) * normal)
        )
    return mdtraj.Trajectory(np.stack(atoms, axis=1), topology, step * np.arange(len(dihedrals)))


def write_peptide(path):
    """A run in which one dihedral hops between two wells or, for a PDB file, its first frame."""
    rng = np.random.default_rng(0)
    angles = np.pi + 0.1 * relaxing(rng, (6, 3000), 2).T
    angles[:, 2] = 1.6 + 0.7 * hopping(rng, lambda x: well(x, 3), 1, 3000, step=0.05)[0][0]
    peptide(angles[:1] if str(path).endswith(".pdb") else angles).save(path)
