"""Start or join the cluster that the options name."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Client, LocalCluster

from dmapdist.errors import SettingsError, TransientError
from dmapdist.resources import Resources
from dmapdist.storage.locations import Location


@contextmanager
def open_client(
    resources: Resources, workers: int | None = None, scheduler: str | None = None
) -> Iterator[Client | None]:
    """None stands for Dask's threads."""
    if scheduler is not None:
        try:
            client = Client(scheduler, timeout=min(resources.worker_timeout, 30))
        except ValueError as error:
            raise SettingsError(f"{Location(scheduler)} is not a scheduler address: {error}") from error
        except OSError as error:
            raise TransientError(f"Cannot reach the scheduler at {Location(scheduler)}.") from error
        with client:
            yield client
    elif workers is not None:
        with local_cluster(workers, resources.memory_bytes or "auto") as cluster, Client(cluster) as client:
            yield client
    else:
        yield None


def local_cluster(workers: int, memory_limit: int | str = "auto") -> LocalCluster:
    """Single-threaded worker processes whose every port is on loopback."""
    if workers < 1:
        raise SettingsError(f"workers must be at least 1, not {workers}.")
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
