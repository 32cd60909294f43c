"""The devices, and all that differs between a CPU, a GPU and a TPU."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np
import psutil
import threadpoolctl
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fedjax_dp import arrays, files
from fedjax_dp.config.schema import EngineConfig
from fedjax_dp.engine import hosts
from fedjax_dp.engine.packing import Limits
from fedjax_dp.errors import InputError, log

T = TypeVar("T")

AXIS = "devices"
_MOST_CPU_DEVICES = 8  # Each holds sums of its own, and all meet in every round.
_CPU_INFO = Path("/proc/cpuinfo")
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class _BlockSize(NamedTuple):
    """The most that is worth computing at once, in each measure, and a block's fixed cost."""

    feature_rows: int
    pixels: int
    images: int
    lane_parameters: int
    activation_bytes: int
    overhead_in_feature_rows: int


# For one core, a larger block only falls out of its caches. An H100 is busy with 64 images at
# 224 px, and a wider batch waits half empty for a cohort's longest user.
_CPU = _BlockSize(2048, 4 * 224**2, 64, 2**24, 192 * 2**20, 7)
_ACCELERATOR = _BlockSize(32_768, 64 * 224**2, 2048, 2**28, 2**40, 8192)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """This process's devices, all of one kind."""

    devices: tuple[jax.Device, ...]

    @property
    def is_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def has_bfloat16_units(self) -> bool:
        """Whether bfloat16 products beat float32's.

        On a CPU that takes AMX or AVX-512 BF16, and on an NVIDIA card Ampere or later: not a T4.
        """
        if self.is_cpu:
            flags = _CPU_INFO.read_text() if _CPU_INFO.exists() else ""
            return "amx_bf16" in flags or "avx512_bf16" in flags
        capability = getattr(self.devices[0], "compute_capability", "")
        return not re.fullmatch(r"[0-7]\.\d", capability)

    @property
    def capacity(self) -> int:
        """The bytes that each device may use.

        What is free at the moment would let other programs change a run's rounding.
        """
        if stats := self.devices[0].memory_stats():
            return int(stats["bytes_limit"])
        return self.host_capacity

    @property
    def host_capacity(self) -> int:
        """Each device's share of the host's memory."""
        return _host_memory() // len(self.devices)

    @property
    def row_cache_bytes(self) -> int:
        """The room for examples on each device. A CPU reads them where they are."""
        return 0 if self.is_cpu else self.capacity // 4

    def peak_bytes(self) -> int:
        """Of an accelerator's memory, or of this process's resident memory."""
        if stats := self.devices[0].memory_stats():
            return int(stats["peak_bytes_in_use"])
        if sys.platform == "linux":  # getrusage would include the parent's peak.
            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        return int(psutil.Process().memory_info().rss)

    def useful_limits(self, row: tuple[int, ...], trainable: int, example_bytes: int = 0) -> Limits:
        """What keeps a device busy, for inputs of the shape `row` and so many trained numbers."""
        most = _CPU if self.is_cpu else _ACCELERATOR
        rows = most.feature_rows if len(row) == 1 else min(most.images, most.pixels // row[0] ** 2)
        cached = max(1, most.activation_bytes // max(1, example_bytes))
        rows = max(1, min(rows, 1 << (cached.bit_length() - 1)))
        overhead = most.overhead_in_feature_rows if len(row) == 1 else rows
        return Limits(most.lane_parameters // max(1, trainable), rows, overhead)

    def replicate(self, tree: T) -> T:
        """Puts arrays on each device, as `pmap` wants an argument with `in_axes=None`.

        A CPU's devices all read one copy, if that is aligned.
        """
        tree = jax.tree.map(arrays.aligned, tree) if self.is_cpu else tree
        return jax.device_put(tree, _sharding(self.devices))

    def shard(self, tree: T) -> T:
        """Slice i of every array's leading axis on device i."""
        return jax.device_put(tree, _sharding(self.devices, AXIS))

    def send(self, tree: T) -> T:
        """`shard` ahead of the call that needs it. On a CPU, that would only add a copy."""
        return tree if self.is_cpu else self.shard(tree)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Keeps LAPACK to one thread, since each of a CPU's devices calls it on a core of its own.

    Its threads spin while they wait. On a busy machine, that made an `eigh` 15 times as slow.
    """
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


def start(engine: EngineConfig, on_images: bool = False) -> Hardware:
    """Joins any other processes, finds the devices, and turns on the compilation cache.

    `on_images` says whether a backbone will compute in the rounds, and not only before them.
    """
    hosts.connect(engine.coordinator, engine.num_processes, engine.process_id)
    loop_on_the_gpu()
    _one_cpu_device_a_core(fills_cores=not engine.num_devices)
    hardware = find(engine.backend, engine.num_devices, on_images)
    hosts.require_equal_devices(hardware.devices)
    if engine.compilation_cache and not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    names = ", ".join(map(str, hardware.devices))
    log.info("Backend %s, devices: %s.", hardware.devices[0].platform, names)
    return hardware


def find(backend: str = "auto", count: int = 0, on_images: bool = False) -> Hardware:
    """The first `count` devices (0: all) of "cpu", "gpu", "tpu", or JAX's default backend."""
    may_be_accelerated = shutil.which("nvidia-smi") or importlib.util.find_spec("libtpu")
    if "cpu" in (backend, jax.config.values["jax_platforms"]) or not may_be_accelerated:
        _keep_freed_memory(arenas=1 if on_images else 0)  # Before XLA starts its threads.
    try:
        devices = jax.local_devices(backend=None if backend == "auto" else backend)
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"engine.backend={backend}: JAX finds no such device ({error}). Install JAX for that "
            "accelerator, or set engine.backend=auto and unset JAX_PLATFORMS."
        ) from error
    if count > len(devices):
        raise InputError(f"engine.num_devices is {count}, but there are only {len(devices)}.")
    return Hardware(tuple(devices[: count or None]))


def loop_on_the_gpu() -> None:
    """Has XLA put loops into CUDA graphs, unless the user has chosen, or JAX is running already.

    Otherwise the host decides on every turn of a loop, which takes half of a head's time.
    """
    if shutil.which("nvidia-smi"):
        hosts.default_xla_flag("xla_gpu_enable_command_buffer", "+WHILE,+CONDITIONAL")


def _one_cpu_device_a_core(fills_cores: bool) -> None:
    """Has JAX divide the CPU into devices, unless the user has, or JAX is running already.

    XLA spreads only large operations over the cores, and most of a block's are small.
    """
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if chosen or jax.config.values["jax_num_cpu_devices"] > 0 or jax.distributed.is_initialized():
        return
    cores = len(psutil.Process().cpu_affinity()) if sys.platform == "linux" else os.cpu_count()
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", min(cores or 1, _MOST_CPU_DEVICES))
        # Every core is then busy, and sharing out a device's loops only moves them between caches.
        if fills_cores and (cores or 1) <= _MOST_CPU_DEVICES:
            hosts.default_xla_flag("xla_disable_hlo_passes", "cpu-parallel-task-assigner")


@functools.cache
def _host_memory() -> int:
    """A container's limit is at the root of the control groups, and a Slurm job's further down."""
    limits, groups = [psutil.virtual_memory().total], {Path()}
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):  # Version 2, and version 1.
                innermost = Path(name.lstrip("/"))
                groups |= {innermost, *innermost.parents}
    for group in groups:
        for path in (group / "memory.max", "memory" / group / "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((_CGROUPS / path).read_text()))
    return min(limits)


@functools.cache
def _sharding(devices: tuple[jax.Device, ...], *axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (AXIS,)), PartitionSpec(*axes))


def _keep_freed_memory(arenas: int) -> None:
    """Has glibc reuse large buffers rather than return them to the kernel.

    XLA's CPU runtime allocates its scratch space anew for each call. By default each such buffer
    is a fresh mapping whose pages all fault again, which can take as long as the arithmetic.
    Only glibc's first arena keeps buffers of over 64 MB, as images need. But a head's many small
    allocations wait for each other where devices share an arena, so it passes 0, which leaves
    their number to glibc. The first choice in a process stays.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max, arena_max = -1, -2, -4, -8  # From malloc.h.
        # The other arenas grow by heaps of 64 MB, and keep an empty one only under such a pad.
        options = {trim_threshold: 2**31 - 1, top_pad: 2**26, mmap_max: 0, arena_max: arenas}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
