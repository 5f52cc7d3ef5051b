"""Long fault runs, and the cost of checkpoints."""

import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import zarr
from distributed import Client

import dmapdist
from benchmarks.harness import fit, folder, report, sphere, workers
from dmapdist.storage.locations import Location
from tests import faults

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
SIDES = [3.0, 1.7]
METHODS = ["blocks", "blocks", "grid"]
FAULTS = ["worker", "SIGKILL", "SIGKILL", "SIGTERM"]


def bench_kills() -> None:
    """Seeded kills of the client or a worker at a random step, while a result is being replaced."""
    first, last = map(int, os.environ.get("SEEDS", "0:50").split(":"))
    points = np.random.default_rng(0).random((2000, 2)) * SIDES
    outcomes: Counter[str] = Counter()
    with folder() as home, faults.s3_server() as s3, workers(2, "2GB") as client:
        zarr.create_array(home / "in.zarr", data=points, chunks=(1000, 2))
        old = dmapdist.diffusion_map(points[:300], n_modes=2, output=home / "old.zarr").load()
        settings = {name: {"n_modes": 3, "epsilon": 0.02, "method": name} for name in ("blocks", "grid")}
        rehearsals = {name: _rehearse(points, settings[name], home / f"{name}.zarr") for name in settings}
        for seed in range(first, last):
            random = np.random.default_rng(seed)
            method, fault = (str(random.choice(options)) for options in (METHODS, FAULTS))
            on_s3, on_cluster = random.random() < 0.2, random.random() < 0.2 or fault == "worker"
            expected, steps = rehearsals[method]
            step = str(random.choice(steps))
            place = Location.of(f"s3://bucket/{seed}", s3) if on_s3 else Location.of(home / str(seed))
            output = place / "out.zarr"
            output.filesystem.put(str(home / "old.zarr"), output.path, recursive=True)
            job = faults.write_job(
                home / "job.toml", input="in.zarr", output=output.url, overwrite=True, settings=settings[method],
                resources={"storage_options": place.options},
                cluster={"scheduler": client.scheduler.address} if on_cluster else {},
            )  # fmt: skip

            code, summary = _run_with_fault(job, step, fault, client)
            assert code == {"worker": 0, "SIGKILL": -signal.SIGKILL, "SIGTERM": 75}[fault], (seed, step, code, summary)
            found = dmapdist.open_result(output.url, storage_options=place.options)
            survivor = "old" if found.sizes["mode"] == 2 else "new"
            faults.assert_same_answer(found, old if survivor == "old" else expected)
            if code:
                code, summary = faults.Process("run", "--config", job, setup=_set_up).wait()
            assert code == 0, (seed, step, summary)
            faults.assert_same_answer(dmapdist.open_result(output.url, storage_options=place.options), expected)
            assert place.children() == ["out.zarr"], place.children()
            outcomes.update([fault, "resumed"] if summary["resumed_from"] else [fault])
            report(
                seed=seed, method=method, s3=on_s3, cluster=on_cluster, fault=fault, step=repr(step),
                survivor=survivor, resumed_from=summary["resumed_from"],
            )  # fmt: skip
    report(kills=last - first, **outcomes)


def bench_growing_kills() -> None:
    """Seeded kills of ingest, ingest --append and transform --append. One in five is on S3."""
    first, last = map(int, os.environ.get("SEEDS", "0:50").split(":"))
    with folder() as home, faults.s3_server() as s3:
        os.environ.update(faults.s3_environment(s3))
        for seed in range(first, last):
            place = Location.of(f"s3://bucket/{seed}" if seed % 5 == 0 else home / str(seed))
            report(seed=seed, s3=not place.is_local, **faults.kill_while_growing(seed, home, place))
    report(kills=last - first)


def _run_with_fault(job: str, step: str, fault: str, client: Client) -> faults.Outcome:
    if fault != "worker":
        return faults.Process("run", "--config", job, step=step, setup=_set_up, sent=getattr(signal, fault)).wait()
    client.wait_for_workers(2)
    address, pid = min(client.run(os.getpid).items())
    outcome = faults.Process("run", "--config", job, step=step, setup=_set_up, victim=pid).wait()
    faults.wait_until(lambda: address not in client.nthreads())
    return outcome


def _rehearse(points: np.ndarray, settings: dict, output: Path) -> tuple:
    """The answer without faults, and the steps that every run passes."""
    with faults.at_step("never", print) as lines:
        expected = dmapdist.diffusion_map(points, **settings, output=output).load()
    steps = {line.partition(" in ")[0] if ": done" in line else line.partition(",")[0] for line in lines}
    steps = {
        step for step in steps if ": done" in step or step.startswith("publish") or step[-2:] in (" 1", " 2", " 3")
    }
    return expected, sorted(step for step in steps if not step.startswith("checkpoint"))


def _set_up() -> None:
    """A small job is made to behave as a large one."""
    from dmapdist.fit.choice import costs

    faults.checkpoint_every_step()
    costs.count_partitions = lambda *_: 2


def bench_checkpoints() -> None:
    """The share of a run that goes to checkpoints."""
    with folder() as home, faults.at_step("never", print) as lines:
        zarr.create_array(home / "in.zarr", data=sphere(400_000), chunks=(50_000, 3))
        fit(sphere(3000), method="blocks")
        seconds, _ = fit(home / "in.zarr", n_modes=8, epsilon=0.002, method="blocks", output=home / "out.zarr")
    costs = [float(line.split()[-2]) for line in lines if line.startswith("checkpoint: saved")]
    report(seconds=seconds, checkpoints=len(costs), checkpoint_seconds=sum(costs), share=sum(costs) / seconds)
