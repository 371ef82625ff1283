"""Runs a job whose values are concrete, driving the devices from Python.

`direct` runs a short job as one call. `stream` runs any other in chunks: `schedule` hands them to
workers, which are XLA executables in `workers` or native kernels in `native`, and `buffers` holds
the items and the results. `stream` also reports `progress`, and saves results in `checkpoints/`.
"""
