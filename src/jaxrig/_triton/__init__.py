"""Launching, interpreting and compiling Triton kernels. No other package imports Triton.

`launches` and `gpus` do without it too, so it is imported only when a kernel is first launched.
"""
