"""Reachability analysis of Python callables, to notice when anything that one reads has changed.

`walk` traverses the graph of objects that a callable can reach, and lists the leaves. It asks
`bytecode` which names a function reads, `ownership` whose code is worth entering, and
`introspection` how Python's objects hold their state. `changes` makes cache keys from the leaves.
"""
