"""The cache on disk, which has a size cap and never makes a run fail.

`setting` applies `cache_dir` by giving JAX a store built on `files`, in the folder that
`compile_cache` prepares. `records` keeps tuning results in the same folder.
"""
