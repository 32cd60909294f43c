"""Which devices compute, and how arrays are placed on them."""

import ctypes
import functools
import platform
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedjax_dp import files
from fedjax_dp.errors import InputError

AXIS = "devices"


def select_devices(backend: str = "auto", count: int = 0) -> list[Any]:
    """The first `count` devices (0: all) of "cpu", "gpu", "tpu", or JAX's default backend."""
    _keep_freed_memory()
    try:
        devices = jax.local_devices(backend=None if backend == "auto" else backend)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"engine.backend={backend}: JAX finds no such device ({error}). Install JAX for that "
            "accelerator, or set engine.backend=auto and unset JAX_PLATFORMS."
        ) from error
    if count > len(devices):
        raise InputError(f"engine.num_devices is {count}, but there are only {len(devices)}.")
    return list(devices[: count or None])


def replicate(tree: Any, devices: list[Any]) -> Any:
    """One copy on each device, placed as `pmap` wants an argument with `in_axes=None`."""
    return jax.device_put(tree, _sharding(tuple(devices)))


def shard(tree: Any, devices: list[Any]) -> Any:
    """Slice i of every array's leading axis on device i."""
    return jax.device_put(tree, _sharding(tuple(devices), AXIS))


def send(tree: Any, devices: list[Any]) -> Any:
    """`shard` ahead of the call that needs it. On a CPU, that would only add a copy."""
    return tree if devices[0].platform == "cpu" else shard(tree, devices)


def cache_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has given it a folder."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@functools.cache
def _sharding(devices: tuple[Any, ...], *axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(*axes))


@functools.cache
def _keep_freed_memory() -> None:
    """Has glibc reuse large buffers rather than return them to the kernel.

    XLA's CPU runtime allocates its scratch space anew for each call. By default each such buffer
    is a fresh mapping whose pages all fault again, which can take as long as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
