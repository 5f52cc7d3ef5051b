import os

import pytest
from distributed import Client
from faults import wait_until

from dmapdist.fit import checkpoints
from dmapdist.jobs.cluster import local_cluster
from dmapdist.runtime.cluster import watch


@pytest.fixture(scope="module")
def own_cluster():
    with local_cluster(2, "2GB") as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def victims(own_cluster, partitions, monkeypatch):
    """A client of two workers that may be killed. Their nannies start new ones."""
    partitions(2)
    monkeypatch.setattr(checkpoints, "SHARE_OF_RUN", 1e9)
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.05)
    own_cluster.cluster.scale(2)
    own_cluster.wait_for_workers(2, timeout=90)
    return own_cluster


@pytest.fixture
def wait_until_clean():
    """Until no task, handler or spill file of a job is left."""

    def traces(dask_worker):
        return [
            name for name in [*dask_worker.handlers, *os.listdir(dask_worker.local_directory)] if "dmapdist" in name
        ]

    def is_clean(client):
        tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
        return not tasks and not any(client.run(traces).values())

    return lambda client: wait_until(lambda: is_clean(client), 20)
