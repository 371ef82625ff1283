"""jaxrig's own settings that change a trace. In `jit`'s cache key, they reach jitted functions."""

import jax

CONTEXTS = {
    name: jax.make_user_context() for name in ("deterministic", "compiler_tuning", "kernels")
}
