"""Saves a map's finished results in a folder, and resumes from them.

`chunks` reads and writes the files of results, and `locks` keeps other runs out. `checkpoint`
decides whether a folder belongs to this job, from the job's `digests` and from `spot_checks` that
recompute saved items. `revisions` and `version_0_2` recognise what earlier releases saved.
docs/formats.md gives the format.
"""
