"""The geometry of a molecule's frames. Positions are (frame, atom, axis), and a box's rows are its vectors."""

import math

import numpy as np

from dmapdist.arrays import Array
from dmapdist.native.jit import helper, jit

_MOST_NEWTON_STEPS = 60


@jit
def make_whole(positions: Array, boxes: Array, links: Array) -> None:
    """Move the first atom of each link to its image nearest the second, in the links' order. Zero boxes are open."""
    inverse, apart = np.empty((3, 3)), np.empty(3)
    for frame in range(len(positions)):
        atoms, box = positions[frame], boxes[frame]
        if _invert(box, inverse):
            for link in range(len(links)):
                atom, anchor = links[link, 0], links[link, 1]
                if _nearest_image(atoms, atom, anchor, box, inverse, apart):
                    for axis in range(3):
                        atoms[atom, axis] = atoms[anchor, axis] + apart[axis]


@jit
def shortest_links(atoms: Array, box: Array, groups: Array) -> Array:
    """Pairs of atoms that join all the groups across the shortest gaps, by Prim's algorithm."""
    inverse, apart = np.zeros((3, 3)), np.empty(3)
    _invert(box, inverse)
    gaps, nearest = np.full(len(atoms), np.inf), np.zeros(len(atoms), np.int64)
    links, count, newest = np.empty((len(atoms), 2), np.int64), 0, 0
    waiting = np.ones(len(atoms), np.bool_)
    while True:
        joining = np.flatnonzero(groups == groups[newest])
        waiting[joining] = False
        others = np.flatnonzero(waiting)
        if not len(others):
            return links[:count]
        for other in others:
            for atom in joining:
                _nearest_image(atoms, other, atom, box, inverse, apart)
                gap = apart[0] ** 2 + apart[1] ** 2 + apart[2] ** 2
                if gap < gaps[other]:
                    gaps[other], nearest[other] = gap, atom
        newest = others[np.argmin(gaps[others])]
        links[count, 0], links[count, 1] = newest, nearest[newest]
        count += 1


@jit
def superpose(positions: Array, chosen: Array, reference: Array, out: Array) -> None:
    """The chosen atoms, centred and turned to fit a centred reference (Horn, J. Opt. Soc. Am. A 4, 1987)."""
    moved, s, key, turn = np.empty((len(chosen), 3)), np.empty((3, 3)), np.empty((4, 4)), np.empty((3, 3))
    for frame in range(len(positions)):
        for axis in range(3):
            centre = 0.0
            for i in range(len(chosen)):
                centre += positions[frame, chosen[i], axis]
            centre /= len(chosen)
            x = y = z = 0.0
            for i in range(len(chosen)):
                moved[i, axis] = value = positions[frame, chosen[i], axis] - centre
                x, y, z = x + value * reference[i, 0], y + value * reference[i, 1], z + value * reference[i, 2]
            s[axis, 0], s[axis, 1], s[axis, 2] = x, y, z
        _best_rotation(s, key, turn)
        for i in range(len(chosen)):
            for axis in range(3):
                out[frame, 3 * i + axis] = (
                    turn[axis, 0] * moved[i, 0] + turn[axis, 1] * moved[i, 1] + turn[axis, 2] * moved[i, 2]
                )


@jit
def distances(positions: Array, pairs: Array, out: Array) -> None:
    for frame in range(len(positions)):
        atoms = positions[frame]
        for pair in range(len(pairs)):
            x, y, z = _from_to(atoms, pairs[pair, 0], pairs[pair, 1])
            out[frame, pair] = math.sqrt(x * x + y * y + z * z)


@jit
def dihedrals(positions: Array, fours: Array, out: Array) -> None:
    for frame in range(len(positions)):
        atoms = positions[frame]
        for k in range(len(fours)):
            first, axis = _from_to(atoms, fours[k, 0], fours[k, 1]), _from_to(atoms, fours[k, 1], fours[k, 2])
            normal = _cross(axis, _from_to(atoms, fours[k, 2], fours[k, 3]))
            out[frame, k] = math.atan2(
                math.sqrt(_dot(axis, axis)) * _dot(first, normal), _dot(_cross(first, axis), normal)
            )


Vector = tuple[float, float, float]


@helper
def _from_to(atoms: Array, a: int, b: int) -> Vector:
    return atoms[b, 0] - atoms[a, 0], atoms[b, 1] - atoms[a, 1], atoms[b, 2] - atoms[a, 2]


@helper
def _cross(u: Vector, v: Vector) -> Vector:
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


@helper
def _dot(u: Vector, v: Vector) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@helper
def _invert(box: Array, inverse: Array) -> bool:
    a, b, c = (box[0, 0], box[0, 1], box[0, 2]), (box[1, 0], box[1, 1], box[1, 2]), (box[2, 0], box[2, 1], box[2, 2])
    first, second, third = _cross(b, c), _cross(c, a), _cross(a, b)
    volume = _dot(a, first)
    if volume == 0:
        return False
    for axis in range(3):
        inverse[0, axis], inverse[1, axis] = first[axis] / volume, second[axis] / volume
        inverse[2, axis] = third[axis] / volume
    return True


@helper
def _nearest_image(atoms: Array, atom: int, anchor: int, box: Array, inverse: Array, apart: Array) -> bool:
    """Exact for gaps below half the box's least height. Returns whether the image is another than the atom."""
    x, y, z = _from_to(atoms, anchor, atom)
    apart[0], apart[1], apart[2] = x, y, z
    moved = False
    for vector in range(3):
        cells = np.rint(x * inverse[vector, 0] + y * inverse[vector, 1] + z * inverse[vector, 2])
        if cells != 0:
            moved = True
            for axis in range(3):
                apart[axis] -= cells * box[vector, axis]
    return moved


@helper
def _best_rotation(s: Array, key: Array, turn: Array) -> None:
    """Its quaternion is the leading eigenvector of ``key``: a column of the adjugate at the leading eigenvalue."""
    trace, squares = s[0, 0] + s[1, 1] + s[2, 2], 0.0
    key[0, 0] = trace
    for i in range(3):
        key[0, i + 1] = key[i + 1, 0] = s[(i + 1) % 3, (i + 2) % 3] - s[(i + 2) % 3, (i + 1) % 3]
        for j in range(3):
            key[i + 1, j + 1] = s[i, j] + s[j, i] - (trace if i == j else 0.0)
            squares += s[i, j] ** 2
    row = _cofactors(key, 0)
    constant = key[0, 0] * row[0] + key[0, 1] * row[1] + key[0, 2] * row[2] + key[0, 3] * row[3]
    linear = -8 * _dot((s[0, 0], s[0, 1], s[0, 2]), _cross((s[1, 0], s[1, 1], s[1, 2]), (s[2, 0], s[2, 1], s[2, 2])))
    # From this bound, Newton's method descends to the largest root of the characteristic polynomial.
    root = math.sqrt(3 * squares)
    for _ in range(_MOST_NEWTON_STEPS):
        inner = root * root - 2 * squares
        step = ((inner * root + linear) * root + constant) / (2 * root * (inner + root * root) + linear)
        root -= step
        if not step > 1e-11 * root:
            break
    for i in range(4):
        key[i, i] -= root
    largest = -1.0
    for i in range(4):
        other = _cofactors(key, i)
        if abs(other[i]) > largest:
            largest, row = abs(other[i]), other
    w, x, y, z = row
    scale = 2 / (w * w + x * x + y * y + z * z)
    turn[0, 0], turn[0, 1], turn[0, 2] = 1 - scale * (y * y + z * z), scale * (x * y - w * z), scale * (x * z + w * y)
    turn[1, 0], turn[1, 1], turn[1, 2] = scale * (x * y + w * z), 1 - scale * (x * x + z * z), scale * (y * z - w * x)
    turn[2, 0], turn[2, 1], turn[2, 2] = scale * (x * z - w * y), scale * (y * z + w * x), 1 - scale * (x * x + y * y)


@helper
def _cofactors(m: Array, row: int) -> tuple[float, float, float, float]:
    """Of one row of a 4 × 4 matrix, with the sign of the first row's."""
    i, j, k = int(row <= 0), 1 + int(row <= 1), 2 + int(row <= 2)
    a, b = (m[i, 0], m[j, 0], m[k, 0]), (m[i, 1], m[j, 1], m[k, 1])
    c, d = (m[i, 2], m[j, 2], m[k, 2]), (m[i, 3], m[j, 3], m[k, 3])
    left, right = _cross(a, b), _cross(c, d)
    return _dot(b, right), -_dot(a, right), _dot(d, left), -_dot(c, left)
