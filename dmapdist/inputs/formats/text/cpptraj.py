"""The data files of Amber's cpptraj, whose header begins with #Frame or #Time."""

import re
from typing import Any

from dmapdist.inputs.formats.request import TEXT, Format, Request
from dmapdist.inputs.formats.text.lines import ENCODING, read_head
from dmapdist.inputs.formats.text.logs import Log, is_plain_text


class _Data(Log):
    HEADER = r"#(?i:frame|time)(?:\(\w+\))?[ \t]"
    _declared: tuple[str, ...] = ()

    def read_header(self, line: str) -> None:
        self._declared = tuple(line[1:].split())
        self.clock = self._declared[0]
        self.time_units = "frames" if self.clock.lower() == "frame" else self.clock.partition("(")[2].rstrip(")")

    def name_fields(self, first_row: str) -> list[str]:
        return list(self._declared)


def _is_cpptraj(source: Any, request: Request) -> bool:
    lines = [line for line in read_head(source, request) if line.strip()] if is_plain_text(request) else []
    row = next((i for i, line in enumerate(lines) if not line.startswith("#")), 0)
    # With text in a column it is a table like any other.
    return bool(row and re.match(_Data.HEADER, lines[row - 1]) and re.fullmatch(r"[-+\d.eE\s]+", lines[row]))


CPPTRAJ = Format("cpptraj", _is_cpptraj, lambda *given: _Data(*given).read(), (ENCODING,), TEXT)
