"""A cluster of separate network hosts, with delay between them."""

import json
import os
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
from benchmarks.harness import folder, report, sphere, timed
from dmapdist.jobs import read_job, run_job
from dmapdist.storage.locations import Location
from tests import faults

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def bench_namespaces() -> None:
    """A TLS cluster in network namespaces that share only an S3 server. The client has no route to the workers.

    DELAY is in milliseconds, each way on each host's link. Needs root, iproute2, vde-switch and vde-wirefilter.
    """
    if sys.platform != "linux" or os.geteuid():
        report(skipped="needs root on Linux")
        return
    count = int(os.environ.get("WORKERS", 4))
    names = ["s3", "scheduler", "client", *(f"worker{number}" for number in range(count))]
    addresses = {name: f"10.99.0.{number}" for number, name in enumerate(names, 1)}
    with folder() as home, _network(addresses, home) as inside, ExitStack() as processes:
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
        drive = f"from benchmarks.hosts import drive; drive({job!r}, {count}, {inside('hub')!r})"
        subprocess.run([*inside("client"), sys.executable, "-c", drive], check=True)


@contextmanager
def _network(addresses: dict[str, str], home: Path) -> Iterator:
    """A namespace per host, joined by a bridge in one more. None has a route to anywhere else."""
    prefix = f"dmapdist-{uuid.uuid4().hex[:6]}-"
    hub, delay = f"-n {prefix}hub link", float(os.environ.get("DELAY", 1))

    def ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    with ExitStack() as cleanup:
        for name in ["hub", *addresses]:
            ip(f"netns add {prefix}{name}")
            cleanup.callback(ip, f"netns delete {prefix}{name}")
            ip(f"-n {prefix}{name} link set lo up")
        ip(f"{hub} add name switch up type bridge")
        for name, address in addresses.items():
            ip(f"{hub} add name {name} up master switch type veth peer name eth0 netns {prefix}{name}")
            ip(f"-n {prefix}{name} address add {address}/24 dev eth0")
            ip(f"-n {prefix}{name} link set eth0 up")
            if name.startswith("worker"):
                ip(f"-n {prefix}client route add unreachable {address}")
            if not delay:
                continue
            # The link now ends at a tap, and a process delays each packet on its way to another tap.
            ip(f"{hub} add name {name}-own up type bridge")
            ip(f"{hub} set {name} master {name}-own")
            for tap, bridge in (f"{name}-a", f"{name}-own"), (f"{name}-b", "switch"):
                ip(f"-n {prefix}hub tuntap add mode tap name {tap}")
                ip(f"{hub} set {tap} up master {bridge}")
            shell = ["ip", "netns", "exec", f"{prefix}hub", "sh", "-c"]
            switch = f"sleep infinity | vde_switch --hub --tap {name}-a --sock {home / name}"
            cleanup.enter_context(faults.background(*shell, switch))
            faults.wait_until((home / name / "ctl").exists)
            wire = f"sleep infinity | wirefilter -v {home / name}:tap://{name}-b -d {delay:g}"
            cleanup.enter_context(faults.background(*shell, wire))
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

        report(round_trip_ms=1e3 * timed(client.nthreads, 20)[0])

        def counters() -> Counter:
            """Tasks, and megabytes sent and received by each kind of host."""
            totals = Counter(tasks=client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks))
            for link in json.loads(subprocess.check_output([*in_hub, "ip", "-json", "-stats", "link"])):
                if link.get("link_netnsid") is not None:
                    traffic = link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]
                    host = "workers" if link["ifname"].startswith("worker") else link["ifname"]
                    totals[f"{host}_mb"] += traffic / 1e6
            return totals

        for method, samples, epsilon in [("blocks", 200_000, 0.002), ("grid", 200_000, 0.02)]:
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
                seconds=summary["seconds"],
                **products,
                bytes_per_product=moved,
                **counters() - before,
            )
