"""Answers with a row per sample: gathered in memory, or written by the workers and published."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dmapdist.arrays import Rows
from dmapdist.errors import SettingsError
from dmapdist.reopened.fitted import Frame
from dmapdist.results.publish import check_output
from dmapdist.results.schema import FORMAT_VERSION
from dmapdist.results.stored import is_result, open_result
from dmapdist.results.writing import RowWriter, create_rows, rows_per_chunk, write_summary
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

    def variable(self, dim: str, rows: int) -> xr.Variable:
        return xr.Variable((dim, *self.sizes), np.empty((rows, *self.sizes.values()), self.dtype), self.attributes)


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
        self._runner, self._destination, self._frame = runner, destination, frame
        self._variables = {
            name: spec.variable(frame.dim, 0 if destination else frame.size) for name, spec in specs.items()
        }
        if destination:
            self._writer = create_rows(
                destination.draft, self._variables, frame.size, rows_per_chunk(pieces), batch=batch
            )
        else:
            self._writer = RowWriter({name: variable.data for name, variable in self._variables.items()})

    def put(self, make: Callable[..., Rows], calls: Sequence[Sequence[Any]], columns: slice = slice(None)) -> None:
        """Each call starts with its piece, which ``make`` is not given."""
        direct = self._destination is not None or self._runner.in_process
        for wave in waves(list(calls), len(calls) if direct else self._runner.threads):
            made = self._runner.run(_make, [(self._writer if direct else None, columns, make, *call) for call in wave])
            for call, rows in zip(wave, made, strict=True):
                self._writer.write(call[0], rows, columns)

    def finish(self, labels: dict[str, xr.Variable], attributes: dict[str, Any]) -> xr.Dataset:
        """``labels`` go with the dimensions after the samples'."""
        summary = xr.Dataset(coords=self._frame.labels | labels, attrs=attributes).drop_encoding()
        if self._destination is None:
            return summary.assign(self._variables)
        target, draft, publish = self._destination
        write_summary(draft, summary.assign_attrs(format_version=FORMAT_VERSION, dmapdist_version=__version__))
        publish()
        # Labels written apart from their variables come back as variables.
        return open_result(target.url, storage_options=target.options).set_coords(list(summary.coords))


def _make(writer: RowWriter | None, columns: slice, make: Callable[..., Rows], piece: slice, *arguments: Any) -> Rows:
    rows = make(*arguments)
    if writer is None:
        return rows
    writer.write(piece, rows, columns)
    return {}
