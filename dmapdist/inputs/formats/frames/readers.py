"""Trajectory files and the objects of MDTraj and MDAnalysis as points."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import xarray as xr

from dmapdist.arrays import Array
from dmapdist.checks import check
from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.formats.frames.features import KINDS, Featuriser
from dmapdist.inputs.formats.frames.files import Frames, TrajectoryFile, box_vectors, kind_of
from dmapdist.inputs.formats.frames.topology import System, plan_features
from dmapdist.inputs.formats.request import Format, Opened, Request
from dmapdist.inputs.matching import find_features, take_features
from dmapdist.inputs.options import Option, one_of
from dmapdist.inputs.points import Points
from dmapdist.inputs.prepare.recipe import Recipe
from dmapdist.inputs.views import View, spool, steps
from dmapdist.storage.locations import Location


def _selection(given: Any) -> Any:
    if isinstance(given, str):
        return given
    atoms = np.asarray(getattr(given, "ix", given))
    atoms = np.flatnonzero(atoms) if atoms.dtype == bool and atoms.ndim == 1 else atoms
    valid = atoms.dtype.kind in "iu" and atoms.ndim in (1, 2) and atoms.size > 0 and atoms.min() >= 0
    check("select", given, valid and len(np.unique(atoms, axis=0)) == len(atoms), "a selection, or distinct atoms")
    return atoms.tolist()


_OPTIONS = (
    Option("topology", "of DCD, XTC or TRR files: a PDB, GRO, PSF or prmtop file", "FILE", path=True, repeated=False),
    Option("select", "atoms, in MDTraj's language (default: the solute's heavy atoms)", "ATOMS", clean=_selection),
    Option("features", "of each frame: aligned (default), distances or dihedrals", clean=one_of("features", *KINDS)),
)


@dataclass(frozen=True)
class _Features(View):
    file: TrajectoryFile
    featuriser: Featuriser
    dtype = np.dtype(np.float32)
    strided = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.file.count, self.featuriser.width

    def __getitem__(self, rows: slice) -> Array:
        found = map(self.featuriser, self.file.read(range(self.shape[0])[rows]))
        return np.concatenate([np.empty((0, self.shape[1]), self.dtype), *found])


def _read_file(location: Location, request: Request) -> Opened:
    start = request.start or b""
    if (kind := kind_of(start)) is None:
        raise InputError(f"{request.name} does not begin as a {request.suffix[1:].upper()} file does.")
    file = TrajectoryFile.open(location, kind)
    featuriser, names = _plan(request, None, next(file.read(range(1))))
    return _opened(_Features(file, featuriser), file.times(start), featuriser, names, request)


def _read_mdtraj(trajectory: Any, request: Request) -> Opened:
    if not len(trajectory):
        raise InputError("The trajectory has no frames.")
    positions, boxes = trajectory.xyz, trajectory.unitcell_vectors
    blocks = [Frames(positions[rows], None if boxes is None else boxes[rows]) for rows in steps(positions.shape)]
    featuriser, names = _plan(request, trajectory.topology, blocks[0])
    # MDTraj numbers the frames where it knows no times.
    times = None if trajectory.time.dtype.kind in "iu" else trajectory.time.astype(np.float64)
    return _opened(spool(featuriser(block) for block in blocks), times, featuriser, names, request)


def _read_mdanalysis(atoms: Any, request: Request) -> Opened:
    """Its readers and transformations need not pickle, so the frames are read here, once."""
    times: list[float] = []

    def frames() -> Iterator[Frames]:
        for frame in atoms.universe.trajectory:
            times.append(frame.time)
            cell = None if frame.dimensions is None else frame.dimensions[None]
            boxes = None if cell is None else box_vectors(cell[:, :3] / 10, cell[:, 3:])
            yield Frames(frame.positions[None] / 10, boxes)

    blocks = frames()
    first = next(blocks)
    featuriser, names = _plan(request, atoms, first)
    values = spool(featuriser(block) for block in itertools.chain([first], blocks))
    return _opened(values, np.array(times), featuriser, names, request)


def _plan(request: Request, own: Any, first: Frames) -> tuple[Featuriser, Array]:
    """From the topology given or the source's ``own``, or else as for the earlier fit."""
    options, learnt, atoms = request.options, request.learnt, first.positions.shape[1]
    given = options.get("topology", own)
    if "system_size" in learnt and learnt["system_size"] == atoms and (given is None or request.like):
        return Featuriser.recall(learnt), learnt["names"]
    if given is None:
        earlier = f" It has {atoms:,} atoms, and the fit's had {learnt['system_size']:,}." if "names" in learnt else ""
        raise SettingsError(f"{request.name} needs topology= (--topology), a file that names its atoms.{earlier}")
    system = System.of(given)
    if system.topology.n_atoms != atoms:
        raise InputError(f"{request.name} has {atoms:,} atoms, but the topology has {system.topology.n_atoms:,}.")
    kind = options.get("features", "aligned")
    featuriser, names = plan_features(system, options.get("select", "heavy"), kind, first)
    if kind != "aligned" or "reference" not in learnt:
        return featuriser, names
    if learnt["reference"].shape != featuriser.reference.shape:
        raise InputError(f"The atoms selected in {request.name} are not those of the structure to align to.")
    return Featuriser.recall(asdict(featuriser) | {"reference": learnt["reference"]}), names


def _opened(values: Any, times: Array | None, featuriser: Featuriser, names: Array, request: Request) -> Opened:
    request.refuse("variable", "sample_dim", because="is a molecular trajectory")
    numbers = spool(np.arange(rows.start, rows.stop) for rows in steps(values.shape[:1]))
    labels = {"frame": xr.Variable("sample", numbers, {"long_name": "frame in its file, from 0"})}
    if times is not None:
        labels["time"] = xr.Variable("sample", times, {"units": "ps"})
    points = Points(
        values,
        sample_labels=labels,
        feature_labels={"feature": xr.Variable("feature", names)},
        period=(2 * np.pi,) * len(names) if featuriser.groups.shape[1] == KINDS["dihedrals"] else None,
        recipe=Recipe(names, learnt=asdict(featuriser) | {"names": names}),
        costly=isinstance(values, View),
    )
    if request.columns:
        points = take_features(points, find_features(names, np.array(request.columns), request.name))
    return Opened(points)


def _is_file(_: Any, request: Request) -> bool:
    return request.is_file and bool(kind_of(request.start or b"") or request.suffix in (".dcd", ".xtc", ".trr"))


FILES = Format("a molecular trajectory", _is_file, _read_file, _OPTIONS)
MDTRAJ = Format("an MDTraj trajectory", lambda source, _: _is_from(source, "mdtraj", "xyz"), _read_mdtraj, _OPTIONS)
MDANALYSIS = Format(
    "MDAnalysis atoms", lambda source, _: _is_from(source, "MDAnalysis", "universe"), _read_mdanalysis, _OPTIONS
)


def _is_from(source: Any, library: str, attribute: str) -> bool:
    return type(source).__module__.startswith(library) and hasattr(source, attribute)
