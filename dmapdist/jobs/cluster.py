"""Start or join the cluster that the options name."""

import logging
import os
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Client, LocalCluster, Security
from distributed.comm.core import FatalCommClosedError

from dmapdist.checks import check, check_whole
from dmapdist.errors import SettingsError, TransientError
from dmapdist.resources import Resources
from dmapdist.storage.locations import Location

TLS_FILES = ("tls_ca_file", "tls_cert", "tls_key")
_LEAVING_SECONDS = 3


@dataclass(frozen=True)
class ClusterOptions:
    """A job file's ``[cluster]``. With none of ``workers``, ``scheduler`` and ``slurm``, a job runs on threads."""

    workers: int | None = None
    """Start this many worker processes: on loopback or, with ``slurm``, as batch jobs."""
    scheduler: str | None = None
    slurm: dict[str, Any] | None = None
    """Arguments of ``dask_jobqueue.SLURMCluster``."""
    tls_ca_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    def __post_init__(self) -> None:
        if self.workers is not None:
            check_whole("workers", self.workers, 1)
        check("scheduler", self.scheduler, isinstance(self.scheduler, str | None), "an address such as tls://HOST:8786")
        if self.scheduler is not None and (self.workers or self.slurm is not None):
            raise SettingsError("scheduler names an existing cluster, so it cannot go with workers or slurm.")
        if self.slurm is not None and not (isinstance(self.slurm, dict) and self.workers):
            raise SettingsError("slurm must be a table of SLURMCluster's arguments, and needs a number of workers.")
        for name in TLS_FILES:
            if (path := getattr(self, name)) and not os.path.isfile(path):
                raise SettingsError(f"{name}: there is no file {path}.")
        if self.uses_tls and not (self.tls_ca_file and self.tls_cert and str(self.scheduler).startswith("tls://")):
            raise SettingsError("TLS needs tls_ca_file, tls_cert and a scheduler address that begins with tls://.")

    @property
    def uses_tls(self) -> bool:
        return any(getattr(self, name) for name in TLS_FILES)


@contextmanager
def open_client(resources: Resources, **cluster: Any) -> Iterator[Client | None]:
    """Takes the fields of ``ClusterOptions``. None stands for Dask's threads."""
    options = ClusterOptions(**cluster)
    with ExitStack() as stack:
        # A client that fails to connect leaves Dask set to use it, which would break the caller's own arrays.
        stack.enter_context(dask.config.set(scheduler=dask.config.get("scheduler", None)))
        if options.scheduler is not None:
            client = _connect(options, timeout=min(max(resources.worker_timeout, 2), 30))
            stack.callback(_leave, client)
            yield client
        elif options.workers is None:
            yield None
        elif options.slurm is None:
            local = stack.enter_context(local_cluster(options.workers, resources.memory_bytes or "auto"))
            yield stack.enter_context(Client(local))
        else:
            batch = stack.enter_context(_slurm_cluster(options.slurm))
            batch.scale(options.workers)
            client = stack.enter_context(Client(batch))
            # The plan is made for the workers that are there, and the first alone may be too small for the job.
            try:
                client.wait_for_workers(options.workers, timeout=resources.worker_timeout)
            except TimeoutError as error:
                if not client.nthreads():
                    raise TransientError(f"SLURM started no workers in {resources.worker_timeout:g} s.") from error
            yield client


def _connect(options: ClusterOptions, timeout: float) -> Client:
    security, address = None, Location(str(options.scheduler))
    if options.uses_tls:
        files = {"tls_client_cert": options.tls_cert, "tls_client_key": options.tls_key}
        security = Security(require_encryption=True, tls_ca_file=options.tls_ca_file, **files)
    try:
        return Client(options.scheduler, timeout=timeout, security=security)
    except (FatalCommClosedError, ssl.SSLError, TypeError) as error:
        raise SettingsError(f"TLS with {address} failed. Check tls_ca_file, tls_cert and tls_key.") from error
    except ValueError as error:
        raise SettingsError(f"{address} is not a scheduler address: {error}") from error
    except OSError as error:
        raise TransientError(f"Cannot reach the scheduler at {address}.") from error


def _leave(client: Client) -> None:
    """A frozen scheduler would hold this up for a minute, and then raise."""
    with suppress(TimeoutError):
        client.close(timeout=_LEAVING_SECONDS)


def _slurm_cluster(arguments: dict[str, Any]) -> Any:
    """Other users share the network, so the scheduler takes one interface, and certificates made for this run."""
    try:
        from dask_jobqueue import SLURMCluster
    except ImportError as error:
        raise SettingsError("SLURM needs the extra 'slurm': pip install '.[slurm]'.") from error
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0", **arguments.get("scheduler_options", {})}
    if not (arguments.get("interface") or scheduler.get("interface") or scheduler.get("host")):
        raise SettingsError("[cluster.slurm] needs interface, such as 'ib0', so that the scheduler listens only there.")
    try:
        defaults = {"security": True, "shared_temp_directory": os.getcwd()}
        return SLURMCluster(**{**defaults, **arguments, "scheduler_options": scheduler})
    except (TypeError, ValueError) as error:
        raise SettingsError(f"[cluster.slurm]: {error}") from error


def local_cluster(workers: int, memory_limit: int | str = "auto") -> LocalCluster:
    """Single-threaded worker processes whose every port is on loopback."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
