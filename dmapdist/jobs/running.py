"""Run a job once, and summarise its result."""

import time
from typing import Any

import xarray as xr

from dmapdist.fit.diffusion_map import diffusion_map
from dmapdist.inputs.sources import open_points
from dmapdist.jobs.cluster import open_client
from dmapdist.jobs.definition import Job
from dmapdist.resources import Resources

_ATTRIBUTES = ("epsilon", "kernel", "method", "tol", "isolated_count", "sinkhorn_products", "lanczos_products")


def run_job(job: Job) -> dict[str, Any]:
    """Fit, or resume a fit that was cut short, and publish the result at the job's output."""
    started, resources = time.monotonic(), Resources(**job.resources)
    points = open_points(job.input, **job.points)
    with open_client(resources, **job.cluster) as client:
        result = diffusion_map(
            points, **job.settings, output=job.output, overwrite=job.overwrite, client=client, resources=resources
        )
    return _summarise(result) | {"seconds": round(time.monotonic() - started, 3)}


def spectrum(result: xr.Dataset, name: str) -> list[float]:
    # Not on a cluster, which may be gone or busy.
    return result[name].compute(scheduler="synchronous").values.tolist()


def _summarise(result: xr.Dataset) -> dict[str, Any]:
    return {
        "status": "done",
        "exit_code": 0,
        "output": result.encoding["source"],
        "samples": result["eigenvector"].shape[0],
        **{name: result.attrs.get(name) for name in (*_ATTRIBUTES, "resumed_from")},
        **{name: spectrum(result, name) for name in ("rate", "eigenvalue", "residual")},
    }
