"""A text file as blocks of whole lines."""

import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from gzip import BadGzipFile
from lzma import LZMAError
from typing import IO

from fsspec.compression import compr
from fsspec.utils import infer_compression

from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.formats.request import Request
from dmapdist.inputs.options import Option
from dmapdist.storage.locations import Location

ENCODING = Option("encoding", "of a text file (default: utf-8)")
_LONGEST_CELL_LINES = 100
_START_BYTES = 4096
_HEAD_SIZE = 2**18
_FEWEST_LINES = 8


@contextmanager
def _unpacked(location: Location, request: Request) -> Iterator[IO[bytes]]:
    with location.reached(), location.open() as file:
        try:
            yield compr[infer_compression(location.name)](file, mode="rb")
        except (EOFError, zlib.error, BadGzipFile, LZMAError) as error:
            raise InputError(f"{request.name} is damaged: {error}") from error


def first_bytes(location: Location, request: Request) -> bytes:
    """Of the file's content, if it is compressed."""
    if infer_compression(location.name) is None:
        return request.start or b""
    with _unpacked(location, request) as file:
        return file.read(_START_BYTES)


def text_blocks(location: Location, request: Request, size: int = 2**22) -> Iterator[str]:
    encoding = request.options.get("encoding", "utf-8-sig")
    with _unpacked(location, request) as file:
        try:
            text = io.TextIOWrapper(file, encoding)
            while block := text.read(size):
                block += text.readline()
                # A quoted cell may hold line ends.
                for _ in range(_LONGEST_CELL_LINES if '"' in block else 0):
                    if block.count('"') % 2 == 0:
                        break
                    block += text.readline()
                yield block
        except UnicodeError as error:
            raise InputError(
                f"{request.name} is text in another encoding than {encoding}. "
                "Save it as UTF-8, or give encoding= (--encoding), such as cp1252 or utf-16."
            ) from error
        except LookupError as error:
            raise SettingsError(f"encoding={encoding!r} is not known.") from error


def read_head(location: Location, request: Request) -> list[str]:
    head = ""
    for block in itertools.islice(text_blocks(location, request, _HEAD_SIZE), _FEWEST_LINES):
        if (head := head + block).count("\n") >= _FEWEST_LINES:
            break
    return head.removesuffix("\n").split("\n")
