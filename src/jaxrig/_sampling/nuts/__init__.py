"""jaxrig's own No-U-Turn Sampler, which is the default.

`trajectories` is the loop of leapfrog steps, and `density` the model as that loop sees it.
`executors` compiles and runs the two. All else is NumPy on the host, between segments: `starts`
begins the chains, `warmup` gives them each new `metric`, and `sampler` ties these together.
"""
