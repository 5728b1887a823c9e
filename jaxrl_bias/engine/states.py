"""Runs' states as files, for checkpoints and for longer runs.

A file holds one group's runs on one host: a line of JSON, and then each array's bytes with a row
for each run. Arrays move in small pieces, so a replay is never in memory twice.
"""

import functools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_bias.experiment.seeds import Seeds
from jaxrl_bias.results.directory import atomically
from jaxrl_bias.training.schedule import Schedule

PIECE_BYTES = 2**25

RunSet = tuple[str, Seeds]  # a configuration's fingerprint, and some of its seeds
Piece = tuple[slice, ...]


class StateFile(NamedTuple):
    path: Path
    schedule: Schedule
    run_sets: list[RunSet]
    width: int  # the rows of each block
    arrays: list[tuple[int, list[int]]]  # where each begins in the file, and its shape

    @classmethod
    def open(cls, path: Path) -> "StateFile":
        with path.open("rb") as file:
            line = file.readline()
        (unit, length, times, evaluated), run_sets, width, offsets, shapes = json.loads(line)
        if len(line) + offsets[-1] != path.stat().st_size:
            raise ValueError(f"{path} is cut short")
        return cls(
            path,
            Schedule(unit, length, tuple(times), tuple(evaluated)),
            [(fingerprint, Seeds.stored(seeds)) for fingerprint, seeds in run_sets],
            width,
            [(len(line) + offset, shape) for offset, shape in zip(offsets, shapes, strict=False)],
        )

    def read(self, leaf: int, dtype: Any, rows: np.ndarray, within: Piece) -> np.ndarray:
        offset, shape = self.arrays[leaf]
        stored: Any = np.memmap(self.path, dtype, "r", offset, tuple(shape))
        return stored[rows, *within]


def open_readable(paths: Iterable[Path]) -> list[StateFile]:
    """Those of the files that are whole. The runs of any other can be trained again."""
    files = []
    for path in paths:
        with suppress(ValueError, FileNotFoundError):
            files.append(StateFile.open(path))
    return files


def save(path: Path, states: Any, run_sets: Sequence[RunSet], schedule: Schedule) -> None:
    """Write this host's share of `states` [blocks, width, ...], a block for each run set."""
    leaves = [_shards(_as_numbers(leaf)) for leaf in jax.tree.leaves(states)]
    blocks, width = sum(len(data) for _, data in leaves[0]), leaves[0][0][1].shape[1]
    own = [i for first, data in leaves[0] for i in range(first, first + len(data))]
    names = [(run_sets[i][0], str(run_sets[i][1])) if i < len(run_sets) else ("", "") for i in own]
    offsets = np.cumsum([0, *(sum(data.nbytes for _, data in shards) for shards in leaves)])
    shapes = [(blocks * width, *shards[0][1].shape[2:]) for shards in leaves]
    header = schedule, names, width, offsets.tolist(), shapes
    with atomically(path) as file:
        file.write(json.dumps(header).encode() + b"\n")
        for data in (data for shards in leaves for _, data in shards):
            for piece in _pieces(data.shape, data.dtype):
                part = data if data.nbytes <= PIECE_BYTES else _take(data, *_corner(piece))
                file.write(np.ascontiguousarray(part).view(np.uint8).data)


def load(files: Sequence[StateFile], run_sets: Sequence[RunSet], shapes: Any) -> Any:
    """The states of these blocks, from wherever the `files` hold each run, on the devices.

    An array that was stored with fewer rows is filled up with zeros.
    """
    leaves, structure = jax.tree.flatten(shapes)
    places = _locate(files, run_sets, leaves[0].shape[:2])

    def read(leaf: int, dtype: Any, piece: Piece) -> np.ndarray:
        values = np.zeros(_corner(piece)[1], dtype)
        numbers, rows = places[:, *piece[:2]]
        for number in np.unique(numbers[numbers >= 0]):
            found = files[number].read(leaf, dtype, rows[numbers == number], piece[2:])
            values[numbers == number, *map(slice, found.shape[1:])] = found
        return values

    arrays = [_assemble(like, functools.partial(read, i)) for i, like in enumerate(leaves)]
    return jax.tree.unflatten(structure, arrays)


def _locate(files: Sequence[StateFile], run_sets: Sequence[RunSet], shape: Any) -> np.ndarray:
    """[2, blocks, width]: each run's file and row. Padding repeats a run, or has the file -1."""
    stored: dict[str, list[tuple[int, int, Seeds]]] = {}
    for number, file in enumerate(files):
        for block, (fingerprint, seeds) in enumerate(file.run_sets):
            stored.setdefault(fingerprint, []).append((number, block * file.width, seeds))
    places = np.full((2, *shape), -1)
    for block, (fingerprint, seeds) in enumerate(run_sets):
        for number, first_row, held in stored[fingerprint]:
            wanted, rows = held.locate(seeds.array())
            places[0, block, wanted], places[1, block, wanted] = number, first_row + rows
    return np.where(places[0] < 0, places[:, :1, :1], places)


def _assemble(like: Any, read: Any) -> Array:
    """A sharded array, of which `read(dtype, piece)` gives any piece."""
    numbers = jax.eval_shape(_as_numbers, like)
    shape, dtype = like.sharding.shard_shape(numbers.shape), numbers.dtype
    shards = []
    for device, index in like.sharding.addressable_devices_indices_map(numbers.shape).items():
        first, shard = index[0].start or 0, None
        for blocks, *rest in _pieces(shape, dtype):
            values = read(dtype, (slice(first + blocks.start, first + blocks.stop), *rest))
            if values.shape == shape:
                shard = jax.device_put(values, device)
            else:
                shard = _zeros(shape, dtype, device) if shard is None else shard
                shard = _put(shard, values, _corner((blocks, *rest))[0]).block_until_ready()
        shards.append(_zeros(shape, dtype, device) if shard is None else shard)
    array = jax.make_array_from_single_device_arrays(numbers.shape, like.sharding, shards)
    return jax.random.wrap_key_data(array) if _is_key(like) else array


def _zeros(shape: tuple[int, ...], dtype: Any, device: Any) -> Array:
    # With `device` alone, JAX fills the array on the default device and then copies it.
    with jax.default_device(device):
        return jnp.zeros(shape, dtype, device=device)


def _pieces(shape: tuple[int, ...], dtype: Any) -> Iterator[Piece]:
    """An array in the order of its bytes, at most `PIECE_BYTES` at a time."""
    if not math.prod(shape):
        return
    sizes = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    axis = next(axis for axis, size in enumerate(sizes) if size <= PIECE_BYTES)
    step, whole = PIECE_BYTES // sizes[axis], [slice(0, size) for size in shape[axis + 1 :]]
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            along = slice(start, min(start + step, shape[axis]))
            yield *(slice(i, i + 1) for i in outer), along, *whole


def _corner(piece: Piece) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where a piece begins, and its shape."""
    return tuple(s.start for s in piece), tuple(s.stop - s.start for s in piece)


def _shards(array: Array) -> list[tuple[int, Array]]:
    """This host's, each after the number of its first block."""
    shards = ((shard.index[0].start or 0, shard.data) for shard in array.addressable_shards)
    return sorted(shards, key=lambda shard: shard[0])


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _as_numbers(array: Array) -> Array:
    return jax.random.key_data(array) if _is_key(array) else array


_take = jax.jit(jax.lax.dynamic_slice, static_argnums=2)
_put = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)
