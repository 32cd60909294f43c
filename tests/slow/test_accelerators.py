"""The round lowers for GPUs and TPUs. That needs no device, and says nothing of speed."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import helpers
from fedjax_dp.config.schema import ClientConfig
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.engine import rounds, vmapped
from fedjax_dp.engine.blocks import Block
from fedjax_dp.engine.computation import Hyper
from fedjax_dp.experiment import workloads
from fedjax_dp.experiment.network import Network
from fedjax_dp.methods import fedopt
from fedjax_dp.models import bit, resnet, transformer, vit
from fedjax_dp.models.backbone import Backbone, unflatten, variable_shapes

pytestmark = pytest.mark.slow

MODULES = {
    "resnet18": (resnet.ResNet18(), ".*", "float32"),
    "bit_r50": (bit.BiT(remat=True), bit.FILM, "bfloat16"),
    "vit_b16": (transformer.VisionTransformer(vit.VIT_B16, remat=True), Backbone.film, "bfloat16"),
    "dinov2_s": (transformer.VisionTransformer(vit.DINOV2_S), Backbone.film, "float32"),
}


def workload_for(name, hardware):
    if name == "none":
        return workloads.on_features({}, 16, 3, hardware), np.zeros(16, np.float32)
    module, trainable, dtype = MODULES[name]
    zeros = {
        path: np.zeros(shape, np.float32) for path, shape in variable_shapes(module, 32).items()
    }
    backbone = Backbone(module, unflatten(zeros))
    steps = Preprocessing(32, backbone.mean, backbone.std, crop=True, flip="both")
    network = Network(name, backbone, "", trainable, steps, dtype)
    return workloads.on_images({}, network, 3, hardware), np.zeros((8, 8, 3), np.uint8)


@pytest.mark.parametrize("name", ["none", *MODULES])
def test_the_round_lowers_for_tpu_and_cuda(name):
    data, hyper = helpers.client_data([4, 4]), Hyper(ClientConfig(epochs=2, batch_size=2))
    plan = helpers.plan_for(data, z=1.0, clip_quantile=0.1)
    work, row = workload_for(name, helpers.hardware(2))
    data = dataclasses.replace(data, x=np.broadcast_to(row, (8, *row.shape)))
    computation = fedopt.computation(hyper.client, work._replace(splits={"train": data}))
    stage = helpers.stage_for(computation, data, plan, devices=2)
    job = rounds.Job([stage], [helpers.member(plan, hyper)], 0)

    def one_round(frozen, block, state, numbers, keys):
        members = state.params, state.clip, numbers
        first = jax.tree.map(lambda leaf: leaf[0], block)
        summing = functools.partial(vmapped._sum_block, computation)
        shapes = jax.eval_shape(summing, frozen, first, keys[0], members)
        sums = jax.tree.map(lambda s: jax.numpy.zeros((2, *s.shape), s.dtype), shapes)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(sums)} == {"float32"}
        sums, _ = stage.executor._add_block(sums, frozen, block, keys[0], members)
        return stage.executor._finish(sums, state, numbers, keys)

    lanes = np.zeros((2, 3), np.int32)
    block = Block(
        np.broadcast_to(row, (2, 3, 4, *row.shape)),
        np.zeros((2, 3, 4), np.int32),
        lanes,
        lanes,
        lanes,
    )
    state = jax.eval_shape(lambda: rounds._begin(job, 0, rounds._stack([work.model.params])))
    arguments = (
        work.model.frozen,
        block,
        state,
        rounds.settings_for(job, 0),
        np.zeros((1, 2), np.uint32),
    )
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    text = jax.export.export(jax.jit(one_round), platforms=("tpu", "cuda"))(*shapes).mlir_module()
    assert "all_reduce" in text
    assert re.search(r"dot_general.*HIGHEST", text)  # The clipped sum.
    assert ("stablehlo.convolution" in text) == (name in ("resnet18", "bit_r50"))
    assert ("xbf16>" in text) == (name in ("bit_r50", "vit_b16"))
