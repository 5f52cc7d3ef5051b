"""The modes at new points from a result's landmarks, at a cost that does not depend on the samples' number."""

from typing import NamedTuple

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.tiles.gaussian import Gaussian
from dmapdist.native.tiles.products import apply_strips
from dmapdist.native.tiles.strips import find_strips
from dmapdist.native.tiles.tiling import Tiles, make_tiles, sort_into_tiles
from dmapdist.operators.landmarks import FAR_SHARE
from dmapdist.reopened.fitted import Fitted


class OnLandmarks(NamedTuple):
    kernel: Gaussian
    tiles: Tiles
    charges: Array
    """Of Ku, then of Ku × φ for each mode."""
    least: float
    """Where Ku is below this, the landmarks are too far to be trusted."""

    def modes(self, points: Array) -> tuple[Array, Array]:
        """For wrapped points in a compact order: which are near enough, and the modes at those."""
        sums = self.sums(points)
        near = sums[:, 0] >= self.least
        return near, sums[near, 1:] / sums[near, :1]

    def sums(self, points: Array) -> Array:
        tiles = make_tiles(points)
        strips = find_strips(self.kernel, tiles, self.tiles)
        return apply_strips(self.kernel, tiles, self.tiles.points, strips, None, self.charges)[0]


def stored_charges(fitted: Fitted) -> tuple[Array, Array] | None:
    """The landmarks and their charges for the result's modes, if it has them."""
    result = fitted.result
    if "landmark_charges" not in result or ("rotation" in result and len(result["rotation"]) != fitted.n_modes):
        return None
    charges, (numbers, eigenvalues, rotation) = result["landmark_charges"].values, fitted.unaligned()
    modes = charges[:, 1 + numbers] / eigenvalues @ rotation
    return result["landmark_points"].values, np.column_stack([charges[:, 0], modes])


def open_landmarks(kernel: Gaussian, points: Array, charges: Array) -> OnLandmarks:
    order, tiles = sort_into_tiles(np.array(points))
    landmarks = OnLandmarks(kernel, tiles, charges[order], 0.0)
    # Ku averaged over the mass, which the charges stand in for.
    usual = float(landmarks.charges[:, 0] @ landmarks.sums(tiles.points)[:, 0] / landmarks.charges[:, 0].sum())
    return landmarks._replace(least=FAR_SHARE * usual)
