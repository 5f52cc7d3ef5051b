"""Turn molecular trajectories into ``Points``."""

from typing import Any

from dmapdist.inputs.points import Points
from dmapdist.inputs.sources import open_points


def open_frames(
    files: Any, topology: Any = None, select: Any = None, features: str = "aligned", **options: Any
) -> Points:
    """Features of each frame, in nm, radians and ps. Molecules are first made whole across the box.

    Parameters
    ----------
    files
        DCD, XTC or TRR files, or a pattern, which the workers read in pieces. Or MDTraj's trajectories, or
        MDAnalysis' universes or atom groups. Each is one trajectory.
    topology
        For files: any that MDTraj reads, such as PDB, GRO, PSF or prmtop, or an object of either library.
    select
        A selection in the language of the topology's library, or atoms by their numbers from 0. Rows of two or of
        four numbers name single distances or dihedrals. By default, the solute's heavy atoms.
    features
        ``"aligned"``: the positions, fitted to the first frame. ``"distances"``: those of all pairs.
        ``"dihedrals"``: φ and ψ of the selected residues.
    **options
        Those of ``open_points``, such as ``rows``, ``tica`` and ``tica_lag``.
    """
    return open_points(files, topology=topology, select=select, features=features, **options)
