"""``dmapdist forecast``: what follows the newest data, by a stored fit."""

import argparse
from typing import Any

from dmapdist.cli import options as shared
from dmapdist.resources import Resources


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "forecast",
        help="forecast from the newest data, by a stored fit",
        description="Forecast an observable from the last sample of INPUT, and store mean and std as Zarr.",
    )
    parser.add_argument("result", metavar="RESULT", help="the path or URL of a fit to a time series")
    parser.add_argument("input", metavar="INPUT", help="a path or URL of data like the fit's, which holds the starts")
    parser.add_argument("output", metavar="OUTPUT", help="a Zarr path or URL for the forecast")
    parser.add_argument("--steps", type=int, required=True, metavar="N", help="time steps ahead")
    parser.add_argument(
        "--observable", metavar="NAME",
        help="a feature or label of the fit, or else a variable or column of INPUT that covers the fit's times "
        "(default: the data as the fit prepared it)",
    )  # fmt: skip
    parser.add_argument("--observed", metavar="PATH", help="the file that has the observable, if INPUT does not")
    parser.add_argument("--all-starts", action="store_true", help="start from every sample of INPUT")
    parser.add_argument("--bins", type=int, metavar="N", help="also store the density, in N bins")
    parser.add_argument("--dynamics", choices=["recorded"], help="accept a biased run, and forecast that")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier OUTPUT")
    shared.add_compute_options(parser)
    parser.set_defaults(execute=execute)


def execute(options: argparse.Namespace) -> None:
    from dmapdist import forecast, open_result
    from dmapdist.analysis.dynamics.forecasts.files import last_samples, read_observable
    from dmapdist.jobs.cluster import open_client

    resources, result = Resources(**shared.given(options, shared.RESOURCES)), open_result(options.result)
    observable = read_observable(result, options.observable, options.observed, options.input)
    start = options.input if options.all_starts else last_samples(result, options.input)
    with open_client(resources, **shared.given(options, shared.CLUSTER)) as client:
        others = shared.given(options, ("steps", "bins", "dynamics", "output", "overwrite"))
        found = forecast(result, observable, start, **others, client=client, resources=resources)
        print(f"{len(found['isolated']):,} starts, {int(found['isolated'].sum()):,} isolated")
        if found["mean"].ndim == 2:
            for lead, (mean, std) in enumerate(zip(found["mean"][-1].values, found["std"][-1].values, strict=True), 1):
                print(f"lead {lead}: {mean:.6g} ± {std:.3g}")
