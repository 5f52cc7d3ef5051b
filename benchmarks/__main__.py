"""Run every function ``bench_*`` of this package whose ``module.name`` starts with one of the arguments."""

import importlib
import pkgutil
import sys

import benchmarks


def main() -> None:
    wanted = tuple(sys.argv[1:]) or ("",)
    for found in pkgutil.iter_modules(benchmarks.__path__):
        if found.name.startswith("_") or not any(found.name.startswith(name.split(".")[0]) for name in wanted):
            continue
        for name, function in vars(importlib.import_module(f"benchmarks.{found.name}")).items():
            label = f"{found.name}.{name.removeprefix('bench_')}"
            if name.startswith("bench_") and label.startswith(wanted):
                print(f"\n## {label}: {function.__doc__}", flush=True)
                function()


if __name__ == "__main__":
    main()
