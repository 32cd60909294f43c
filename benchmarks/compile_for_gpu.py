"""Compiles the engine's real calls for an H100 on a machine with no GPU, and bounds their speed.

    pip install ".[gpu-compiler]"
    python benchmarks/compile_for_gpu.py [WORK ...] [--dtype float32] [--memory_gb 16] [--json]

Bytes moved are the operands and results of every kernel, as if the card had no cache, and with the
body of a loop counted once. The bound is the card's bandwidth divided by them: it is no timing.
Autotuning, Triton's products and cuDNN's attention need a real card, so they are off.
The weights are random and the data is synthetic.
"""

import argparse
import json
import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}  # Before JAX loads.

import jax
import numpy as np
from accelerator import random_variables
from jax.experimental import topologies
from tabulate import tabulate
from workloads import Workload, flair_sizes, settings, write_data

import fedjax_dp
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.models import resnet, transformer, vit
from fedjax_dp.models.backbone import variable_shapes

SIDE = 224
BANDWIDTH = 3.35e12  # Bytes a second, of the H100 SXM5.
JAX_SHARE = 0.75  # Of a card's memory, by default.
_KIB = 1024
CARD = f"""
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100"
    runtime_version {{ major: 12 minor: 9 }}
    dnn_version_info {{ major: 9 minor: 10 }}
    gpu_device_info {{
        cuda_compute_capability {{ major: 9 minor: 0 }}
        core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        device_memory_size: {80 * 2**30}  memory_bandwidth: {BANDWIDTH:.0f}
        l2_cache_size: {50 * 2**20}
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        registers_per_block_limit: {64 * _KIB}  registers_per_core_limit: {64 * _KIB}
        shared_memory_per_block: {48 * _KIB}  shared_memory_per_block_optin: {227 * _KIB}
        shared_memory_per_core: {228 * _KIB}
        block_dim_limit_x: {2**31 - 1}  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    }}
"""
OFFLINE: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

_IMAGES = Workload(np.full(64, 8), 64, 2, 16, 1, SIDE, 17, True, "custom", "film")
WORK: dict[str, tuple[Any, Workload]] = {
    "head": (None, Workload(flair_sizes(4000), 500, 2, 16, 1, 768, 17, True)),
    "resnet18_film": (resnet.ResNet(), _IMAGES),
    "resnet18_all": (resnet.ResNet(), _IMAGES._replace(tune="all")),
    "vit_b16_film": (transformer.VisionTransformer(vit.VIT_B16), _IMAGES),
    "extraction": (transformer.VisionTransformer(vit.DINOV2_S), _IMAGES._replace(tune="head")),
}


class Call(NamedTuple):
    """A function of one device's arrays, and arguments for it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class _Reached(BaseException):
    """Carries a `Call` out of the run, past its handlers of errors."""


def random_backbone(module: Any) -> fedjax_dp.Backbone:
    variables = random_variables(Path(), None, variable_shapes(module, SIDE))
    return fedjax_dp.Backbone(module, variables, r"(.*/)?(bn[12]|norm[12]?)/(scale|bias)")


def first_call(name: str, dtype: str, memory_gb: float) -> Call:
    """Starts a run as if on a GPU, and stops it at its first `pmap` call."""

    def pmap(function: Any, axis: str, in_axes: Any = 0, **options: Any) -> Any:
        def stop(*arguments: Any) -> None:
            static = len(options.get("static_broadcasted_argnums", ()))  # These come first.
            bound = jax.tree_util.Partial(function, *arguments[:static])
            mapped = jax.vmap(bound, in_axes[static:], axis_name=axis)
            raise _Reached(Call(mapped, arguments[static:]))

        return stop

    module, work = WORK[name]
    capacity = int(JAX_SHARE * memory_gb * 2**30)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, FEDJAX_DP_CACHE=scratch),
        mock.patch.multiple(Hardware, is_cpu=False, capacity=capacity, row_cache_bytes=0),
        mock.patch.object(jax, "pmap", pmap),
    ):
        write_data(work, data := Path(scratch, "data.npz"))
        config = settings(work, data) | {"engine.compilation_cache": False, "engine.num_devices": 1}
        config["seed"] = 0
        if module:
            config["model.dtype"] = dtype
        backbone = module and random_backbone(module)
        try:
            fedjax_dp.train(config, Path(scratch, "run"), backbone=backbone)
        except _Reached as reached:
            return reached.args[0]
    raise RuntimeError(f"{name} never called jax.pmap.")


def kernel_bytes(program: str) -> list[int]:
    """Lists the bytes that each kernel of an optimised HLO program reads and writes."""
    sizes: dict[str, int] = {}
    moved = []
    for line in program.splitlines():
        if found := re.match(r"\s+(?:ROOT )?(%\S+) = (.+?) ([a-z-]+)\((.*?)\)(?:,|$)", line):
            name, result, operation, operands = found.groups()
            sizes[name] = _bytes(result)
            if operation == "custom-call":  # Its last result is a library's scratch space.
                sizes[name] = _bytes(re.sub(r"[su]8\[\d+\]\S*\)$", "", result))
            if operation in ("fusion", "custom-call"):
                moved.append(sizes[name] + sum(sizes[o] for o in re.findall(r"%[\w.-]+", operands)))
    return moved


def _bytes(shapes: str) -> int:
    """Adds up arrays that are written as in "(bf16[8,197]{1,0}, pred[8]{0})"."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * _elements(lengths) for bits, lengths in arrays)


def _elements(lengths: str) -> int:
    return math.prod(map(int, re.findall(r"\d+", lengths)))


def measure(name: str, call: Call) -> dict[str, Any]:
    """Compiles a call for the card, and returns its row."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=CARD, topology="1x1x1")
    on_card = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.numpy.result_type(x), sharding=on_card),
        call.arguments,
    )
    lowered = jax.jit(call.function).lower(*shapes)
    compiled: Any = lowered.compile(OFFLINE)
    moved, memory = kernel_bytes(compiled.as_text()), compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    row = {
        "work": name,
        "kernels": len(moved),
        "peak_megabytes": held / 1e6,
        "megabytes_moved": sum(moved) / 1e6,
        "most_calls_per_second": BANDWIDTH / sum(moved),
    }
    if batches := re.findall(rf"tensor<([\dx]*?){SIDE}x{SIDE}x3xf32>", lowered.as_text()):
        images = max(map(_elements, batches))
        row |= {
            "images": images,
            "megabytes_per_image": sum(moved) / images / 1e6,
            "most_images_per_second": images * BANDWIDTH / sum(moved),
        }
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", help=f"of {', '.join(WORK)}; default: all")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--memory_gb", type=float, default=80, help="what blocks are sized for")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.work) - set(WORK):
        parser.error(f"unknown work: {', '.join(unknown)}")
    rows = [
        measure(name, first_call(name, options.dtype, options.memory_gb))
        for name in options.work or WORK
    ]
    if options.json:
        print(json.dumps(rows, indent=2))
    else:
        print(tabulate(rows, "keys", "github", floatfmt=",.0f"))


if __name__ == "__main__":
    main()
