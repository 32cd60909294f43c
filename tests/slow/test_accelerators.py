"""The round lowers for GPUs and TPUs. That needs no device, and says nothing of speed."""

import dataclasses
import importlib.util
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import helpers
from fedjax_dp.config.schema import ClientConfig
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.engine import packing
from fedjax_dp.engine import round as rounds
from fedjax_dp.engine.computation import Hyper
from fedjax_dp.engine.executors import resident
from fedjax_dp.engine.executors.base import sum_block
from fedjax_dp.engine.executors.resident import ResidentFeatures
from fedjax_dp.engine.executors.shared import SharedBatches
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.methods import fedopt
from fedjax_dp.models import resnet, transformer, vit
from fedjax_dp.models.backbone import Backbone, unflatten, variable_shapes
from fedjax_dp.run.model import workloads
from fedjax_dp.run.model.network import Network

pytestmark = pytest.mark.slow

MODULES = {
    "resnet18": (resnet.ResNet(), ".*", "float32"),
    "bit_r50": (resnet.BiT(remat=True), resnet.BIT_FILM, "bfloat16"),
    "vit_b16": (transformer.VisionTransformer(vit.VIT_B16, remat=True), Backbone.film, "bfloat16"),
    "dinov2_s": (transformer.VisionTransformer(vit.DINOV2_S), Backbone.film, "float32"),
}


def workload_for(name):
    if name == "none":
        return helpers.head_workload(helpers.client_data([1], 16)), np.zeros(16, np.float32)
    module, trainable, dtype = MODULES[name]
    zeros = {
        path: np.zeros(shape, np.float32) for path, shape in variable_shapes(module, 32).items()
    }
    backbone = Backbone(module, unflatten(zeros))
    steps = Preprocessing(32, backbone.mean, backbone.std, crop=True, flip="both")
    network = Network(name, backbone, "", trainable, steps, dtype, dtype)
    images = np.zeros((1, 8, 8, 3), np.uint8)
    data = dataclasses.replace(helpers.client_data([1]), x=images)
    return workloads.on_images(helpers.dataset_of(data), network), images[0]


@pytest.mark.parametrize("name", ["none", *MODULES])
def test_the_round_lowers_for_tpu_and_cuda(name):
    data, hyper = helpers.client_data([4, 4], 16), Hyper(ClientConfig(epochs=2, batch_size=2))
    plan = helpers.plan_for(data, z=1.0, clip_quantile=0.1)
    work, row = workload_for(name)
    data = dataclasses.replace(data, x=np.zeros((8, *row.shape), row.dtype))
    computation = fedopt.computation(hyper.client, work)
    kind = {"none": ResidentFeatures, "resnet18": VmappedUsers}.get(name, SharedBatches)
    stage = helpers.stage_for(computation, data, plan, devices=2, kind=kind)
    job, executor = rounds.Job([stage], [helpers.member(plan, hyper)], 0), stage.executor
    executor.frozen = executor.frozen_on_devices = work.model.frozen
    draws = rounds.draw_round(job, 0)

    def one_round(frozen, state, settings):
        if kind is ResidentFeatures:
            tables = resident._Tables(data.x, data.y, {4: np.zeros((2, 4, 4), np.float32)})
            packed = executor._pack(stage, data.sizes, np.arange(2), draws)
            inputs = frozen, tables, state, settings, *executor._inputs([packed]), np.int32(1)
            return executor._program(stage.layout, *inputs)
        shapes = executor.shapes(stage, state, settings)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} == {"float32"}
        carried = jax.tree.map(lambda s: jax.numpy.zeros((2, *s.shape), s.dtype), shapes)
        arguments = frozen, inputs_of_a_call, draws.user_key, state, settings
        (sums, _), *_ = executor._add(carried, *arguments)
        return executor._finish(sums, state, settings, draws.noise_keys)

    if kind is not ResidentFeatures:
        inputs_of_a_call = next(executor.calls(data, stage.layout, draws)).inputs
        inputs_of_a_call = inputs_of_a_call._replace(x=data.x[inputs_of_a_call.x])
    state = jax.eval_shape(lambda: rounds.initial_state(job, work.model.params))
    arguments = work.model.frozen, state, rounds.settings_for(job, 0)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    text = jax.export.export(jax.jit(one_round), platforms=("tpu", "cuda"))(*shapes).mlir_module()
    assert "all_reduce" in text
    assert re.search(r"dot_general.*HIGHEST", text)  # The clipped sum.
    assert ("stablehlo.convolution" in text) == (name in ("resnet18", "bit_r50"))
    assert ("xbf16>" in text) == (name in ("bit_r50", "vit_b16"))


def rounded_products(function, *arguments):
    """The operands' shapes of each product that a TPU or a GPU would take at less than float32."""
    text = jax.export.export(jax.jit(function), platforms=("tpu", "cuda"))(*arguments).mlir_module()
    products = re.findall(r"dot_general(.*) : \((.*)\) ->", text)
    assert products
    return [shapes for options, shapes in products if options.count("HIGHEST") < 2]


@pytest.mark.parametrize(
    "changes",
    [{}, {"client.clip_norm": 1}, {"algorithm": "whitened"}, {"algorithm": "closed_form"}],
    ids=str,
)
def test_norms_sums_whitening_and_the_gram_path_are_at_full_precision(changes, head_config):
    setup = helpers.set_up(head_config | {"client.batch_size": 2} | changes)
    job = helpers.job_of(setup)
    draws, rounded = rounds.draw_round(job, 0), []
    for index, stage in enumerate(job.placements):
        computation = stage.executor.computation
        block = packing.gather(stage.users, np.arange(5), 4, 4, 0, 0)

        def one_round(block, state, settings, computation=computation):
            sums = sum_block(computation, {}, block, draws.user_key, state, settings)
            return rounds.finish_round(computation, state, settings, sums, draws.noise_keys)

        state = rounds.initial_state(job, setup.params, index)
        rounded += rounded_products(one_round, block, state, rounds.settings_for(job, index))
    logits, loss = "tensor<5x4x8xf32>, tensor<8x3xf32>", "tensor<5x4xf32>, tensor<5x4xf32>"
    assert set(rounded) <= ({logits, loss} if changes.get("algorithm") == "whitened" else set())


@pytest.mark.parametrize(
    ("work", "most_megabytes"),
    [
        ("head", None),
        ("resnet18_film", 58),
        ("resnet18_all", None),
        pytest.param("vit_b16_film", 560, marks=pytest.mark.thorough),
    ],
)
def test_each_executor_compiles_for_a_gpu(work, most_megabytes):
    if not importlib.util.find_spec("jax_cuda12_plugin"):
        pytest.skip("It needs the extra gpu-compiler.")
    command = [sys.executable, helpers.ROOT / "benchmarks/compile_for_gpu.py", work, "--json"]
    (row,) = json.loads(subprocess.check_output(command, env=os.environ | {"XLA_FLAGS": ""}))
    assert row["work"] == work
    assert row["kernels"] > 10
    assert row["peak_megabytes"] < 60_000  # JAX's share of the card.
    if most_megabytes:  # The compiler's count of bytes, which no machine's speed changes.
        assert most_megabytes / 2 < row["megabytes_per_image"] <= most_megabytes


@pytest.mark.thorough
def test_the_accelerator_benchmark_needs_no_network():
    names = ["head_cifar", "film_32", "extract"]
    command = [sys.executable, helpers.ROOT / "benchmarks/accelerator.py", *names]
    offline = os.environ | {"XLA_FLAGS": helpers.XLA_FLAGS, "HF_HUB_OFFLINE": "1"}
    lines = subprocess.check_output(command, env=offline, text=True).splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]
    assert [row[0] for row in rows] == names
    assert all(float(row[-1]) < 1e-3 for row in rows[:2])
