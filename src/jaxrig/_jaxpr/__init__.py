"""Tracing users' functions, and reading and rewriting their jaxprs.

`tracing` makes a jaxpr and caches it until `reachability` finds that something which the function
reads has changed. `constants` detaches the jaxpr from the user's arrays, and `untraceable` and
`source` explain a failure. `caught_errors` refuses a trace that an `except` clause has made wrong.

`traversal` holds the interpreter and the rewriter on which the passes are built. `cost` estimates a
jaxpr's work, `poisson` rewrites its Poisson draws, and `reevaluation` runs it at reduced precision.
`fingerprint` compares jaxprs within a process, while `digest` and `callbacks` compare them between
processes.
"""
