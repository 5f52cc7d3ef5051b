"""From a frame's positions to its features, without the topology."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.formats.frames.files import Frames

KINDS = {"aligned": 1, "distances": 2, "dihedrals": 4}
"""The number of atoms that each feature needs."""
_LEAST_VOLUME = 1e-3
"""In nm³ for each atom. Files of systems without a box often hold a token one, far denser than matter."""


@dataclass(frozen=True)
class Featuriser:
    """A result stores these arrays, so new files of the same system need no topology."""

    system_size: Array
    """The number of atoms in a frame."""
    atoms: Array
    """Those that are needed. The other arrays count among these."""
    links: Array
    """Each atom with an earlier one that it stays near, which makes molecules whole."""
    groups: Array
    """The atom, the pair or the four atoms of each feature."""
    reference: Array
    """The structure to align to. It is empty for the other kinds."""

    @classmethod
    def recall(cls, learnt: Mapping[str, Array]) -> "Featuriser":
        return cls(*(np.array(learnt[field.name]) for field in fields(cls)))

    @property
    def width(self) -> int:
        return self.reference.size or len(self.groups)

    def __call__(self, frames: Frames) -> Array:
        from dmapdist.native import molecules  # numba is slow to import, and every command loads this file

        positions, out = self.whole(frames), np.empty((len(frames.positions), self.width), np.float32)
        if self.reference.size:
            molecules.superpose(positions, self.groups.ravel(), self.reference, out)
        else:
            (molecules.distances if self.groups.shape[1] == 2 else molecules.dihedrals)(positions, self.groups, out)
        return out

    def whole(self, frames: Frames) -> Array:
        from dmapdist.native.molecules import make_whole

        positions = np.take(frames.positions, self.atoms, axis=1).astype(np.float32, copy=False)
        if frames.boxes is not None:
            make_whole(positions, real_boxes(frames.boxes, int(self.system_size)), self.links)
        return positions

    def aligning_to(self, frames: Frames) -> "Featuriser":
        """The first of these frames, in axes that its own atoms fix, so that it does not matter how it was turned."""
        atoms = self.whole(frames)[0, self.groups.ravel()].astype(np.float64)
        atoms -= atoms.mean(axis=0)
        axes, rest = [], atoms
        for _ in range(2):
            lengths = np.linalg.norm(rest, axis=1)
            if not lengths.max() > 1e-3 * np.abs(atoms).max():
                raise InputError("Alignment needs three atoms that are not in a line. Use features='distances'.")
            # The first of the long ones, since rounding would decide between equals.
            far = np.argmax(lengths > 0.9 * lengths.max())
            axes.append(rest[far] / lengths[far])
            rest = rest - np.outer(rest @ axes[-1], axes[-1])
        return replace(self, reference=atoms @ np.transpose([*axes, np.cross(*axes)]))


def real_boxes(boxes: Array, atoms: int) -> Array:
    """With zeros for those that are tokens."""
    boxes = np.array(boxes, np.float64, order="C")
    volumes = np.einsum("ij,ij->i", boxes[:, 0], np.cross(boxes[:, 1], boxes[:, 2]))
    boxes[~(np.abs(volumes) > _LEAST_VOLUME * atoms)] = 0
    return boxes
