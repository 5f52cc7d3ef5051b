"""Answers with a row per sample: gathered in memory, or written by the workers and published."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
import zarr
from zarr.codecs import Crc32cCodec

from dmapdist.arrays import Rows
from dmapdist.errors import SettingsError
from dmapdist.reopened.fitted import Frame
from dmapdist.results.publish import check_output
from dmapdist.results.schema import FORMAT_VERSION
from dmapdist.results.stored import is_result, open_result, write_summary
from dmapdist.runtime.runner import Runner
from dmapdist.runtime.tables import waves
from dmapdist.storage.locations import Location
from dmapdist.version import __version__


class Spec(NamedTuple):
    """One variable of an answer."""

    long_name: str
    sizes: dict[str, int]
    """Of the dimensions after the samples'."""
    units: str = "1"
    dtype: type = np.float64
    """``object`` is for text."""

    @property
    def attributes(self) -> dict[str, str]:
        return {"long_name": self.long_name, "units": self.units}


class Destination(NamedTuple):
    target: Location
    draft: Location
    publish: Callable[[], None]


def check_replaceable(target: Location, overwrite: bool) -> None:
    if is_result(target) and (target / "scaling").exists():
        raise SettingsError(f"{target} holds a fit, which only another fit may replace. Choose another output.")
    check_output(target, overwrite)


class Answer:
    """Filled a piece of rows at a time and, if ``batch`` is given, that many columns at a time."""

    def __init__(
        self,
        runner: Runner,
        destination: Destination | None,
        frame: Frame,
        pieces: list[slice],
        specs: dict[str, Spec],
        batch: int | None,
    ) -> None:
        self._runner, self._destination, self._frame, self._specs = runner, destination, frame, specs
        self._arrays: dict[str, Any] = {}
        group = destination and zarr.create_group(destination.draft.store(False), zarr_format=3, overwrite=True)
        for name, spec in specs.items():
            shape = tuple(spec.sizes.values())
            if group is None:
                self._arrays[name] = np.empty((frame.size, *shape), spec.dtype)
                continue
            self._arrays[name] = group.create_array(
                name,
                shape=(frame.size, *shape),
                chunks=(pieces[0].stop, *((batch, *shape[1:]) if batch and shape else shape)),
                dtype=str if spec.dtype is object else np.dtype(spec.dtype),
                fill_value=np.nan if spec.dtype is np.float64 else None,
                compressors=[Crc32cCodec()],
                dimension_names=[frame.dim, *spec.sizes],
                attributes=dict(spec.attributes),
                config={"write_empty_chunks": True},
            )

    def put(self, make: Callable[..., Rows], calls: Sequence[Sequence[Any]], columns: slice = slice(None)) -> None:
        """Each call starts with its piece, which ``make`` is not given."""
        direct = self._destination is not None or self._runner.in_process
        for wave in waves(list(calls), len(calls) if direct else self._runner.threads):
            made = self._runner.run(_make, [(self._arrays if direct else None, columns, make, *call) for call in wave])
            for call, rows in zip(wave, made, strict=True):
                _write(self._arrays, call[0], columns, rows)

    def finish(self, labels: dict[str, xr.Variable], attributes: dict[str, Any]) -> xr.Dataset:
        """``labels`` go with the dimensions after the samples'."""
        summary = xr.Dataset(coords=self._frame.labels | labels, attrs=attributes).drop_encoding()
        if self._destination is None:
            for name, spec in self._specs.items():
                summary[name] = xr.Variable((self._frame.dim, *spec.sizes), self._arrays[name], spec.attributes)
            return summary
        target, draft, publish = self._destination
        write_summary(draft, summary.assign_attrs(format_version=FORMAT_VERSION, dmapdist_version=__version__))
        publish()
        # Labels written apart from their variables come back as variables.
        return open_result(target.url, storage_options=target.options).set_coords(list(summary.coords))


def _make(
    arrays: dict[str, Any] | None, columns: slice, make: Callable[..., Rows], piece: slice, *arguments: Any
) -> Rows:
    rows = make(*arguments)
    if arrays is None:
        return rows
    _write(arrays, piece, columns, rows)
    return {}


def _write(arrays: dict[str, Any], piece: slice, columns: slice, rows: Rows) -> None:
    for name, values in rows.items():
        if arrays[name].ndim == 1:
            arrays[name][piece] = values.reshape(-1)
        else:
            arrays[name][piece, columns] = values.reshape(len(values), -1, *arrays[name].shape[2:])
