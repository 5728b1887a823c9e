"""Print JAX's devices. A process of its own, so that the driver holds no GPU memory."""

import json

import jax

from jaxrl_bias.engine import devices

print(json.dumps({"backend": jax.default_backend(), "devices": devices.describe()}))
