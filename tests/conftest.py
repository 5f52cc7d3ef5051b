import os
import uuid

# Before any library is imported: nothing may look beyond loopback, and BLAS must not crowd the test processes.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    OPENBLAS_NUM_THREADS="1",
)
for name in ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
    os.environ.pop(name, None)

import pytest  # noqa: E402
from distributed import Client  # noqa: E402
from faults import s3_server  # noqa: E402
from hypothesis import Phase, settings  # noqa: E402

from dmapdist.jobs.cluster import local_cluster  # noqa: E402
from dmapdist.storage.locations import Location  # noqa: E402

settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None, phases=[Phase.generate]
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def client():
    """Two worker processes. It is not the default client, so other tests stay on threads."""
    with local_cluster(2, "2GB") as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="session")
def s3():
    """The storage options that reach the bucket ``bucket``."""
    with s3_server() as options:
        yield options


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    """An empty place on each kind of store."""
    if request.param == "s3":
        return Location.of(f"s3://bucket/{uuid.uuid4().hex}", request.getfixturevalue("s3"))
    (tmp_path / "results").mkdir()
    return Location.of(tmp_path / "results")


@pytest.fixture
def partitions(monkeypatch):
    """Call it with a number to make every plan use that many partitions."""
    from dmapdist.fit.choice import costs

    return lambda count: monkeypatch.setattr(costs, "count_partitions", lambda *_: count)
