"""A text file as blocks of whole lines."""

import itertools
import zlib
from collections.abc import Iterator
from gzip import BadGzipFile

from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.formats.request import Request
from dmapdist.inputs.options import Option
from dmapdist.storage.locations import Location

ENCODING = Option("encoding", "of a text file (default: utf-8)")
_LONGEST_CELL_LINES = 100
_HEAD_SIZE = 2**18
_FEWEST_LINES = 8


def text_blocks(location: Location, request: Request, size: int = 2**22) -> Iterator[str]:
    encoding = request.options.get("encoding", "utf-8-sig")
    try:
        with location.filesystem.open(location.path, "rt", compression="infer", encoding=encoding) as text:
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
            f"{request.name} is in no known format, or is text in another encoding than {encoding}. "
            "Save it as UTF-8, or give encoding= (--encoding), such as cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise SettingsError(f"encoding={encoding!r} is not known.") from error
    except (EOFError, zlib.error, BadGzipFile) as error:
        raise InputError(f"{request.name} is damaged: {error}") from error


def read_head(location: Location, request: Request) -> list[str]:
    head = ""
    for block in itertools.islice(text_blocks(location, request, _HEAD_SIZE), _FEWEST_LINES):
        if (head := head + block).count("\n") >= _FEWEST_LINES:
            break
    return head.removesuffix("\n").split("\n")
