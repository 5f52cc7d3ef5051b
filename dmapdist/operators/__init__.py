"""The ways to apply a kernel, as tasks over partitions."""
