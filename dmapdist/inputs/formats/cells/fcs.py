"""Flow and mass cytometry: an FCS file's events, by marker."""

import re
import struct
from dataclasses import replace

import numpy as np
import pandas as pd

from dmapdist.errors import InputError
from dmapdist.extras import require
from dmapdist.inputs.formats.request import Format, Opened, Request
from dmapdist.inputs.formats.tables import read_frame
from dmapdist.storage.locations import Location

_SIGNATURE = re.compile(rb"FCS\d\.\d {4}")
_DATA_START = slice(26, 34)
_NO_MARKER = re.compile(
    r"time|(event|cell)[ _]?(length|#|no|number)|center|offset|width|residual|beaddist|[fs]sc\b.*", re.IGNORECASE
)
"""Channels that describe the measurement: its time, its pulse, and the scatter of light."""


def _read(location: Location, request: Request) -> Opened:
    flowio = require("flowio", "fcs", "Reading FCS")
    # The header has the data's place unless that needs over eight digits. Not every writer repeats it in the text.
    in_header = bool((request.start or b"")[_DATA_START].strip(b" 0"))
    with location.open() as stream:
        try:
            file = flowio.FlowData(stream, use_header_offsets=in_header)
            events = file.as_array()
        except (flowio.exceptions.FlowIOException, ValueError, LookupError, EOFError, struct.error) as error:
            raise InputError(f"Cannot read {request.name} as FCS: {error!r}") from error
    if len(events) != file.event_count:
        raise InputError(f"{request.name} declares {file.event_count:,} events, and has {len(events):,}.")
    channels, markers = pd.Series(file.pnn_labels), pd.Series(file.pns_labels).str.strip()
    asked = [*(request.columns or ()), *request.labels, *request.weights]
    asked += [] if request.like is None or request.like.names is None else list(request.like.names)
    by_channel = (markers == "") | markers.duplicated(keep=False) | (channels.isin(asked) & ~markers.isin(asked))
    names = markers.mask(by_channel, channels)
    chosen = [name for name, channel in zip(names, channels, strict=True) if not _NO_MARKER.fullmatch(channel)]
    chosen = [name for name in chosen if name not in (*request.labels, *request.weights)]
    # Events are in no order, even though they have a time.
    names = names.mask(channels.str.fullmatch("time", case=False) & ~names.isin(asked), "acquired")
    table = pd.DataFrame(np.asarray(events), columns=list(names), copy=False)
    return read_frame(table, replace(request, columns=request.columns or tuple(chosen)))


FCS = Format("FCS", lambda _, request: bool(_SIGNATURE.match(request.start or b"")), _read)
