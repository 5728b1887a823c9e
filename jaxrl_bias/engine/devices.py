"""The devices and hosts at hand, and the little that hosts must agree on."""

from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

T = TypeVar("T")

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_leader() -> bool:
    """Whether this is the process that writes."""
    return jax.process_index() == 0


def describe() -> str:
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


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


def fetch(tree: T) -> T:
    """Sharded arrays, whole, on every host."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def place(tree: T, sharding: Any) -> T:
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
