"""Choose where a job's tasks run."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import distributed
from threadpoolctl import ThreadpoolController

from dmapdist.errors import out_of_memory
from dmapdist.resources import Resources
from dmapdist.runtime.cluster.runner import Cluster
from dmapdist.runtime.runner import Runner
from dmapdist.runtime.threads import Threads


@contextmanager
def open_runner(client: distributed.Client | None, resources: Resources) -> Iterator[Runner]:
    """The given client, else the current one, else threads."""
    with suppress(ValueError):  # there is no current client
        client = client or distributed.Client.current()
    try:
        with _open_threads(resources) if client is None else _open_cluster(client, resources) as runner:
            yield runner
    except MemoryError as error:
        raise out_of_memory(error) from error


@contextmanager
def _open_cluster(client: distributed.Client, resources: Resources) -> Iterator[Runner]:
    cluster = Cluster(client, resources)
    try:
        yield cluster
    except BaseException:
        cluster.settle()
        raise
    finally:
        cluster.close()


@contextmanager
def _open_threads(resources: Resources) -> Iterator[Runner]:
    # Dask supplies the threads; BLAS adding its own would oversubscribe the cores.
    with _libraries().limit(limits=1, user_api="blas"):
        threads = Threads(resources)
        try:
            yield threads
        finally:
            threads.settle()


@cache
def _libraries() -> ThreadpoolController:
    """Finding them takes as long as a small product."""

    return ThreadpoolController()
