"""Long fault runs, the cost of checkpoints, and a cluster of separate network hosts."""

import json
import os
import signal
import subprocess
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import s3fs
import zarr
from distributed import Client, Security

import dmapdist
from benchmarks.harness import fit, folder, report, sphere, workers
from dmapdist.jobs import read_job, run_job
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


def bench_hosts() -> None:
    """A TLS cluster in network namespaces that share only an S3 server. Needs root and iproute2."""
    if sys.platform != "linux" or os.geteuid():
        report(skipped="needs root on Linux")
        return
    count = int(os.environ.get("WORKERS", 2))
    names = ["s3", "scheduler", "client", *(f"worker{number}" for number in range(count))]
    addresses = {name: f"10.99.0.{number}" for number, name in enumerate(names, 1)}
    with folder() as home, _network(addresses) as inside, ExitStack() as processes:
        subprocess.run(
            [Path(__file__).parent.parent / "deploy/make-certificates.sh", home / "tls"], capture_output=True
        )
        tls = {"tls_ca_file": home / "tls/ca.pem", "tls_cert": home / "tls/cert.pem", "tls_key": home / "tls/key.pem"}
        options = [f"--{name.replace('_', '-')}={path}" for name, path in tls.items()]
        options += ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        scheduler = f"tls://{addresses['scheduler']}:8786"
        commands = {
            "s3": ["moto.server", "-H", addresses["s3"], "-p", 9000],
            "scheduler": ["dask", "scheduler", "--protocol=tls", *options],
            **{
                name: ["dask", "worker", scheduler, "--nthreads=1", "--memory-limit=4GB", *options]
                for name in names[3:]
            },
        }
        for name, command in commands.items():
            host = [] if name == "s3" else [f"--host={addresses[name]}"]
            processes.enter_context(faults.background(*inside(name), sys.executable, "-m", *command, *host))
        s3 = faults.s3_options(addresses["s3"], 9000)
        job = faults.write_job(
            home / "job.toml", input="s3://bucket/in.zarr", output="s3://bucket/out.zarr", overwrite=True,
            points={"storage_options": s3}, resources={"storage_options": s3}, cluster={"scheduler": scheduler, **tls},
        )  # fmt: skip
        drive = f"from benchmarks.faults import drive; drive({job!r}, {count}, {inside('hub')!r})"
        subprocess.run([*inside("client"), sys.executable, "-c", drive], check=True)


@contextmanager
def _network(addresses: dict[str, str]) -> Iterator:
    """A namespace per host, joined by a bridge in one more. None has a route to anywhere else."""
    prefix = f"dmapdist-{uuid.uuid4().hex[:6]}-"

    def ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    with ExitStack() as cleanup:
        for name in ["hub", *addresses]:
            ip(f"netns add {prefix}{name}")
            cleanup.callback(ip, f"netns delete {prefix}{name}")
            ip(f"-n {prefix}{name} link set lo up")
        ip(f"-n {prefix}hub link add name switch up type bridge")
        for name, address in addresses.items():
            ip(f"-n {prefix}hub link add name {name} up master switch type veth peer name eth0 netns {prefix}{name}")
            ip(f"-n {prefix}{name} address add {address}/24 dev eth0")
            ip(f"-n {prefix}{name} link set eth0 up")
        direct = [f"{variable}={addresses['s3']}" for variable in ("NO_PROXY", "no_proxy")]
        yield lambda name: ["ip", "netns", "exec", prefix + name, "env", *direct]


def drive(path: str, count: int, in_hub: list[str]) -> None:
    """Runs in the client's namespace."""
    job = read_job(path)
    s3, cluster = job.points["storage_options"], job.cluster
    security = Security(
        tls_ca_file=cluster["tls_ca_file"], tls_client_cert=cluster["tls_cert"], tls_client_key=cluster["tls_key"]
    )
    with Client(cluster["scheduler"], security=security, set_as_default=False, timeout=90) as client:
        client.wait_for_workers(count, timeout=90)
        s3fs.S3FileSystem(**s3).mkdir("bucket")

        def counters() -> Counter:
            """Tasks, and megabytes sent and received by each kind of host."""
            totals = Counter(tasks=client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks))
            moved = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
            totals["fetched_from_workers_mb"] = sum(moved.values()) / 1e6
            for link in json.loads(subprocess.check_output([*in_hub, "ip", "-json", "-stats", "link"])):
                if link.get("master"):
                    traffic = link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]
                    host = "workers" if link["ifname"].startswith("worker") else link["ifname"]
                    totals[f"{host}_mb"] += traffic / 1e6
            return totals

        for method, samples, epsilon in [("blocks", 200_000, 0.002), ("grid", 1_000_000, 0.02)]:
            store = Location.of(job.input, s3).store(read_only=False)
            zarr.create_array(store, data=sphere(samples), chunks=(50_000, 3), overwrite=True)
            job.settings.update(n_modes=8, epsilon=epsilon, method=method)
            before, summary = counters(), run_job(job)
            # The sphere's lowest rates are 1 and 3, less a bias of order ε.
            np.testing.assert_allclose(summary["rate"], [1] * 3 + [3] * 5, rtol=0.03)
            moved = dmapdist.open_result(job.output, storage_options=s3).attrs.get("bytes_per_product")
            products = {name: summary[name] for name in ("sinkhorn_products", "lanczos_products")}
            report(
                workers=count,
                method=method,
                samples=samples,
                **products,
                bytes_per_product=moved,
                **counters() - before,
            )
