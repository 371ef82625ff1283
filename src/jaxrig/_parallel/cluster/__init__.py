"""Runs one call on several processes.

`agreement` checks that all are making the same call. `division` gives each its share of a map's
items, and gathers the results. A sum is instead one computation over all their devices, in
`traced/`.
"""
