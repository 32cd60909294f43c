"""Each form of product, and each gradient that is written by hand, against Flax's plain layers."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_dp.models import attention, products, resnet, transformer, tuning, vit
from fedjax_dp.models.backbone import Backbone, unflatten, variable_shapes
from fedjax_dp.models.products import Form

FORMS = [Form(dtype, on_cpu) for dtype in (jnp.float32, jnp.bfloat16) for on_cpu in (True, False)]
SMALL = transformer.Architecture(width=16, heads=2, patch=4, depth=2, layer_scale=True)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [np.float32(rng.normal(size=shape)) for shape in shapes]


def assert_same_with_gradients(function, reference, arrays, dtype=jnp.float32):
    """Under vmap over the first axis, as in training."""

    def results(function):
        def example(*arrays):
            y, backward = jax.vjp(lambda *a: function(*a).astype(jnp.float32), *arrays)
            return y, *backward(jnp.cos(jnp.arange(y.size)).reshape(y.shape))

        return jax.jit(jax.vmap(example))(*arrays)

    tolerance = 1e-5 if dtype == jnp.float32 else 0.02
    for found, expected in zip(results(function), results(reference), strict=True):
        assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_attention(form):
    """With enough queries for a CPU to split them, and with tokens that bfloat16 pads."""

    def attend(*arrays):
        return attention.attend(*(x.astype(form.result_type) for x in arrays), form)

    arrays = normal((2, 2, 257, 3, 4), *[(2, 2, 11, 3, 4)] * 2)
    assert_same_with_gradients(attend, nn.dot_product_attention, arrays, form.dtype)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_layer_norm(form):
    def applied(module):
        return lambda x, s, b: module.apply({"params": {"scale": s, "bias": b}}, x + 3)

    ours, flax = transformer.LayerNorm(0.1, form), nn.LayerNorm(0.1, use_fast_variance=False)
    arrays = normal((2, 3, 5, 8), (2, 8), (2, 8))
    assert_same_with_gradients(applied(ours), applied(flax), arrays, form.result_type)


def test_the_low_rank_product():
    arrays = normal((2, 3, 5, 8), (2, 8, 2), (2, 2, 6))
    assert_same_with_gradients(products.low_rank_product, lambda x, a, b: x @ a @ b, arrays)


def small_model(kind, tune, dtype, on_cpu):
    arch = resnet.Architecture(depths=(1, 1), widths=(16, 24), stem=16)
    module = {
        "vit": transformer.VisionTransformer(SMALL, on_cpu=on_cpu),
        "resnet": resnet.ResNet(arch=arch),
    }[kind]
    rng, variables = np.random.default_rng(0), {}
    for path, shape in variable_shapes(module, 16).items():
        values = rng.normal(size=shape) / np.prod(shape[:-1]) ** 0.5
        variables[path] = np.float32(values if path.endswith("kernel") else 1 + values / 10)
    lora = {"lora": vit._lora(SMALL, rank=2)} if tune == "lora" else {}
    backbone = Backbone(module, unflatten(variables) | lora, r".*(norm|bn)\d/.*")
    trainable = tuning.trainable_pattern(backbone, tune, r".*/(key|fc1)/kernel")
    return tuning.feature_extractor(backbone, trainable, 16, dtype, on_cpu=on_cpu)


def gradients_by_example(model):
    def loss(params, frozen, image):
        return jnp.sin(model.apply(frozen, params, image[None])).sum()

    compiled = jax.jit(jax.vmap(jax.grad(loss), (None, None, 0)))

    def gradients(images):
        leaves = jax.tree.leaves(compiled(model.params, model.frozen, images))
        return np.hstack([leaf.reshape(len(images), -1) for leaf in leaves])

    return gradients


@pytest.mark.parametrize(
    ("kind", "tune", "on_cpu"),
    [
        ("vit", "film", True),
        pytest.param("vit", "lora", False, marks=pytest.mark.slow),
        pytest.param("vit", "custom", True, marks=pytest.mark.slow),
        ("resnet", "film", True),
        pytest.param("vit", "all", False, marks=pytest.mark.slow),
        pytest.param("resnet", "all", True, marks=pytest.mark.slow),
        pytest.param("resnet", "film", False, marks=pytest.mark.slow),
    ],
)
def test_bfloat16_gradients_are_near_the_usual_and_each_examples_own(kind, tune, on_cpu):
    (images,) = normal((5, 16, 16, 3))
    gradients = gradients_by_example(small_model(kind, tune, "bfloat16", on_cpu))
    found = gradients(images)
    usual = gradients_by_example(small_model(kind, tune, "float32", False))(images)
    assert found.dtype == np.float32
    assert 1e-4 < np.linalg.norm(found - usual) / np.linalg.norm(usual) < 0.15
    among_others = np.full_like(images, np.nan)
    among_others[-1] = images[0]
    np.testing.assert_array_equal(gradients(among_others)[-1], found[0])


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "tune", "dtype", "on_cpu"),
    [
        ("vit", "lora", "float32", True),
        ("vit", "film", "bfloat16", True),
        ("vit", "lora", "bfloat16", False),
        ("resnet", "film", "float32", True),
        ("resnet", "film", "bfloat16", True),
    ],
)
def test_plain_forms_have_forward_and_second_derivatives(kind, tune, dtype, on_cpu):
    """Along one direction, against the usual gradient in float32 and its differences."""
    (images,) = normal((2, 16, 16, 3))
    model, usual = small_model(kind, tune, dtype, on_cpu), small_model(kind, tune, "float32", False)
    shapes = (x.shape for x in model.params.values())
    direction = dict(zip(model.params, normal(*shapes), strict=True))

    def loss(model, is_plain, step):
        params = {name: x + step * direction[name] for name, x in model.params.items()}
        with products.PLAIN(is_plain):
            return jnp.square(model.apply(model.frozen, params, images)).sum()

    def derivatives(step):
        plain = functools.partial(loss, model, True)
        return jax.jvp(plain, (step,), (1.0,))[1], jax.grad(jax.grad(plain))(step)

    slope = jax.jit(jax.grad(functools.partial(loss, usual, False)))
    # The slope jumps where a ReLU switches, so the median leaves out a step that crosses one.
    differences = np.diff([slope(step) for step in 5e-5 * np.arange(-3, 4)]) / 5e-5
    expected = slope(0.0), np.median(differences)
    tolerance = 0.01 if dtype == "float32" else 0.1
    np.testing.assert_allclose(jax.jit(derivatives)(0.0), expected, rtol=tolerance)


def test_only_kernels_are_rounded_and_only_gradients_get_a_second_layout():
    def frozen(tune, dtype, on_cpu):
        return small_model("vit", tune, dtype, on_cpu).frozen

    def has_second_layout(*how):
        return any(path.startswith(products.PREPARED) for path in frozen(*how))

    for path, value in frozen("head", "bfloat16", True).items():
        assert (value.dtype == jnp.bfloat16) == path.endswith("/kernel")
    assert has_second_layout("film", "bfloat16", True)
    assert not has_second_layout("head", "bfloat16", True)
    assert not has_second_layout("film", "float32", True)
    assert not has_second_layout("film", "bfloat16", False)


def refusing(query, key, value):
    raise NotImplementedError("no cuDNN")


@jax.custom_batching.custom_vmap
def leaking(x):
    return x


leaking.def_vmap(lambda size, batched, x: (x + 0 * x.sum(axis=0), True))


@pytest.mark.parametrize(
    ("stand_in", "is_used"),
    [
        (jax.nn.dot_product_attention, True),
        (refusing, False),
        (lambda q, k, v: jax.nn.dot_product_attention(q, k, v, scale=1.0), False),
        (lambda q, k, v: jax.nn.dot_product_attention(jax.lax.stop_gradient(q), k, v), False),
        (
            lambda *a: jax.nn.dot_product_attention(*a) + leaking(0 * jax.lax.stop_gradient(a[0])),
            False,
        ),
    ],
    ids=["right", "refusing", "wrong", "wrong gradient", "mixing examples"],
)
def test_fused_attention_is_used_only_if_it_agrees(stand_in, is_used, monkeypatch):
    """With stand-ins for cuDNN, which needs a GPU."""
    calls = []
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(attention, "_fused", lambda *a: calls.append(a) or stand_in(*a))
    attention._fused_agrees.cache_clear()
    x = jax.ShapeDtypeStruct((2, 5, 2, 8), jnp.bfloat16)
    jax.eval_shape(lambda x: attention.attend(x, x, x, Form(jnp.bfloat16)), x)
    attention._fused_agrees.cache_clear()
    assert len(calls) == 1 + is_used  # The first is the check.


def test_the_check_of_fused_attention_can_be_reached_under_pmap(monkeypatch):
    form = Form(jnp.bfloat16)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(attention, "_fused", lambda *a: attention._unfused(*a, form))
    attention._fused_agrees.cache_clear()
    x = jnp.ones((jax.local_device_count(), 2, 5, 2, 8), jnp.bfloat16)
    mixed = jax.pmap(lambda x: attention.attend(x, x, x, form), "devices")(x)
    assert attention._fused_agrees((5, 2, 8), (5, 2, 8))
    attention._fused_agrees.cache_clear()
    np.testing.assert_allclose(np.asarray(mixed, np.float32), 1, atol=0.01)
