"""Decides how a parallel call runs.

`dispatch` makes the `Plan`, which `plan` defines. It asks `lowerings` how a device should compute a
batch and `sizes` how large batches and chunks should be, and then shrinks those to the bound that
`memory` gives.
"""
