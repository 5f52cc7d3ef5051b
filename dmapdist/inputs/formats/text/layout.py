"""Work out from a text table's first lines where its header is and how it writes numbers."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import Request
from dmapdist.progress import log

SPACES = " "
"""The delimiter that stands for any run of blanks."""
COMMENT = r"^(#( |$)|//|% |@)"
MISSING = ("", "na", "n/a", "nan", "null", "none", "-", "--", "—", "?", ".", "#n/a", "inf", "-inf", "-nan")
_LAYOUT_LINES = 200
_SAY_WHICH = "header= (--header) names the line, counting from 0, or says that there is none."

# Generous, so that a column of "12%" or "1 234,5" is refused or read, and never passed over as text.
_NUMERAL = re.compile(
    r"['(<>~]?[-+−–]?[$€£]? ?[-+]?[.,]?\d[\d.,'’_ \xa0\u202f]*([eEdD][-+]?\d+)?(-|\)|[%$€£°]|\s\D{1,5})?"
)
_DATE = re.compile(r"\d{1,4}\.\d{1,2}\.\d{2,4}( .*)?")
_DIGITS_APART = re.compile(r"\d+[-/.:]\d+[-/.:]\d")
_GROUPS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class TextLayout:
    delimiter: str
    skip: int
    """Lines before the data."""
    names: list[str]
    named: bool
    numeric: set[str]
    decimal: str


def find_layout(lines: list[str], request: Request) -> TextLayout:
    """``delimiter=`` and ``header=`` take the place of what it would find."""
    stated, mark = request.options.get("header"), request.options.get("decimal")
    if stated is True:
        stated = next((i for i, line in enumerate(lines) if line.strip()), 0)
    if stated and stated >= len(lines) - 1:
        raise InputError(f"header={stated} leaves no rows near the start of {request.name}.")
    lines = [""] * (stated or 0) + lines[stated or 0 :][:_LAYOUT_LINES]
    delimiter, rows, width = _split(lines, request.options.get("delimiter"), mark, request.name)
    stated_names = None if stated is None or stated is False else rows.pop(stated, [""])
    body = [cells for cells in rows.values() if len(cells) == width and not re.match(COMMENT, cells[0])]
    numeric = [column for column in range(width) if _holds_numbers([cells[column] for cells in body])]
    if not numeric:
        raise InputError(
            f"Found no column of numbers in {request.name}. It begins with {lines[stated or 0][:80]!r}. "
            "If its cells are not found, give delimiter= (--delimiter)."
        )

    def is_data(cells: list[str]) -> bool:
        found = [cells[column] for column in numeric] if len(cells) == width else []
        present = [cell for cell in found if cell.lower() not in MISSING]
        return bool(present) and all(map(_is_numeral, present)) and not re.match(COMMENT, cells[0])

    data = [line for line, cells in rows.items() if is_data(cells)]
    if not data:
        raise InputError(f"No row near the start of {request.name} has a number in each column of numbers.")
    above = {line: cells for line, cells in rows.items() if line < data[0]}
    if stated is None:
        header, skip = _usual_header(above, rows, data, numeric, request.name)
    elif stated_names is None:
        header, skip = None, 0
    elif (header := _as_header(stated_names, rows[data[0]])) is None:
        raise InputError(f"The header of {request.name} is {stated_names}, but its rows have {width} cells.")
    else:
        header, skip = [cell or f"Unnamed: {i}" for i, cell in enumerate(header)], stated + 1
    names = [str(i) for i in range(width)] if header is None else header
    decimal = mark or _decimal_mark([rows[line][c] for line in data for c in numeric], delimiter, request.name)
    halves = delimiter == "," and width == 2 and any(len(cells) == 1 for cells in above.values())
    halves = (
        halves and not mark and "delimiter" not in request.options and (header is None or header[0] == "Unnamed: 0")
    )
    if halves and all(cell.lstrip("+-").isdecimal() for line in data for cell in rows[line]):
        raise InputError(
            f"{request.name} may be two columns of whole numbers or one with decimal commas. "
            "Give decimal= (--decimal) as '.' or ','."
        )
    return TextLayout(delimiter, skip, names, header is not None, {names[column] for column in numeric}, decimal)


def _usual_header(
    above: dict[int, list[str]], rows: dict[int, list[str]], data: list[int], numeric: list[int], name: str
) -> tuple[list[str] | None, int]:
    """The names, and the number of lines before the data."""
    header, last = _find_header(above, numeric, rows[data[0]], name)
    if header is None and len(data) > 2 and _numbers_the_columns([[rows[line][c] for c in numeric] for line in data]):
        last = data.pop(0)
        log.warning("Taking the numbers on line %d of %s as its header. %s", last + 1, name, _SAY_WHICH)
        header = [cell or f"Unnamed: {i}" for i, cell in enumerate(rows[last])]
    for line, cells in above.items():
        numerals = [_is_numeral(cell) for cell in cells if cell]
        if last is not None and line < last and len(numerals) > 1 and all(numerals):
            raise InputError(
                f"Line {line + 1} of {name} is a row of numbers, above what seems the header on line {last + 1}. "
                f"Split the file there. {_SAY_WHICH}"
            )
    return header, data[0] if last is None else last + 1


def _is_numeral(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell)) and not _DATE.fullmatch(cell)


def _holds_numbers(cells: list[str]) -> bool:
    # The header and a title are among the cells, and weigh too much in a short table.
    present = [cell for cell in cells[min(3, len(cells) // 2) :] if cell.lower() not in MISSING]
    numerals = [cell for cell in present if _is_numeral(cell)]
    return 2 * len(numerals) > len(present) or sum(not cell.isdecimal() for cell in numerals) > len(present) / 10


def _split(
    lines: list[str], given: str | None, decimal: str | None, name: str
) -> tuple[str, dict[int, list[str]], int]:
    """The delimiter, the cells of the rows that have any by their first line, and their usual number."""
    single = None
    for delimiter in [given] if given else ("\t", ";", "|", ",", SPACES):
        rows = _rows(lines, delimiter, name)
        widths = [len(cells) for cells in rows.values() if not re.match(COMMENT, cells[0])]
        if not widths:
            raise InputError(f"There are no rows in {name}.")
        width = Counter(widths[len(widths) // 2 :]).most_common(1)[0][0]
        single = single or (delimiter, rows, 1)
        in_numbers = delimiter == "," and (_commas_are_decimal(lines) or (decimal == "," and '"' not in "".join(lines)))
        if given or (width > 1 and not in_numbers):
            return delimiter, rows, width
    assert single is not None
    return single


def _commas_are_decimal(lines: list[str]) -> bool:
    """As in "1,5 2,25", where a split at the commas would give "5 2"."""
    filled = [line for line in lines if line.strip()]
    later = filled[len(filled) // 2 :]
    return all(
        len(line.split()) > 1 and all(re.fullmatch(r"[-+]?\d+(,\d+)?", c) for c in line.split()) for line in later
    )


def _rows(lines: list[str], delimiter: str, name: str) -> dict[int, list[str]]:
    reader = csv.reader(
        (" ".join(line.split()) for line in lines) if delimiter == SPACES else lines, delimiter=delimiter
    )
    rows, line = {}, 0
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows[line] = [cell.strip() for cell in cells]
            line = reader.line_num
    except csv.Error:  # a whole line was taken for one cell, so this is not the delimiter
        return {0: [name]}
    return rows


def _numbers_the_columns(rows: list[list[str]]) -> bool:
    """The first row is a header of numbers: pandas's 0,1,2, or years or wavelengths that lie far from the data."""
    # The unnamed index of a frame that pandas saved leaves a blank in front.
    indexed = rows[0][0] == ""
    first, *others = (row[indexed:] for row in rows)
    if first == [str(i) for i in range(len(first))]:
        return indexed or len(first) > 2 or not any(all(cell.lstrip("-").isdecimal() for cell in row) for row in others)
    try:
        table = np.array([[cell.replace(",", ".") for cell in row] for row in (first, *others)], float)
    except ValueError:
        return False
    low, high = table[1:].min(axis=0), table[1:].max(axis=0)
    far = np.abs(table[0] - (low + high) / 2) > 3 * (high - low)
    return len(others) >= 5 and len(first) > 1 and far.all() and abs(np.sign(np.diff(table[0])).sum()) == len(first) - 1


def _find_header(
    above: dict[int, list[str]], numeric: list[int], first: list[str], name: str
) -> tuple[list[str] | None, int | None]:
    """The names, and the last line of the header. A flawed row of data must not vanish as a title or a header."""
    headers = {}
    for line, cells in above.items():
        names = _as_header(cells, first)
        if names and all(names[column] for column in numeric if column or len(first) == 1):
            headers[line] = names
    unitless = [line for line, cells in above.items() if set(cells) <= {"", "-"}]
    flawed = [line for line, cells in above.items() if _resembles(cells, first, numeric) and line not in unitless]
    units = [line for line, names in headers.items() if _holds_units([names[column] for column in numeric])]
    units += unitless
    named = [line for line in headers if line not in flawed and (line not in units or line == min(headers))]
    full = [line for line in named if not re.match(COMMENT, above[line][0]) and len(above[line]) >= len(first)]
    header = max(full or named, default=None)
    # In a narrow table a title can have as many cells as the header, but it reads as a sentence.
    rivals = [line for line in full if line != header and not re.search(r"\w \w|:", above[line][0])]
    if header is None and flawed:
        raise InputError(f"Line {flawed[0] + 1} of {name} is neither a header nor a whole row: {above[flawed[0]]}.")
    if header is None:
        return None, None
    if rivals:
        raise InputError(
            f"Line {rivals[-1] + 1} or line {header + 1} of {name} may be the header: "
            f"{above[rivals[-1]]} or {above[header]}. {_SAY_WHICH}"
        )
    names = [cell or f"Unnamed: {i}" for i, cell in enumerate(headers[header])]
    return names, max(line for line in (header, *units) if line == header or line not in flawed)


def _as_header(cells: list[str], first: list[str]) -> list[str] | None:
    width = len(first)
    if cells[0].startswith("@"):  # a plotting command of GROMACS
        return None
    # numpy.savetxt writes its header as a comment.
    cells = cells[1:] if cells[0] == "#" and len(cells) > width else [re.sub(r"^# ?(?=.)", "", cells[0]), *cells[1:]]
    if len(cells) == width - 1:
        # The rows end in a delimiter, or R left out the heading of its row names.
        cells = [*cells, ""] if not first[-1] else ["", *cells]
    return cells[:width] if len(cells) >= width and not any(cells[width:]) else None


def _resembles(cells: list[str], first: list[str], numeric: list[int]) -> bool:
    """Like a row of data: it has a fraction, a missing value or a date where the first whole row has such things."""
    if re.match(COMMENT, cells[0]):
        return False
    pairs = list(zip(cells, first, strict=False))
    numbers = [pairs[column][0] for column in numeric if column < len(pairs)]
    return (
        any(_is_numeral(cell) and not cell.isdecimal() for cell in numbers)
        or any(re.fullmatch(r"#N/?[ABDV]|#[A-Z/0]+[!?]|nan|-?inf|null", cell, re.IGNORECASE) for cell in numbers)
        or all(cell.isdecimal() or cell.lower() in MISSING for cell in cells)
        or any(_DIGITS_APART.match(ours) and _DIGITS_APART.match(theirs) for ours, theirs in pairs)
    )


def _holds_units(cells: list[str]) -> bool:
    return len(set(cells)) < len(cells) or all(cell[:1] in "([" for cell in cells)


def _decimal_mark(cells: list[str], delimiter: str, name: str) -> str:
    commas = [cell for cell in cells if "," in cell]
    for cell in commas:
        if "." in cell:
            return max(".,", key=cell.rindex)
    if any(cell.count(",") == 1 and not _GROUPS_OR_DECIMALS.fullmatch(cell) for cell in commas):
        return ","
    if not commas or any(cell.count(",") > 1 for cell in commas) or any("." in cell for cell in cells):
        return "."
    if delimiter == ";":
        return ","
    raise InputError(
        f"In {name}, the comma in {commas[0]!r} may mark decimals or thousands. Say which with decimal= (--decimal)."
    )
