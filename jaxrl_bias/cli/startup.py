"""Process-wide settings that only the command line may make, before JAX starts."""

import atexit
import gc
import logging
import os
import re
import signal
import sys
from typing import Any

import platformdirs

from jaxrl_bias.core.cores import has_chosen_devices, usable_cores
from jaxrl_bias.core.errors import UserError

# A loop that reads less than this many bytes a turn becomes one kernel, which makes a single run
# five times as fast. Only a flag can set it, and an unknown flag is fatal, hence the version.
_EXTRA_OPTIONS, _ONE_KERNEL = (
    "--xla_backend_extra_options",
    "xla_cpu_small_while_loop_byte_threshold=65536",
)
_NEWEST_TRIED = (0, 11, 2)  # of jaxlib


def start_process() -> None:
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    atexit.register(gc.freeze)  # or Python would search them all for garbage as it exits
    stdout: Any = sys.stdout
    stdout.reconfigure(errors="backslashreplace")  # a terminal that lacks a character is no error
    log = logging.getLogger("jaxrl_bias")
    log.addHandler(logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    log.propagate = False


def start_jax(distributed: bool = False) -> None:
    """One CPU device for each core, and a compilation cache. The environment has the last word."""
    from importlib import metadata  # which --help can do without

    defaults = {
        "JAX_COMPILATION_CACHE_DIR": str(platformdirs.user_cache_path("jaxrl_bias") / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_ENABLE_PREEMPTION_SERVICE": "false",  # it would swallow SIGTERM
    }
    flags = os.environ.get("XLA_FLAGS", "")
    jaxlib = tuple(map(int, re.findall(r"\d+", metadata.version("jaxlib"))))
    # A user who chose the devices gets JAX as they set it up, and so the same bits as from Python.
    if not has_chosen_devices():
        defaults["JAX_NUM_CPU_DEVICES"] = str(usable_cores())
        if _EXTRA_OPTIONS not in flags and jaxlib <= _NEWEST_TRIED:
            os.environ["XLA_FLAGS"] = f"{flags} {_EXTRA_OPTIONS}={_ONE_KERNEL}".strip()
    os.environ.update(defaults | dict(os.environ))
    # Python would hold Ctrl-C back until a compilation ends. Writes are atomic, so dying is safe;
    # while it trains, the engine takes the signal and saves first.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if distributed:
        _join_hosts()


def _join_hosts() -> None:
    import jax

    by_hand: dict[str, Any] = {
        argument: int(os.environ[name])
        for argument, name in (
            ("num_processes", "JAX_NUM_PROCESSES"),
            ("process_id", "JAX_PROCESS_ID"),
        )
        if name in os.environ
    }
    try:
        jax.distributed.initialize(
            **by_hand, cluster_detection_method="deactivate" if by_hand else None
        )
    except ValueError as error:
        raise UserError(
            f"--distributed: {error} Run under SLURM, or set JAX_COORDINATOR_ADDRESS, "
            "JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        ) from error
