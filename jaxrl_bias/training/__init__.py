"""The training loop, its metrics, and `train`."""
