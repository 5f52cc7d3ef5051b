"""Place new samples of a wide field among a result's kept coordinates, by their distances to the field."""

import numpy as np
import scipy.linalg

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.points import Points
from dmapdist.inputs.views import steps

_NEW_BYTES = 2**28


def place(new: Points, field: Points, kept: Array) -> Array:
    """Coordinates as far from the ``kept`` ones as the new rows are from the field's."""
    kept = kept[:, :-1].astype(np.float64)
    centre, origin = kept.mean(axis=0), field.read(slice(0, 1))[0].astype(np.float64)
    norms, placed = np.square(kept - centre).sum(axis=1), []
    orthogonal, triangle = scipy.linalg.qr(kept - centre, mode="economic", pivoting=False)
    step = max(_NEW_BYTES // (8 * new.features), 1)
    for start in range(0, new.count, step):
        rows = new.read(slice(start, min(start + step, new.count)))[0] - origin
        excess = np.empty((len(kept), len(rows)))
        for part in steps((len(kept), field.features)):
            old = field.read(part)[0] - origin
            squares = np.square(old).sum(axis=1)
            if not np.allclose(squares, np.square(kept[part] - kept[0]).sum(axis=1), 1e-3, 1e-4 * norms.mean()):
                raise InputError("The field that the result refers to has changed since the fit.")
            excess[part] = (squares - norms[part])[:, None] - 2 * old @ rows.T + np.square(rows).sum(axis=1)
        # excess = ‖y‖² − 2 c·y for each centred point c, and those sum to zero.
        total = excess.mean(axis=0)
        inside = scipy.linalg.lstsq(triangle, orthogonal.T @ (total - excess) / 2, 1e-7, lapack_driver="gelsy")[0].T
        outside = np.sqrt(np.maximum(total - np.square(inside).sum(axis=1), 0))
        placed.append(np.column_stack([centre + inside, outside]))
    return np.concatenate(placed)
