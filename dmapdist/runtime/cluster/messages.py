"""What a crew's client and members say to one another, over Dask's connections."""

import asyncio
import copyreg
import io
import pickle
import traceback
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import cloudpickle
from distributed.protocol import to_serialize

RUN, SEND, REPORT, FREE, POST, COLLECT = range(6)
"""The kinds of order: (RUN, key, call, inputs), (SEND, key, rank), (REPORT, key), (FREE, key), and for an exchange
(POST, key, exchange, home, destinations) and (COLLECT, key, exchange, home, sources)."""
FAN_OUT = 4
"""Nobody passes a round on to more members than this, so no one process pays for all of them."""
# Below this, copying a buffer costs less than giving it a frame of its own.
_LARGE_BYTES = 2**16

Frames = list[Any]
Round = list[tuple[Any, Frames]]
"""Orders or reports by rank, or values by key."""
_inputs: ContextVar[dict[Any, Any]] = ContextVar("inputs")
"""The values that the call being unpickled refers to."""


class LinkBroken(Exception):
    """A member cannot be reached."""


class Failure(NamedTuple):
    """Stands for the result of a call that raised, and of every call that depends on it."""

    error: BaseException
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        trace = "".join(traceback.format_exception(error))
        try:
            return cls(pickle.loads(dump(error)), trace)  # without its frames, which hold the call's arrays
        except Exception:
            return cls(RuntimeError(repr(error)), trace)


def seal(
    function: Callable[..., Any], call: Sequence[Any], kinds: Iterable[type], refer: Callable[[Any], Any]
) -> bytes:
    """A call that only its worker has to unpickle. ``refer`` gives a key for a handle, or None for anything else."""

    def reduce(handle: Any) -> Any:
        return handle.__reduce_ex__(5) if (key := refer(handle)) is None else (_input, (key,))

    return dump((function, tuple(call)), dict.fromkeys(kinds, reduce))


def run_sealed(sealed: bytes, keys: Iterable[Any], values: Iterable[Any]) -> Any:
    token = _inputs.set(dict(zip(keys, values, strict=True)))
    try:
        function, call = pickle.loads(sealed)
    finally:
        _inputs.reset(token)
    return function(*call)


def _input(key: Any) -> Any:
    return _inputs.get()[key]


def dump(item: Any, reducers: dict[type, Callable] | None = None, buffers: Frames | None = None) -> bytes:
    """Large arrays are left out, uncopied, if there is a list of ``buffers`` to put them in."""

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffers is None or buffer.raw().nbytes < _LARGE_BYTES:
            return True
        buffers.append(buffer.raw())
        return False

    def by(kind: type[pickle.Pickler], table: Any) -> bytes:
        pickler = kind(file := io.BytesIO(), protocol=5, buffer_callback=is_inline)
        pickler.dispatch_table = {**table, **(reducers or {})}
        pickler.dump(item)
        return file.getvalue()

    # cloudpickle is several times slower, and is needed only for functions that a worker cannot import.
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        if b"__main__" not in (pickled := by(pickle.Pickler, copyreg.dispatch_table)):
            return pickled
    if buffers:
        buffers.clear()
    return by(_CloudPickler, cloudpickle.Pickler.dispatch_table)


class _CloudPickler(cloudpickle.Pickler):
    """With the slot through which an instance's own table takes effect, which its base hides."""

    dispatch_table = pickle.Pickler.dispatch_table


def pack(item: Any) -> Frames:
    buffers: Frames = []
    return [dump(item, buffers=buffers), *buffers]


def unpack(frames: Frames) -> Any:
    return pickle.loads(frames[0], buffers=frames[1:])


def on_wire(parts: Round) -> Round:
    """Dask sends marked frames without copying them. A scheduler that passes them on sees only bytes."""
    return [
        (number, [frame if len(frame) < _LARGE_BYTES else to_serialize(frame) for frame in frames])
        for number, frames in parts
    ]


async def pass_on(orders: Round, ways: int, ask: Callable[[int, Round], Awaitable[Any]]) -> Round:
    """Hand each of a few members its own orders and those of some others. Returns all their reports."""

    async def through_first(share: Round) -> Round:
        try:
            reply = await ask(share[0][0], on_wire(share))
        except (OSError, KeyError) as error:  # a scheduler answers KeyError for a worker that has left
            raise LinkBroken(repr(error)) from error
        if not isinstance(reply, list | tuple):
            raise LinkBroken(reply or "a worker has left the job")
        return list(reply)

    shares = [orders[start::ways] for start in range(min(ways, len(orders)))]
    return [report for reports in await asyncio.gather(*map(through_first, shares)) for report in reports]
