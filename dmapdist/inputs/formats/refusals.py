"""Files that are not points, refused by name before the reader of text tables finds numbers in them."""

from typing import Any, NoReturn

from dmapdist.errors import InputError
from dmapdist.inputs.formats.request import LAST_BINARY, Format, Request
from dmapdist.inputs.formats.text.lines import first_bytes

_SIGNATURES = {
    b"%%MatrixMarket": "a sparse matrix in Matrix Market's format. Give pca= (--pca), or read counts with open_counts",
    **{bytes([0x80, protocol]): "a pickle, which is never loaded. Use numpy.save" for protocol in range(2, 6)},
    b"GRIB": "GRIB. Open it with xarray and cfgrib, or convert it to NetCDF",
    b"ARROW1": "Arrow's Feather. Save it as Parquet, or pass the frame from pandas.read_feather",
    b"MATLAB": "a MATLAB file. Pass the array from scipy.io.loadmat",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"SQLite format": "an SQLite database. Pass the frame from pandas.read_sql",
    b"\x89PNG": "a picture",
    b"%PDF": "a PDF document",
}
_TEXT = (b"\xff\xfe", b"\xfe\xff")
"""UTF-16 and UTF-32, whose zeros do not make them binary."""


def _what(source: Any, request: Request) -> str | None:
    start = first_bytes(source, request) if request.is_file else b""
    known = next((what for signature, what in _SIGNATURES.items() if start.startswith(signature)), None)
    binary = b"\0" in start and not start.startswith(_TEXT) and "encoding" not in request.options
    return known or ("a binary file in no format that dmapdist reads" if binary else None)


def _refuse(source: Any, request: Request) -> NoReturn:
    raise InputError(f"{request.name} is {_what(source, request)}.")


NOT_POINTS = Format("no points", lambda source, request: bool(_what(source, request)), _refuse, rank=LAST_BINARY)
