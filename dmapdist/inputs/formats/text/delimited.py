"""CSV, TSV and columns of text, parsed by Arrow a block at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from dmapdist.arrays import Array
from dmapdist.checks import check
from dmapdist.errors import InputError
from dmapdist.extras import require
from dmapdist.inputs.formats.request import LAST_RESORT, Format, Opened, Request
from dmapdist.inputs.formats.tables import HEAD_ROWS, read_table
from dmapdist.inputs.formats.text.layout import COMMENT, MISSING, SPACES, find_layout
from dmapdist.inputs.formats.text.lines import ENCODING, read_head, text_blocks
from dmapdist.inputs.options import Option, one_of
from dmapdist.storage.locations import Location

_NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|mean|average)\W*", re.IGNORECASE)


def read_delimited(location: Location, request: Request) -> Opened:
    lines = read_head(location, request)
    table = _Table(location, lines, request)
    names = table.layout.names
    if len(set(names)) < len(names):
        raise InputError(f"Several columns of {request.name} are called {Counter(names).most_common(1)[0][0]!r}.")
    cells = table.cells("\n".join(lines[table.layout.skip :][:HEAD_ROWS]), table.layout.skip)
    # Spreadsheets save the blank columns around a table too.
    used = [name for name in names if not name.startswith("Unnamed") or any(cells[name].to_pylist())]
    if not table.layout.named:
        used = [name for name in used if any(cells[name].to_pylist())]
    head = pd.DataFrame({name: table.sample(cells[name], name) for name in used})
    return read_table(head, table.batches, request, table.layout.named)


class _Table:
    def __init__(self, location: Location, lines: list[str], request: Request) -> None:
        self.arrow, self.csv, self.compute = (
            require(f"pyarrow{part}", "tables", "Reading a text table") for part in ("", ".csv", ".compute")
        )
        self.location, self.request = location, request
        self.layout = find_layout(lines, request)
        self.dated: set[str] = set()

    def sample(self, column: Any, name: str) -> Array:
        """The first rows of a column, which fix its type. A bad cell is reported only if the column is used."""
        if name in self.layout.numeric:
            return self._numbers(column)[0]
        texts = self._texts(column)
        if all(re.match(r"\d{4}-\d\d", text) for text in texts):
            with suppress(ValueError):
                dates = _dates(texts)
                self.dated.add(name)
                return dates
        return texts

    def batches(self, columns: list[str]) -> Iterator[Mapping[str, Array]]:
        line, last = 0, None
        for block in text_blocks(self.location, self.request):
            skip = self.layout.skip if line == 0 else 0
            body = block.split("\n", skip)[-1]
            self._check_comments(body, line + skip)
            cells = self.cells(body, line + skip)
            if cells.num_rows:
                yield {name: self._convert(cells[name], name, body, line + skip) for name in columns}
                last = cells.slice(cells.num_rows - 1).to_pylist()[0]
            line += block.count("\n")
        for cell in (last or {}).values():
            if _SUMMARY.fullmatch(cell.strip()):
                raise InputError(
                    f"The last row of {self.request.name} is a summary ({cell!r}), not a sample. Remove it."
                )

    def _check_comments(self, body: str, line: int) -> None:
        """A header that comes again as a comment must say the same."""
        names = self.layout.names
        for comment in re.finditer(r"^\s*#(.*)", body, re.MULTILINE) if self.layout.named and "#" in body else ():
            cells = [cell.strip() for cell in comment[1].split(self.layout.delimiter.strip(SPACES) or None)]
            if len(cells) == len(names) and cells != names and 2 * len(set(cells) & set(names)) >= len(names):
                number = line + 1 + body.count("\n", 0, comment.start(1))
                raise InputError(
                    f"Line {number:,} of {self.request.name} is another header: {cells}. Split the file there."
                )

    def cells(self, body: str, line: int) -> Any:
        """An Arrow table of text, without blank rows, comments and repeats of the header."""
        layout, ragged = self.layout, []
        text = "\n".join(" ".join(row.split()) for row in body.split("\n")) if layout.delimiter == SPACES else body

        def on_ragged(row: Any) -> str:
            if row.text.strip(layout.delimiter + " \t") and not re.match(COMMENT, row.text.strip()):
                ragged.append(row)
            return "error" if ragged else "skip"

        data = (text + "\n").encode()
        try:
            table = self.csv.read_csv(
                self.arrow.py_buffer(data),
                self.csv.ReadOptions(column_names=layout.names, use_threads=False, block_size=len(data) + 1),
                self.csv.ParseOptions(
                    delimiter=layout.delimiter, newlines_in_values='"' in text, invalid_row_handler=on_ragged
                ),
                self.csv.ConvertOptions(
                    column_types=dict.fromkeys(layout.names, self.arrow.string()), check_utf8=False
                ),
            )
        except self.arrow.ArrowInvalid as error:
            if not ragged:
                raise InputError(f"Cannot read {self.request.name} as a table: {error}") from error
            raise InputError(
                f"Line {_line_of(ragged[0].text, text, line):,} of {self.request.name} has {ragged[0].actual_columns} "
                f"cells where the others have {len(layout.names)}: {ragged[0].text[:80]!r}."
            ) from error

        return self._without_filler(table)

    def _without_filler(self, table: Any) -> Any:
        layout, compute = self.layout, self.compute
        # No such row has a number in a column of numbers, so a clean block needs no search.
        probe = next(name for name in layout.names if name in layout.numeric)
        if self._plain_numbers(table[probe]) is not None:
            return table
        cells = {name: compute.utf8_trim_whitespace(table[name]) for name in layout.names}
        blank = np.all([np.asarray(compute.equal(column, "")) for column in cells.values()], axis=0)
        comment = np.asarray(compute.match_substring_regex(cells[layout.names[0]], COMMENT))
        header = np.asarray(compute.is_in(cells[probe], self.arrow.array([probe, f"#{probe}"]))) & (
            not probe.isdecimal()
        )
        return table.filter(~(blank | comment | header))

    def _convert(self, column: Any, name: str, body: str, line: int) -> Array:
        if name in self.layout.numeric:
            numbers, bad = self._numbers(column)
            if bad is not None:
                raise InputError(
                    f"Line {_line_of(bad, body, line):,} of {self.request.name} has {bad!r} in the column {name!r}, "
                    f"which is not a plain number with the decimal mark {self.layout.decimal!r}."
                )
            return numbers
        try:
            return _dates(self._texts(column)) if name in self.dated else self._texts(column)
        except ValueError as error:
            raise InputError(f"The column {name!r} of {self.request.name} mixes dates with other text.") from error

    def _texts(self, column: Any) -> Array:
        return self.compute.utf8_trim_whitespace(column).to_numpy()

    def _plain_numbers(self, column: Any) -> Array | None:
        """The fast way, for a column with nothing unusual in it."""
        compute, column = self.compute, self.compute.ascii_trim_whitespace(column)
        if self.layout.decimal == ",":
            if compute.any(compute.match_substring(column, ".")).as_py():
                return None
            column = compute.replace_substring(column, ",", ".")
        with suppress(self.arrow.ArrowInvalid):
            return column.cast("float64").to_numpy()
        return None

    def _numbers(self, column: Any) -> tuple[Array, str | None]:
        """NaN where a cell is missing or not a number, and the first cell of the latter kind."""
        compute, decimal = self.compute, self.layout.decimal
        if (plain := self._plain_numbers(column)) is not None:
            return plain, None
        given = compute.utf8_trim_whitespace(column)
        cells = compute.replace_substring_regex(compute.replace_substring_regex(given, "^[−–]", "-"), r"^\+", "")
        marks = f"[{'.' if decimal == ',' else ','}'’ \xa0\u202f]"
        grouped = compute.match_substring_regex(cells, rf"^-?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal}]\d*)?$")
        cells = compute.if_else(grouped, compute.replace_substring_regex(cells, marks, ""), cells)
        valid = compute.match_substring_regex(cells, _NUMBER.replace(r"\.", f"[{decimal}]"))
        missing = compute.is_in(compute.utf8_lower(given), self.arrow.array(MISSING))
        bad = given.filter(compute.invert(compute.or_(valid, missing)))
        numbers = compute.if_else(valid, compute.replace_substring(cells, ",", "."), "nan").cast("float64")
        return numbers.to_numpy(), bad[0].as_py() if len(bad) else None


def _dates(texts: Array) -> Array:
    return pd.to_datetime(texts, format="ISO8601", utc=True).tz_localize(None).to_numpy()


def _line_of(text: str, body: str, line: int) -> int:
    whole_cell = re.search(rf"(?<![\w.-]){re.escape(text)}(?![\w.])", body)
    return line + 1 + body.count("\n", 0, whole_cell.start() if whole_cell else 0)


def _delimiter(given: Any) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": SPACES}.get(given, given) if isinstance(given, str) else ""
    valid = len(mark) == 1 and mark.isascii() and not mark.isalnum() and mark not in '"\r\n'
    check("delimiter", given, valid, "one character such as ';', or 'tab' or 'space'")
    return mark


def _header(given: Any) -> int | bool:
    line = int(given) if isinstance(given, str) and given.isdecimal() else False if given == "none" else given
    check("header", given, isinstance(line, Integral) and int(line) >= 0, "a line's number from 0, True or False")
    return line if isinstance(line, bool) else int(line)


_OPTIONS = (
    Option("decimal", "'.' or ',', for an ambiguous table", "MARK", clean=one_of("decimal", ".", ",")),
    Option(
        "delimiter", "between a table's cells: one character, tab, or space for any blanks", "CHAR", clean=_delimiter
    ),
    Option("header", "the line of a table's names, from 0, or none", "LINE", clean=_header),
    ENCODING,
)
TABLE = Format("a text table", lambda _, request: request.is_file, read_delimited, _OPTIONS, LAST_RESORT)
