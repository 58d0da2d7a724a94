"""Entry points of the benchmarks. Run them from the repository: `python -m benchmarks.ctta`."""
