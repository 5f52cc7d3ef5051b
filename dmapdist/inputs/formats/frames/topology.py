"""What a topology says: which atoms are meant, what their features are called, and which stay near each other."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from dmapdist.arrays import Array
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.formats.frames.features import KINDS, Featuriser, real_boxes
from dmapdist.inputs.formats.frames.files import Frames, mdtraj
from dmapdist.storage.locations import Location

_MOST_DISTANCES = 10**6


@dataclass(frozen=True, eq=False)
class System:
    topology: Any
    """MDTraj's."""
    group: Any = None
    """The user's MDAnalysis atoms, whose own language then selects."""

    @classmethod
    def of(cls, given: Any) -> "System":
        if isinstance(given, Location):
            if not (given.is_local and os.path.isfile(given.path)):
                raise InputError(f"There is no topology file at {given}. It must be on a disk.")
            return _load(given.path, os.stat(given.path).st_mtime_ns)
        if hasattr(given, "universe"):
            return cls(_from_mdanalysis(given.universe), given.atoms)
        topology = getattr(given, "topology", given)
        if not isinstance(topology, mdtraj().Topology):
            raise SettingsError(f"topology must be a file, or an object of MDTraj or MDAnalysis, not {given!r}.")
        return cls(topology)

    def select(self, select: Any) -> Array:
        """Atoms by their numbers, or rows of them if those were given."""
        count = self.topology.n_atoms
        if select == "heavy":
            found = self._heavy()
        elif isinstance(select, str):
            try:
                found = self.topology.select(select) if self.group is None else self.group.select_atoms(select).ix
            except Exception as error:  # each library's parser has its own
                language = "MDTraj" if self.group is None else "MDAnalysis"
                raise SettingsError(f"select={select!r} is not a selection in {language}'s language.") from error
        else:
            found = np.array(select)
        if not len(found):
            raise InputError(f"select={select!r} matches no atom.")
        if found.max() >= count:
            raise SettingsError(f"select has atom {found.max()}, but there are {count:,}, counted from 0.")
        return found.astype(np.int64)

    def _heavy(self) -> Array:
        """Without hydrogen, water and ions, unless there is nothing else."""
        atoms = [self.topology.atom(i) for i in (range(self.topology.n_atoms) if self.group is None else self.group.ix)]
        heavy = [atom for atom in atoms if getattr(atom.element, "atomic_number", 0) != 1]
        solute = [a for a in heavy if a.residue.is_protein or not (a.residue.is_water or a.residue.n_atoms == 1)]
        return np.array([atom.index for atom in solute or heavy or atoms])


def plan_features(system: System, select: Any, kind: str, first: Frames) -> tuple[Featuriser, Array]:
    """And the features' names. Where bonds do not say which atoms stay near each other, the first frame does."""
    topology, chosen = system.topology, system.select(select)
    if chosen.ndim == 2 and chosen.shape[1] != KINDS[kind]:
        raise SettingsError(f"Rows of select must have {KINDS[kind]} atoms for features={kind!r}.")
    if chosen.ndim == 1 and kind == "dihedrals":
        groups, names = _backbone(topology, chosen)
    else:
        groups = _pairs(chosen) if chosen.ndim == 1 and kind == "distances" else chosen.reshape(len(chosen), -1)
        labels = _atom_names(topology, np.unique(groups))
        names = [":".join(labels[atom] for atom in group) for group in groups.tolist()]
        names = [f"{name}.{axis}" for name in names for axis in "xyz"] if kind == "aligned" else names
    box = np.zeros((3, 3)) if first.boxes is None else real_boxes(first.boxes[:1], topology.n_atoms)[0]
    atoms, anchors = _tree(topology, np.unique(groups), first.positions[0], box)
    places = np.zeros(topology.n_atoms, np.int64)
    places[atoms] = np.arange(len(atoms))
    links = np.column_stack([places[atoms[1:]], places[anchors[1:]]])
    featuriser = Featuriser(np.array(topology.n_atoms), atoms, links, places[groups], np.zeros((0, 3)))
    return featuriser.aligning_to(first) if kind == "aligned" else featuriser, np.array(names, object)


def _pairs(atoms: Array) -> Array:
    if not 0 < len(atoms) * (len(atoms) - 1) // 2 <= _MOST_DISTANCES:
        raise SettingsError(
            f"Distances need two atoms and at most {_MOST_DISTANCES:,} pairs, and {len(atoms):,} atoms are selected. "
            "select= may also be a list of pairs."
        )
    return atoms[np.column_stack(np.triu_indices(len(atoms), 1))]


def _backbone(topology: Any, chosen: Array) -> tuple[Array, list[str]]:
    """φ and ψ of each residue that has a selected atom."""
    residues, geometry = {topology.atom(atom).residue.index for atom in chosen}, mdtraj().geometry.dihedral
    found = [
        (topology.atom(four[1]).residue, angle, four)
        for angle, fours in (("phi", geometry.indices_phi(topology)), ("psi", geometry.indices_psi(topology)))
        for four in fours
    ]
    found = sorted((one for one in found if one[0].index in residues), key=lambda one: one[0].index)
    if not found:
        raise InputError("The selection has no backbone dihedrals. For others, give select= as rows of four atoms.")
    names = _distinct([f"{angle}_{residue}" for residue, angle, _ in found], [one[0].index for one in found])
    return np.array([four for _, _, four in found]), names


def _atom_names(topology: Any, atoms: Array) -> dict[int, str]:
    numbers = atoms.tolist()
    return dict(zip(numbers, _distinct([str(topology.atom(atom)) for atom in numbers], numbers), strict=True))


def _distinct(names: list[str], numbers: list[int]) -> list[str]:
    """Chains repeat their residues' names."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name}#{number}" for name, number in zip(names, numbers, strict=True)]


def _tree(topology: Any, needed: Array, positions: Array, box: Array) -> tuple[Array, Array]:
    """The needed atoms and those that join them, each after its anchor; and those anchors.

    Links follow bonds. Parts that no bond joins, such as a ligand and its host, are linked where they are closest.
    """
    from dmapdist.native.molecules import shortest_links

    def graph(pairs: Array) -> coo_array:
        return coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(topology.n_atoms,) * 2)

    bonds = np.array([(a.index, b.index) for a, b in topology.bonds], np.int64).reshape(-1, 2)
    parts = connected_components(graph(bonds), directed=False)[1]
    if np.ptp(parts[needed]):
        # A residue without bonds is held together by all its atoms, selected or not.
        residues = {topology.atom(atom).residue for atom in needed}
        near = np.array(sorted(atom.index for residue in residues for atom in residue.atoms))
        bonds = np.vstack([bonds, near[shortest_links(np.ascontiguousarray(positions[near]), box, parts[near])]])
    order, anchors = breadth_first_order(graph(bonds).tocsr(), needed[0], directed=False)
    kept = np.isin(np.arange(topology.n_atoms), needed)
    for atom in order[:0:-1]:
        kept[anchors[atom]] |= kept[atom]
    return order[kept[order]].astype(np.int64), anchors[order[kept[order]]]


@lru_cache(4)
def _load(path: str, _version: int) -> System:
    library = mdtraj()
    try:
        topology = library.load_topology(path)
    except Exception as error:  # each format's parser has its own
        raise InputError(f"Cannot read {path} as a topology: {error}") from error
    if not topology.n_bonds:
        topology.create_standard_bonds()
    return System(topology)


def _from_mdanalysis(universe: Any) -> Any:
    library, atoms = mdtraj(), universe.atoms
    topology, residues, chains = library.Topology(), {}, {}
    for atom in atoms:
        if atom.segindex not in chains:
            chains[atom.segindex] = topology.add_chain()
        if atom.resindex not in residues:
            name, number = getattr(atom, "resname", "UNK"), getattr(atom, "resid", atom.resindex)
            residues[atom.resindex] = topology.add_residue(name, chains[atom.segindex], int(number))
        name = getattr(atom, "name", "X")
        is_hydrogen = (getattr(atom, "element", "") or name.lstrip("0123456789")[:1]) == "H"
        topology.add_atom(name, library.element.hydrogen if is_hydrogen else None, residues[atom.resindex])
    topology.create_standard_bonds()
    for first, second in universe.bonds.indices if hasattr(universe, "bonds") else ():
        topology.add_bond(topology.atom(first), topology.atom(second))
    return topology
