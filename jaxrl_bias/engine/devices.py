"""The devices and hosts at hand, and the little that hosts must agree on."""

import functools
import pkgutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from jaxrl_bias.core.cores import has_chosen_devices, usable_cores

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CPU_OPTIONS = {
    # By default XLA hands small reductions to a library whose calls cost more than our steps do.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # Level 3 unrolls the gathers of a step, and is slower both to compile and to run.
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def all_devices() -> list[Any]:
    """Those of every host. On a CPU there is one for each core, unless the user chose a number.

    With one device, XLA would pass the small kernels of a step between threads, at a third of the
    speed. The devices are a client's of our own, so the user's JAX stays as it is.
    """
    is_chosen = has_chosen_devices() or jax.config.values["jax_num_cpu_devices"] > 0
    if not on_cpu() or is_chosen or jax.process_count() > 1:
        return jax.devices()
    return _cpu_devices(usable_cores())


@functools.cache
def _cpu_devices(count: int) -> list[Any]:
    try:
        return pkgutil.resolve_name("jaxlib.xla_client:make_cpu_client")(
            num_devices=count
        ).devices()
    except (ImportError, AttributeError, TypeError):  # jaxlib does not promise to keep it
        return jax.devices()


def count() -> int:
    return len(all_devices())


def is_leader() -> bool:
    """Whether this is the process that writes."""
    return jax.process_index() == 0


def describe() -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{count()} x {jax.devices()[0].device_kind}{hosts}"


def free_memory() -> int:
    """The free bytes of each accelerator, or of all of a host's CPU devices."""
    stats = jax.local_devices()[0].memory_stats()
    if on_cpu() or not stats:
        return free_host_memory()
    return int(min(gather(stats["bytes_limit"] - stats["bytes_in_use"])))


def gather(number: float) -> list[float]:
    """Each host's number, the leader's first."""
    if jax.process_count() == 1:
        return [number]
    # As raw bytes, because JAX would round a float64.
    gathered = multihost_utils.process_allgather(np.array([number], np.float64).view(np.uint8))
    return np.ascontiguousarray(gathered).view(np.float64).ravel().tolist()


def barrier() -> None:
    """Wait until every host has come this far."""
    gather(0)


def fetch[T](tree: T) -> T:
    """Sharded arrays, whole, on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def fetch_part(array: Any, *sizes: int) -> np.ndarray:
    """The first so many along each axis. Little more than that leaves an accelerator."""
    if not on_cpu():  # each shape of slice is compiled, so there are only powers of two
        array = array[tuple(slice(1 << (size - 1).bit_length()) for size in sizes)]
    return fetch(array)[tuple(map(slice, sizes))]


def place[T](tree: T, sharding: Any) -> T:
    """Host arrays that every host has alike, on the devices."""
    if jax.process_count() == 1:
        return jax.device_put(tree, sharding)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def free_host_memory() -> int:
    """What every host has free, within any cap from a container or a cluster's scheduler."""
    free = [psutil.virtual_memory().available]
    memberships = Path("/proc/self/cgroup")
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents):
            folder = _CGROUP_ROOT / controller / group.relative_to("/")
            for file in (folder / "memory.max", folder / "memory.limit_in_bytes"):
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    free.append(int(limit) - psutil.Process().memory_info().rss)
    return int(min(gather(min(free))))


def compiler_options(on: Any) -> dict[str, Any] | None:
    """For a program on these devices."""
    if on[0].platform != "cpu":
        return None
    # With a device on every core, a matmul's own threads would only get in each other's way.
    threads = len(on) // jax.process_count() < usable_cores()
    return _accepted(*_CPU_OPTIONS.items(), ("xla_cpu_multi_thread_eigen", threads))


@functools.cache
def _accepted(*options: tuple[str, Any]) -> dict[str, Any]:
    """Those that this XLA knows. They only change speed, but one that it has renamed is fatal."""
    try:
        jax.jit(lambda: None).lower().compile(dict(options))
    except (jax.errors.JaxRuntimeError, ValueError, TypeError):
        singles = [_accepted(option) for option in options] if len(options) > 1 else []
        return {name: value for single in singles for name, value in single.items()}
    return dict(options)
