"""Running on a ``distributed`` cluster: Dask tasks for passes over the data, and a crew for the solvers."""
