"""A text file as blocks of whole lines."""

import zlib
from collections.abc import Iterator
from gzip import BadGzipFile

from dmapdist.errors import InputError, SettingsError
from dmapdist.inputs.formats.request import Request
from dmapdist.storage.locations import Location

_LONGEST_CELL_LINES = 100


def text_blocks(location: Location, request: Request, size: int = 2**22) -> Iterator[str]:
    try:
        with location.filesystem.open(location.path, "rt", compression="infer", encoding=request.encoding) as text:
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
            f"{request.name} is in no known format, or is text in another encoding than {request.encoding}. "
            "Save it as UTF-8, or give encoding= (--encoding), such as cp1252 or utf-16."
        ) from error
    except LookupError as error:
        raise SettingsError(f"encoding={request.encoding!r} is not known.") from error
    except (EOFError, zlib.error, BadGzipFile) as error:
        raise InputError(f"{request.name} is damaged: {error}") from error
