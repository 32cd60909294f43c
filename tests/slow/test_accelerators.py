"""The round lowers for GPUs and TPUs. That needs no device, and says nothing of speed."""

import re

import jax
import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp.data.preprocess import Preprocessing
from fedjax_dp.engine import loop, rounds
from fedjax_dp.engine.blocks import Block
from fedjax_dp.experiment import task
from fedjax_dp.experiment.stages import hypers_for, stages_for
from fedjax_dp.models import bit, resnet, transformer, vit
from fedjax_dp.models.backbone import Backbone, unflatten, variable_shapes

pytestmark = pytest.mark.slow

MODULES = {
    "resnet18": (resnet.ResNet18(), ".*", "float32"),
    "bit_r50": (bit.BiT(remat=True), bit.FILM, "bfloat16"),
    "vit_b16": (transformer.VisionTransformer(vit.VIT_B16, remat=True), Backbone.film, "bfloat16"),
    "dinov2_s": (transformer.VisionTransformer(vit.DINOV2_S), Backbone.film, "float32"),
}


def task_for(name, devices):
    if name == "none":
        return task.on_features({}, 16, 3, devices), np.zeros(16, np.float32)
    module, trainable, dtype = MODULES[name]
    zeros = {
        path: np.zeros(shape, np.float32) for path, shape in variable_shapes(module, 32).items()
    }
    backbone = Backbone(module, unflatten(zeros))
    steps = Preprocessing(32, backbone.mean, backbone.std, crop=True, flip="both")
    network = task.Network(name, backbone, "", trainable, steps, dtype)
    return task.on_images({}, network, 3, devices), np.zeros((8, 8, 3), np.uint8)


@pytest.mark.parametrize("name", ["none", *MODULES])
def test_the_round_lowers_for_tpu_and_cuda(name):
    devices, data = jax.devices()[:2], helpers.client_data([4, 4])
    config = fedjax_dp.load_config({"client": {"batch_size": 2, "epochs": 2}})
    plan = helpers.plan_for(data, noise=1.0, clip_quantile=0.1)
    work, row = task_for(name, devices)
    stages = stages_for(config, [work._replace(splits={"train": data})], plan, 2)
    run = loop.Run(stages, [loop.Member(plan, hypers_for(config, plan), "")], 0, devices)
    engine = rounds.Engine(stages[0].algorithm, True, {}, devices)

    def one_round(frozen, block, state, knobs, keys):
        members = state.params, state.clip, knobs.hyper
        first = jax.tree.map(lambda leaf: leaf[0], block)
        shapes = jax.eval_shape(engine._sum_block, frozen, first, keys[0], members)
        sums = jax.tree.map(lambda s: jax.numpy.zeros((2, *s.shape), s.dtype), shapes)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(sums)} == {"float32"}
        sums, _ = engine._accumulate(sums, frozen, block, keys[0], members)
        return engine._finish(sums, state, knobs, keys)

    lanes = np.zeros((2, 3), np.int32)
    block = Block(
        np.broadcast_to(row, (2, 3, 4, *row.shape)),
        np.zeros((2, 3, 4), np.int32),
        lanes,
        lanes,
        lanes,
    )
    state = jax.eval_shape(lambda: loop._begin(run, 0, loop._stack([work.model.params])))
    arguments = work.model.frozen, block, state, loop._knobs(run, 0), np.zeros((1, 2), np.uint32)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    text = jax.export.export(jax.jit(one_round), platforms=("tpu", "cuda"))(*shapes).mlir_module()
    assert "all_reduce" in text
    assert re.search(r"dot_general.*HIGHEST", text)  # The clipped sum.
    assert ("stablehlo.convolution" in text) == (name in ("resnet18", "bit_r50"))
    assert ("xbf16>" in text) == (name in ("bit_r50", "vit_b16"))
