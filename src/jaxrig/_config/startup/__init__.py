"""The settings that are fixed when JAX starts.

`platforms` chooses and starts the platform, and `resources` sets the cores, CPU devices and GPU
memory. Before either is applied, `restart` stops a running JAX whose values differ.
"""
