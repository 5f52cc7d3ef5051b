"""How a job may run."""

import os
from dataclasses import dataclass, field
from typing import Any

from dmapdist.checks import check, check_whole, is_number
from dmapdist.errors import SettingsError


@dataclass(frozen=True)
class Resources:
    """How a job may run. A borrowed cluster is never restarted, and its settings are as before afterwards.

    Parameters
    ----------
    memory_limit
        This job's budget per worker, in bytes or as text such as ``"4GB"``. By default each worker's own
        limit or, on threads, half of the machine's memory, which modes that need float64 may pass.
    scratch
        A folder or URL that every worker can reach, for temporary files. By default beside the output or,
        without one, the system's temporary folder.
    max_workers
        The most workers, or threads, to use.
    priority
        Dask's priority for the job's tasks, which are its passes over the data.
    worker_timeout
        Seconds to wait when the cluster has no workers, or for a frozen worker or scheduler.
    storage_options
        fsspec options for the output and the scratch space.
    """

    memory_limit: int | float | str | None = None
    scratch: str | os.PathLike[str] | None = None
    max_workers: int | None = None
    priority: int = 0
    worker_timeout: float = 300.0
    storage_options: dict[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check("memory_limit", self.memory_limit, self.memory_bytes is None or self.memory_bytes > 0, "positive")
        if self.max_workers is not None:
            check_whole("max_workers", self.max_workers, 1)
        check("priority", self.priority, is_number(self.priority), "a number")
        check("worker_timeout", self.worker_timeout, is_number(self.worker_timeout, 0), "a number of seconds")
        check("scratch", self.scratch, isinstance(self.scratch, str | os.PathLike | None), "a path or URL")
        if not isinstance(self.storage_options, dict | None):
            raise SettingsError("storage_options must be a table of fsspec options.")

    @property
    def memory_bytes(self) -> int | None:
        from dask.utils import parse_bytes

        try:
            return None if self.memory_limit is None else parse_bytes(self.memory_limit)
        except (ValueError, OverflowError, AttributeError) as error:
            raise SettingsError(f"memory_limit must be a size such as '4GB', not {self.memory_limit!r}.") from error
