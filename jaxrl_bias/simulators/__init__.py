"""Simulators that run on the host. Workers import this package, so it must not need JAX."""
