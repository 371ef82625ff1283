"""The problems that the benchmarks time."""
