"""The ways to apply the kernel, as Dask tasks over partitions."""
