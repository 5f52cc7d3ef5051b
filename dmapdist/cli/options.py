"""Options that several commands share. Their names mirror the Python arguments."""

import argparse
from collections.abc import Iterable
from typing import Any

from dmapdist.periods import period

SETTINGS = (
    "n_modes",
    "epsilon",
    "alpha",
    "period",
    "target",
    "kernel",
    "method",
    "tol",
    "min_cluster_size",
    "like",
    "seed",
    "max_products",
)
RESOURCES = ("memory_limit", "scratch", "max_workers", "priority", "worker_timeout")
CLUSTER = ("workers", "scheduler", "tls_ca_file", "tls_cert", "tls_key")


def add_settings_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings")
    group.add_argument("--n-modes", type=int, metavar="N", help="modes, without the constant one (default: 10)")
    group.add_argument("--epsilon", type=number_or_auto, metavar="E", help="the kernel's variance (default: auto)")
    group.add_argument(
        "--alpha", type=float, metavar="A", help="standard weights with this exponent (default: Sinkhorn)"
    )
    group.add_argument(
        "--period", type=period, nargs="+", action="extend", metavar="P",
        help="one period for all features, or one each: a number, a multiple of pi such as 2pi, or none",
    )  # fmt: skip
    group.add_argument("--target", choices=["uniform"], help="the invariant density (default: the samples' own)")
    group.add_argument("--kernel", help="auto, gaussian, adaptive or variable (default: auto)")
    group.add_argument("--method", help="auto, blocks, grid, landmarks or sparse (default: auto)")
    group.add_argument("--tol", type=float, help="error allowed in each rate, relative to the largest (default: 1e-4)")
    group.add_argument("--min-cluster-size", type=int, metavar="N", help="set aside smaller stray groups; 1 keeps all")
    group.add_argument("--like", metavar="RESULT", help="reuse its epsilon and kernel, start from it, align to it")
    group.add_argument("--seed", type=int, help="for the solvers' random starts (default: 0)")
    group.add_argument("--max-products", type=int, metavar="N", help="give up after this many (default: 2000)")


def add_compute_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where to run (default: threads in this process)")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="start N worker processes, on loopback")
    where.add_argument("--scheduler", metavar="ADDRESS", help="use an existing Dask cluster")
    group.add_argument("--tls-ca-file", metavar="FILE", help="the authority that signed the cluster's certificates")
    group.add_argument("--tls-cert", metavar="FILE", help="this client's certificate")
    group.add_argument("--tls-key", metavar="FILE", help="its key, unless that is in the certificate's file")
    group.add_argument("--memory-limit", metavar="SIZE", help="the job's budget per worker, such as 4GB")
    group.add_argument("--scratch", metavar="PATH", help="for temporary files; every worker must reach it")
    group.add_argument("--max-workers", type=int, metavar="N", help="the most workers or threads to use")
    group.add_argument("--priority", type=int, help="Dask's priority for the job's tasks")
    group.add_argument("--worker-timeout", type=float, metavar="S", help="seconds to wait for workers (default: 300)")
    parser.add_argument("--quiet", action="store_true", help="log only warnings")


def given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The named options that the user set, as keyword arguments."""
    values = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    if len(values.get("period", ())) == 1:
        values["period"] = values["period"][0]
    return values


def number_or_auto(text: str) -> float | str:
    return text if text == "auto" else float(text)
