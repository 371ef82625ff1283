"""What is to be minimised, with its derivatives, as pytrees that the solver takes.

`problem` has the base class and the solver's loop. A `regression` uses the expected information as
its curvature, while an `objective` and a `custom_regression` use the Hessian, through `newton`.
Each gets its `derivatives` when it is built. On the host, `black_boxes` and `blocks` replace the
way in which a problem is evaluated. A `batch` holds many problems of one shape, and `groups` holds
the batches of a long table. `overruns` and `bad_starts` explain mistakes in a user's function.
"""
