"""Print JAX's backend. A process of its own, so that the driver holds no GPU memory."""

import jax

print(jax.default_backend())
