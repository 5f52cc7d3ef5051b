"""Clusters that adapt their size, freeze, or have workers of different sizes."""

import os
import signal
import sys
import time
from collections import Counter
from contextlib import contextmanager

import pytest
from distributed import Client, LocalCluster, Scheduler, SpecCluster, Worker
from faults import assert_same_answer, at_step, background, free_port, wait_until
from hypothesis import given
from hypothesis import strategies as st
from reference import box

from dmapdist import ResourceError, Resources, TransientError, diffusion_map
from dmapdist.jobs.cluster import open_client
from dmapdist.runtime.cluster import demand, watch
from dmapdist.runtime.cluster.team import choose_team
from dmapdist.runtime.connecting import open_runner

POINTS = box(2000)
SETTINGS = {"n_modes": 3, "epsilon": 0.01, "method": "blocks"}
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
GB = 10**9


@pytest.fixture(scope="module")
def expected():
    return diffusion_map(POINTS, **SETTINGS)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(watch, "_LEAST_PATIENCE", 1.5)
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.05)
    return Resources(worker_timeout=2)


@contextmanager
def cluster_of(*sizes):
    """Workers in this process, of the given threads and memory."""
    options = [LOOPBACK | {"nthreads": threads, "memory_limit": memory} for threads, memory in sizes]
    specs = {number: {"cls": Worker, "options": each} for number, each in enumerate(options)}
    scheduler = {"cls": Scheduler, "options": LOOPBACK}
    with SpecCluster(specs, scheduler) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_cluster_that_adapts_grows_from_nothing_and_holds_through_the_solve(expected, partitions, monkeypatch):
    partitions(2)
    monkeypatch.setattr(demand, "_SECONDS_OF_WORK_PER_THREAD", 1e-4)
    monkeypatch.setattr(demand, "_MOST_THREADS", 2)
    monkeypatch.setattr(watch, "POLL_SECONDS", 0.05)
    sizes = []

    def idle():
        wait_until(lambda: len(client.nthreads()) == 2)
        before = set(client.nthreads())
        time.sleep(1)
        sizes.append(before & set(client.nthreads()))

    options = LOOPBACK | {"processes": False, "threads_per_worker": 1, "memory_limit": "20GB"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster, set_as_default=False) as client:
        cluster.adapt(minimum=0, maximum=3, interval="50ms", wait_count=3)
        with at_step("lanczos: product 2", idle) as lines:
            assert_same_answer(diffusion_map(POINTS, **SETTINGS, client=client), expected)
        assert sizes[0]
        assert not [line for line in lines if line.startswith("Lost")]
        wait_until(lambda: not client.nthreads())


@pytest.mark.parametrize("step", ["survey: done", "lanczos: product 2"])
def test_frozen_worker_is_named_and_left_out(victims, expected, impatient, step):
    address, pid = min(victims.run(os.getpid).items())
    try:
        with at_step(step, lambda: os.kill(pid, signal.SIGSTOP)) as lines:
            assert_same_answer(diffusion_map(POINTS, **SETTINGS, client=victims, resources=impatient), expected)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert [line for line in lines if line.startswith("waiting") and address in line]
    assert [line for line in lines if line.startswith(f"Leaving out the frozen worker at {address}")]


def test_worker_that_holds_the_gil_is_only_busy(victims, impatient):
    def hog():
        interval, end = sys.getswitchinterval(), time.monotonic() + 3
        sys.setswitchinterval(100)
        while time.monotonic() < end:
            pass
        sys.setswitchinterval(interval)
        return "done"

    with open_runner(victims, impatient) as runner, at_step("never", print) as lines:
        assert runner.gather(runner.hold(hog, [()])) == ["done"]
    assert [line for line in lines if "for a heartbeat" in line]


def test_frozen_scheduler_ends_the_job(impatient):
    port, quiet = free_port(), ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", "dask", "scheduler", "--host", "127.0.0.1", "--port", port, *quiet]
    with (
        background(*command) as scheduler,
        pytest.raises(TransientError, match="scheduler has not answered"),
        at_step("waiting", lambda: os.kill(scheduler.pid, signal.SIGSTOP)) as lines,
        open_client(Resources(), scheduler=f"tcp://127.0.0.1:{port}") as client,
    ):
        diffusion_map(POINTS, **SETTINGS, client=client, resources=impatient)
    assert [line for line in lines if "for the scheduler to answer" in line]


def test_undersized_worker_is_named_and_threads_get_their_shares(expected, partitions, monkeypatch):
    partitions(8)
    monkeypatch.setattr("distributed.worker_memory.WorkerMemoryManager._maybe_pause_or_unpause", lambda *_: None)
    with cluster_of((1, "20GB"), (3, "20GB"), (1, "200MB")) as client, at_step("never", print) as lines:
        assert_same_answer(diffusion_map(POINTS, **SETTINGS, client=client), expected)
        small = client.cluster.workers[2]
        assert [line for line in lines if line.startswith(f"Leaving out the worker at {small.address}")]
        assert not small.state.executed_count
        with open_runner(client, Resources()) as runner:
            assert (runner.workers, runner.threads, runner.memory) == (4, 4, 20 * GB // 3)


def test_job_that_does_not_fit_the_smaller_workers_runs_on_the_larger():
    def needs(memory):
        if runner.memory < memory:
            raise ResourceError("too little")
        return runner.workers

    with cluster_of((1, "8GB"), (1, "20GB")) as client, open_runner(client, Resources()) as runner:
        assert [runner.survive(lambda size=size: needs(size * GB)) for size in (1, 10)] == [2, 1]
        with pytest.raises(ResourceError):
            runner.survive(lambda: needs(30 * GB))


@given(
    st.lists(st.tuples(st.integers(1, 8), st.integers(1, 160)), min_size=1, max_size=6), st.none() | st.integers(1, 3)
)
def test_no_worker_gets_more_than_it_has(sizes, most):
    workers = {str(rank): {"nthreads": n, "memory_limit": tenths * GB // 10} for rank, (n, tenths) in enumerate(sizes)}
    team = choose_team(workers, Resources(max_workers=most))
    assert len(team.addresses) <= (most or len(sizes))
    for rank, shares in Counter(team.shares).items():
        assert shares * team.memory <= workers[team.addresses[rank]]["memory_limit"]
        assert shares * team.threads / len(team.shares) <= workers[team.addresses[rank]]["nthreads"]
    alike = choose_team(dict.fromkeys("abc", workers["0"]), Resources())
    assert (alike.shares, alike.threads, alike.memory) == ([0, 1, 2], 3 * sizes[0][0], sizes[0][1] * GB // 10)
