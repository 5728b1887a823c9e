"""The cores of this process. It needs no JAX, so it can be asked before JAX starts."""

import os
import sys


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def has_chosen_devices() -> bool:
    """Whether the environment already says how many CPU devices JAX is to have."""
    return "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.environ.get("XLA_FLAGS", "")
