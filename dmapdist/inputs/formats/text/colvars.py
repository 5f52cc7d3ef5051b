"""The trajectories of the Colvars module, as NAMD, GROMACS and LAMMPS write them."""

import re
from typing import Any

import numpy as np

from dmapdist.arrays import Array
from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import TEXT, Format, Request
from dmapdist.inputs.formats.text.lines import ENCODING, read_head
from dmapdist.inputs.formats.text.logs import Log, is_plain_text

_ABOUT_A_VARIABLE = re.compile(r"(?:r|v|vr|Ep|Ek|ft|fs|fr|fa|x0)_(.+)")
"""Its extended twin, velocity, energy, force or restraint's centre. Long names are cut to fit."""
_VALUE = re.compile(r"\([^)]*\)?|[^\s(]+")


class _Trajectory(Log):
    HEADER = r"# *step\s"
    _declared: tuple[str, ...] = ()

    def read_header(self, line: str) -> None:
        self._declared, self.clock, self.time_units = tuple(line[1:].split()), "step", "MD steps"

    def name_fields(self, first_row: str) -> list[str]:
        """A vector is one name over ( x , y , z ). Its elements are name.1, name.2 and so on."""
        sizes = [value.count(",") + 1 if value.startswith("(") else 0 for value in _VALUE.findall(first_row)]
        if not self._declared:
            raise InputError(f"{self.request.name} has a row before its first header: {first_row[:80]!r}.")
        return [
            field
            for name, size in zip(self._declared, sizes + [0] * len(self._declared), strict=False)
            for field in [f"{name}.{i + 1}" for i in range(size)] or [name]
        ]

    def as_numbers(self, text: str) -> str:
        return text.translate(str.maketrans("(),", "   ")) if "(" in text else text

    def biases(self) -> list[str]:
        return [name for name in self.fields if name.startswith("E_")]

    def coordinates(self, free: list[str]) -> list[str]:
        def is_bookkeeping(field: str) -> bool:
            about = _ABOUT_A_VARIABLE.fullmatch(re.sub(r"\.\d+$", "", field))
            return field.startswith(("E_", "W_")) or bool(
                about and any(name.startswith(about[1]) for name in self._declared)
            )

        return [name for name in free if not is_bookkeeping(name)]

    def restarts(self, time: Array) -> Array:
        """Each ``run`` of a script writes its first step again, without a header."""
        return np.flatnonzero(np.diff(time) <= 0) + 1


def _is_colvars(source: Any, request: Request) -> bool:
    # Colvars pads its first heading to the width of a step's number.
    start = r"# *step\s" if is_plain_text(request) and ".traj" in source.name.lower() else r"# step {6}"
    return is_plain_text(request) and any(re.match(start, line) for line in read_head(source, request))


COLVARS = Format("Colvars", _is_colvars, lambda *given: _Trajectory(*given).read(), (ENCODING,), TEXT)
