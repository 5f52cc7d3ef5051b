"""GROMACS's .xvg files. The columns are named by the plot's legends, and the comments say nothing about them."""

import re
from typing import Any

from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import TEXT, Format, Request
from dmapdist.inputs.formats.text.lines import ENCODING, read_head
from dmapdist.inputs.formats.text.logs import Log, is_plain_text
from dmapdist.storage.locations import Location

_LEGEND = re.compile(r'@\s*(?:s(\d+)\s+legend|legend\s+string\s+(\d+))\s+"(.*)"')
_AXIS = re.compile(r'@\s*([xy])axis\s+label\s+"(.*)"')
_TYPE = re.compile(r"@\s*type\s+(\w+)", re.IGNORECASE)
_TIME = re.compile(r"(?:time|t)\s*(?:[(\[](.*)[)\]])?", re.IGNORECASE)


class _Plot(Log):
    HEADER = r"(?:@|(?m:^)&)"

    def __init__(self, location: Location, request: Request) -> None:
        super().__init__(location, request)
        self._titles: dict[str | int, str] = {}
        self._named: dict[str | int, str] = {}

    def read_header(self, line: str) -> None:
        if legend := _LEGEND.match(line):
            self._titles[int(legend[1] or legend[2])] = legend[3]
        elif axis := _AXIS.match(line):
            self._titles[axis[1]] = axis[2]
        elif line.startswith("&"):
            self._titles["&"] = "the end of a set"
        elif (kind := _TYPE.match(line)) and kind[1].lower() not in ("xy", "nxy"):
            raise InputError(f"{self.request.name} is a plot of the type {kind[1]}, whose columns are not all values.")

    def name_fields(self, first_row: str) -> list[str]:
        if "&" in self._titles:
            raise InputError(f"{self.request.name} holds several sets, one after another (&). Save them as columns.")
        titles = self._named = self._titles or self._named
        self._titles = {}
        count = max(
            [len(first_row.partition("#")[0].split()) - 1, *(key + 1 for key in titles if isinstance(key, int))]
        )
        names = [titles.get(i) or (titles.get("y") if count == 1 else None) or f"s{i}" for i in range(count)]
        time = _TIME.fullmatch(titles.get("x") or "time")
        self.time_units = (time and time[1]) or ""
        return [
            "time" if time else titles["x"],
            *(f"{n} s{i}" if names.count(n) > 1 else n for i, n in enumerate(names)),
        ]

    def restarts(self, time: Any) -> Any:
        if "x" not in self._named and 4 * (time[1:] < time[:-1]).sum() > len(time):
            raise InputError(
                f"{self.request.name} does not label its first column, which is not a time. "
                "Give header=False (--header none) to read it as a table."
            )
        return super().restarts(time)


def _is_xvg(source: Any, request: Request) -> bool:
    if not is_plain_text(request):
        return False
    return ".xvg" in source.name.lower() or any(
        _AXIS.match(line) or _LEGEND.match(line) for line in read_head(source, request)
    )


XVG = Format("GROMACS .xvg", _is_xvg, lambda *given: _Plot(*given).read(), (ENCODING,), TEXT)
