"""Joining a cluster of processes.

`membership` connects to the coordinator, with what `launchers` reads from SLURM or Open MPI.
`sharing` then divides each machine's cores and GPUs among its processes.
"""
