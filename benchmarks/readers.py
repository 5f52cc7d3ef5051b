"""What ``open_points`` adds to the library that parses each format."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet

import dmapdist
from benchmarks.harness import report, timed


def bench_tables() -> None:
    """Seconds to open 1,000,000 rows of four numbers, on one core."""
    pyarrow.set_cpu_count(1)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(10**6, 4)).round(6), columns=list("abcd"))
    libraries = {
        "table.csv": pyarrow.csv.read_csv,
        "table.parquet": pyarrow.parquet.read_table,
        "COLVAR": np.loadtxt,
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pyarrow.csv.write_csv(pyarrow.table(frame), folder / "table.csv")
        frame.to_parquet(folder / "table.parquet")
        np.savetxt(folder / "COLVAR", frame, "%.6f", header="! FIELDS a b c d", comments="#")
        for file, library in libraries.items():
            ours, theirs = (timed(partial(read, folder / file), 3)[0] for read in (dmapdist.open_points, library))
            report(file=file, open_points=ours, library=theirs, ratio=ours / theirs)
