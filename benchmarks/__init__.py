"""Side-by-side timings. Run ``python -m benchmarks`` for all of them, or name some."""
