"""Scripts that measure speed, memory and learning. Run each with `python -m benchmarks.NAME`."""
