"""Workers that hold partitions and exchange rows without the scheduler."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from operator import truediv

import numpy as np
import pytest
from distributed import Client
from faults import assert_same_answer, at_step
from hypothesis import given
from hypothesis import strategies as st
from reference import box

from dmapdist import Resources, diffusion_map, open_result
from dmapdist.runtime.cluster.crew import Crew
from dmapdist.runtime.connecting import open_runner
from dmapdist.runtime.partitioned import Partitioned, Parts
from dmapdist.runtime.runner import Routes

POINTS = box(2000)
SETTINGS = {"n_modes": 3, "epsilon": 0.01, "method": "blocks"}
small = st.integers(0, 50)


@pytest.fixture(scope="module")
def expected():
    return diffusion_map(POINTS, **SETTINGS)


@pytest.fixture(scope="module")
def runner(client):
    with open_runner(client, Resources()) as runner:
        yield runner


@given(st.lists(st.tuples(st.lists(small, min_size=1, max_size=3), small, small, st.booleans()), max_size=30))
def test_any_program_gives_what_plain_calls_give(runner, steps):
    """Each step adds up some values at any home, replaces another with the sum, and perhaps fetches it."""
    values = [np.arange(20_000.0) * seed for seed in range(4)]
    handles = runner.map(np.copy, [(values[0],)]) + runner.hold(np.copy, [(value,) for value in values[1:]])
    for terms, home, replaced, fetch in steps:
        (handles[replaced % 4],) = runner.map(sum, [([handles[term % 4] for term in terms],)], [home])
        values[replaced % 4] = sum(values[term % 4] for term in terms)
        if fetch:
            np.testing.assert_array_equal(runner.gather([handles[replaced % 4]])[0], values[replaced % 4])
    np.testing.assert_array_equal(runner.gather(handles), values)


@given(st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=5, max_size=5))
def test_exchange_delivers_each_letter(runner, sends):
    space, routes = Partitioned(runner, 5), Routes.of(sends)
    letters = space.map(list, Parts([[f"{p} to {q}" for q in range(5) if sends[p][q]] for p in range(5)]))
    received = runner.gather(space.exchange(letters, routes).handles)
    assert received == [[f"{p} to {q}" for p in range(5) if sends[p][q]] for q in range(5)]


def test_an_error_reaches_whoever_needs_its_result(runner):
    first, second = runner.hold(truediv, [(1, 0), (1, 2)])
    with pytest.raises(ZeroDivisionError):
        runner.gather(runner.map(max, [(first, second)], [1]))
    with pytest.raises(ZeroDivisionError):
        runner.gather(runner.exchange([first, second], Routes.of([[0, 1], [0, 0]]))[1:])
    assert runner.fetch(abs, second) == 0.5


def test_arguments_are_taken_as_they_are_at_the_call(runner):
    argument = np.ones(100_000)
    handles = runner.hold(np.sum, [(argument,)])
    argument[:] = 0
    assert runner.gather(handles) == [100_000]


def test_values_beyond_the_budget_go_to_disk(own_cluster, wait_until_clean):
    def spilled(dask_worker):
        return sum(len(files) for folder, _, files in os.walk(dask_worker.local_directory) if "dmapdist" in folder)

    with open_runner(own_cluster, Resources(memory_limit="20MB")) as runner:
        space = Partitioned(runner, 24)
        parts = space.map(np.full, 500_000, space.numbers, float)
        assert space.collect(np.mean, space.map(np.negative, parts)) == list(range(0, -24, -1))
        assert sum(own_cluster.run(spilled).values()) >= 16
        moved = runner.map(np.mean, [(part,) for part in parts.handles], range(1, 25))
        assert runner.gather(moved) == list(range(24))
        del parts, moved
        space.collect(abs, space.numbers)
        assert not any(own_cluster.run(spilled).values())
    wait_until_clean(own_cluster)


def test_tasks_do_not_depend_on_the_products(victims, partitions):
    partitions(4)
    tasks, products = [], []
    for tol in 1e-2, 1e-8:
        before = victims.cluster.scheduler.n_tasks
        products.append(diffusion_map(POINTS, **SETTINGS, tol=tol, client=victims).attrs["lanczos_products"])
        tasks.append(victims.cluster.scheduler.n_tasks - before)
    assert products[1] > 1.5 * products[0]
    assert tasks[0] == tasks[1] < 20


def test_client_that_must_not_talk_to_workers(victims, expected, monkeypatch, tmp_path):
    with Client(victims.scheduler.address, direct_to_workers=False, set_as_default=False) as client:
        dialled, connect = set(), client.rpc.connect
        monkeypatch.setattr(client.rpc, "connect", lambda address, **more: dialled.add(address) or connect(address))
        assert_same_answer(diffusion_map(POINTS, **SETTINGS, client=client), expected)
    assert dialled == {victims.scheduler.address}


def test_two_jobs_and_other_tasks_share_the_workers(victims, expected, wait_until_clean):
    def others_tasks():
        answers.extend(victims.submit(abs, -1, workers=[one], pure=False).result(30) for one in victims.nthreads())

    answers = []
    with at_step("lanczos: product 2", others_tasks), ThreadPoolExecutor(2) as pool:
        for job in [pool.submit(diffusion_map, POINTS, **SETTINGS, client=victims) for _ in range(2)]:
            assert_same_answer(job.result(), expected)
    assert answers == [1, 1]
    wait_until_clean(victims)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILLS", 2))))
def test_worker_killed_during_an_exchange(victims, expected, monkeypatch, seed, wait_until_clean):
    """The sender dies as it packs its rows, or the receiver as it unpacks them."""

    class Fatal:
        def __reduce__(self):
            if seed % 2:
                signal.raise_signal(signal.SIGKILL)
            return signal.raise_signal, (signal.SIGKILL,)

    random = np.random.default_rng(seed)
    fatal, home, count, exchange = random.integers(24), random.integers(2), iter(range(1000)), Partitioned.exchange

    def with_fatal_rows(space, letters, routes):
        if next(count) == fatal:
            letters = space.map(lambda sent, number: [Fatal()] if number == home else sent, letters, space.numbers)
        return exchange(space, letters, routes)

    monkeypatch.setattr(Partitioned, "exchange", with_fatal_rows)
    with at_step("never", print) as lines:
        assert_same_answer(diffusion_map(POINTS, **SETTINGS, client=victims), expected)
    assert [line for line in lines if line.startswith("Lost")]
    victims.wait_for_workers(2)
    wait_until_clean(victims)


def test_ctrl_c_in_the_middle_of_a_round_saves_a_checkpoint(victims, expected, monkeypatch, tmp_path, request):
    # A library may have set its own handler, and a job in the background ignores the signal.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def interrupt_the_next_round():
        monkeypatch.setattr("dmapdist.fit.checkpoints.SHARE_OF_RUN", 0)
        gather = Crew.gather

        def slow(crew, handles):
            monkeypatch.setattr(Crew, "gather", gather)
            client = os.getpid()
            crew.map(lambda: (os.kill(client, signal.SIGINT), time.sleep(0.3)), [()], [0])
            return gather(crew, handles)

        monkeypatch.setattr(Crew, "gather", slow)

    monkeypatch.setattr("dmapdist.fit.checkpoints.SHARE_OF_RUN", 0)
    with at_step("lanczos: product 2", interrupt_the_next_round), pytest.raises(KeyboardInterrupt):
        diffusion_map(POINTS, **SETTINGS, client=victims, output=tmp_path / "out.zarr")
    diffusion_map(POINTS, **SETTINGS, output=tmp_path / "out.zarr")
    assert open_result(tmp_path / "out.zarr").attrs["resumed_from"] == "lanczos"
    assert_same_answer(open_result(tmp_path / "out.zarr"), expected)
