"""Each fast form of a convolution equals the native one, gradients included."""

import functools

import jax
import numpy as np
import pytest

from fedjax_dp.models import conv


def prepared_layouts(module, variables, x):
    return jax.jit(lambda: module.apply(variables, x, mutable=conv.PREPARED)[1])()


@pytest.mark.parametrize(
    ("form", "size", "stride", "shape"),
    [
        ("dense", 3, 1, (1, 1, 5)),
        ("dense", 3, 1, (2, 2, 5)),
        ("dense", 3, 2, (2, 2, 5)),
        ("winograd", 3, 1, (4, 4, 5)),
        ("winograd", 3, 1, (7, 10, 5)),
        ("native", 7, 2, (9, 9, 3)),
        (None, 3, 2, (7, 8, 5)),
        (None, 1, 2, (5, 4, 5)),
    ],
)
def test_frozen_forms_under_vmap(form, size, stride, shape):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(2, 3, 2, *shape)))  # Members, users, images.
    variables = {"params": {"kernel": np.float32(rng.normal(size=(size, size, shape[-1], 4)))}}
    fast, plain = (conv.Conv(4, size, stride, fast) for fast in (True, False))
    prepared = prepared_layouts(fast, variables, x[0, 0])
    assert prepared.get(conv.PREPARED, {None: ()}).keys() - {conv.BACKWARD} == {form}

    def value_and_gradient(module, variables):
        def one_user(x):
            y, back = jax.vjp(lambda x: module.apply(variables, x), x)
            return y, back(y)[0]

        return jax.jit(jax.vmap(jax.vmap(one_user)))(x)

    found = value_and_gradient(fast, variables | prepared)
    for a, b in zip(found, value_and_gradient(plain, variables), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5 * np.abs(b).max())


@pytest.mark.parametrize(
    ("side", "width", "is_prepared"), [(7, 512, False), (7, 256, True), (14, 512, True)]
)
def test_a_large_kernel_on_a_small_map_gets_no_other_layout(side, width, is_prepared):
    module = conv.Conv(width, 3, on_cpu=True)
    x, kernel = (jax.ShapeDtypeStruct((*n, width), "f4") for n in ((1, side, side), (3, 3, width)))
    prepare = functools.partial(module.apply, mutable=conv.PREPARED)
    assert bool(jax.eval_shape(prepare, {"params": {"kernel": kernel}}, x)[1]) == is_prepared


def test_a_nan_in_one_users_images_reaches_no_other_user():
    x = np.ones((2, 1, 6, 6, 4), np.float32)
    x[0] = np.nan
    module, variables = (
        conv.Conv(4, 3, on_cpu=True),
        {"params": {"kernel": np.ones((3, 3, 4, 4), "f")}},
    )
    variables |= prepared_layouts(module, variables, x[1])
    y = jax.jit(jax.vmap(lambda x: module.apply(variables, x)))(x)
    assert np.isnan(y[0]).all()
    assert np.isfinite(y[1]).all()


@pytest.mark.parametrize("side", [1, 4, 7])
def test_max_pool(side):
    x = np.float32(np.random.default_rng(0).normal(size=(2, side, side, 3)) - 3)
    np.testing.assert_array_equal(conv.max_pool(x, True), conv.max_pool(x, False))
