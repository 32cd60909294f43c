"""The CPU's forms of convolution and pooling equal XLA's own, in values and in derivatives."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fedjax_dp.models import conv, rewriting
from fedjax_dp.models.windows import Window

NHWC = "NHWC", "HWIO", "NHWC"


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [np.float32(rng.normal(size=shape)) for shape in shapes]


def convolution(stride=1, padding="SAME", order=NHWC, **options):
    def convolve(x, kernel):
        strides = (stride,) * (x.ndim - 2)
        return jax.lax.conv_general_dilated(
            x.astype(kernel.dtype), kernel, strides, padding, dimension_numbers=order, **options
        )

    return convolve


def with_gradients(function):
    def results(*arrays):
        y, backward = jax.vjp(lambda *a: jnp.float32(function(*a)), *arrays)
        return y, *backward(np.cos(np.arange(y.size, dtype="f4")).reshape(y.shape))

    return results


def assert_close(actual, expected, tolerance=2e-5):
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.float32(a), np.float32(b)
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(b).max())


def assert_rewritten(function, *arrays, under=with_gradients, tolerance=2e-5):
    fast = rewriting.for_cpu(function)
    traced = str(jax.make_jaxpr(fast)(*arrays))
    assert "conv_general_dilated[" not in traced
    assert "reduce_window" not in traced
    both = jax.jit(lambda *a: (under(fast)(*a), under(function)(*a)))
    assert_close(*both(*arrays), tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    axes = 1 if seed % 4 == 3 else 2
    groups, inputs = [(1, 3), (3, 1), (2, 2)][seed % 3]
    kernel = (*rng.integers(1, 4, axes), inputs, groups * rng.integers(1, 3))
    x = (2, *rng.integers(7, 10, axes), groups * inputs)
    orders = [rng.permutation(axes + 2) for _ in range(3)]
    names = ("NHWC", "HWIO", "NHWC") if axes == 2 else ("NWC", "WIO", "NWC")
    order = tuple("".join(name[i] for i in by) for name, by in zip(names, orders, strict=True))
    function = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=rng.integers(1, 4, axes).tolist(),
        padding=rng.integers(-1, 4, (axes, 2)).tolist(),
        lhs_dilation=rng.choice([1, 1, 2], axes).tolist(),
        rhs_dilation=rng.integers(1, 3, axes).tolist(),
        dimension_numbers=order,
        feature_group_count=groups,
    )
    assert_rewritten(function, *normal(np.take(x, orders[0]), np.take(kernel, orders[1])))


@pytest.mark.parametrize(
    ("form", "dtype", "side", "size", "padding"),
    [
        ("winograd", jnp.float32, (9, 12), 3, "VALID"),
        ("winograd", jnp.float32, (7, 10), 3, [(3, 0), (-1, 2)]),
        ("rows", jnp.bfloat16, (5, 7), 3, [(3, 0), (-1, 2)]),
        ("patches", jnp.bfloat16, (5, 7), 2, "SAME"),
        ("patches", jnp.float32, (9, 9), 2, "SAME"),  # Large enough for XLA's own to give y.
        ("patches", jnp.float32, (2, 2), 3, "SAME"),
    ],
)
def test_each_form_of_a_trained_kernel(form, dtype, side, size, padding):
    x, kernel = normal((2, *side, 16), (size, size, 16, 17))
    function, forms = convolution(1, padding), []

    def spy(convolution, x, kernel):
        forms.append(convolution.form(len(x)))
        return conv.convolve(convolution, x, kernel)

    jax.eval_shape(rewriting.for_cpu(function, spy), x, kernel.astype(dtype))
    assert forms == [form]
    tolerance = 2e-5 if dtype == jnp.float32 else 0.02
    assert_rewritten(function, x, kernel.astype(dtype), tolerance=tolerance)


@pytest.mark.parametrize(
    ("layouts", "dtype", "side", "size", "stride"),
    [
        (2, jnp.float32, (1, 1), 3, 1),
        (2, jnp.float32, (2, 2), 3, 2),
        (2, jnp.bfloat16, (2, 2), 3, 1),
        (2, jnp.float32, (7, 10), 3, 1),
        (2, jnp.bfloat16, (5, 7), 3, 1),
        (0, jnp.bfloat16, (6, 5), 3, 2),
        (0, jnp.float32, (5, 4), 1, 2),
    ],
)
def test_frozen_kernels_under_vmap_and_remat(layouts, dtype, side, size, stride):
    x, kernel = normal((2, 3, 2, *side, 16), (size, size, 16, 17))  # Members, users, images.
    frozen = {"kernel": jnp.asarray(kernel, dtype)}
    plain = jax.jit(jax.checkpoint(lambda frozen, x: convolution(stride)(x, frozen["kernel"])))
    made = jax.jit(functools.partial(rewriting.kernel_layouts, plain, True))(frozen, x[0, 0])
    assert len(made) == layouts
    forward = jax.eval_shape(
        functools.partial(rewriting.kernel_layouts, plain, False), frozen, x[0, 0]
    )
    assert len(forward) == layouts // 2

    def results(function, frozen):
        return jax.vmap(jax.vmap(with_gradients(functools.partial(function, frozen))))(x)

    # With layouts, the kernel itself is never read.
    given = made | {"kernel": frozen["kernel"] * (np.nan if layouts else 1)}
    fast = functools.partial(rewriting.with_layouts, plain)
    actual, expected = jax.jit(lambda a, b: (results(fast, a), results(plain, b)))(given, frozen)
    assert_close(actual, expected, 2e-5 if dtype == jnp.float32 else 0.02)


@pytest.mark.parametrize(
    ("side", "width", "form"), [(7, 512, "patches"), (7, 256, "winograd"), (14, 512, "winograd")]
)
def test_a_large_kernel_on_a_small_map_gets_no_other_layout(side, width, form):
    window = Window(3, 1, (1, 1))
    assert conv.Convolution(window, window, (side, side), width, width, "f4").form(None) == form


@pytest.mark.parametrize("seed", range(6))
def test_random_pools_with_ties(seed):
    rng = np.random.default_rng(seed)
    pool = nn.avg_pool if seed % 3 == 2 else nn.max_pool
    window, strides = (tuple(rng.integers(low, 4, 2).tolist()) for low in (2, 1))
    padding = ["VALID", "SAME"][seed % 2]
    x = np.float32(rng.integers(-3, 0, (2, 7, 8, 3)))
    assert_rewritten(lambda x: pool(x, window, strides, padding), x)


def test_group_norm():
    norm = nn.GroupNorm(2, use_bias=False, use_scale=False)
    (x,) = normal((2, 3, 4, 6))
    assert "barrier" in str(jax.make_jaxpr(rewriting.for_cpu(norm.apply))({}, x))
    assert_rewritten(functools.partial(norm.apply, {}), x)


@pytest.mark.parametrize("rows", [(), (3,), (2, 200)], ids=str)
def test_a_large_dense_layer(rows):
    arrays = normal((*rows, 300), (300, 256))
    assert "dot_general" not in str(jax.make_jaxpr(rewriting.for_cpu(jnp.matmul))(*arrays))
    assert_rewritten(jnp.matmul, *arrays)


def test_lanes_are_few_only_where_they_share_little():
    def lanes(frozen, trained):
        return rewriting.useful_lanes([np.zeros(frozen)], [np.zeros(trained)], most=16)

    assert (lanes(10**6, 10**5), lanes(10, 10**6), lanes(0, 100)) == (16, 1, 16)


def test_a_pool_keeps_a_nan_wherever_it_stands():
    x = np.where(np.eye(4), np.nan, 1).reshape(4, 2, 2, 1).astype("f4")
    assert np.isnan(jax.jit(rewriting.for_cpu(lambda x: nn.max_pool(x, (2, 2))))(x)).all()


def layer(x, kernel):
    return jnp.sin(convolution()(x, kernel))


def with_wrong_derivative(decorator):
    """A function's own rule is kept, so this one must stay wrong."""
    function = decorator(layer)
    if decorator is jax.custom_jvp:
        function.defjvp(lambda primals, tangents: (function(*primals), 3 * tangents[0]))
    else:
        function.defvjp(lambda *a: (function(*a), a[1]), lambda kernel, y: (3 * y, kernel))
    return function


NESTED = {
    "jit": jax.jit(layer),
    "remat": jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable),
    "scan": lambda x, k: jax.lax.scan(lambda x, k: (layer(x, k), None), x, jnp.stack([k, -k]))[0],
    "cond": lambda x, k: jax.lax.cond(x.sum() > 0, layer, lambda x, k: -layer(x, k), x, k),
    "custom_jvp": with_wrong_derivative(jax.custom_jvp),
    "custom_vjp": with_wrong_derivative(jax.custom_vjp),
    "gradient": jax.grad(lambda x, k: layer(x, k).sum()),
}


@pytest.mark.parametrize("name", NESTED)
def test_convolutions_inside_other_functions(name):
    assert_rewritten(NESTED[name], *normal((2, 4, 4, 2), (2, 2, 2, 2)))


def test_a_while_loop():
    def twice(x, kernel):
        return jax.lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], kernel)), (0, x)
        )

    assert_rewritten(twice, *normal((2, 4, 4, 2), (2, 2, 2, 2)), under=lambda function: function)


def test_forward_and_second_derivatives():
    def derivatives(function):
        def slope(*arrays):
            gradients = jax.grad(lambda *a: function(*a).sum(), (0, 1))(*arrays)
            return sum(jnp.square(gradient).sum() for gradient in gradients)

        return lambda *a: (jax.jvp(function, a, a), jax.grad(slope, (0, 1))(*a))

    assert_rewritten(layer, *normal((2, 4, 4, 2), (2, 2, 2, 2)), under=derivatives)


@pytest.mark.parametrize("kernel_axis", [None, 0], ids=["shared", "own"])
def test_users_get_their_own_gradients_and_never_anothers_nan(kernel_axis):
    x, kernel = normal((3, 2, 8, 8, 16), (3, 3, 3, 16, 16))
    kernel = kernel[0] if kernel_axis is None else kernel

    def by_user(function):
        return jax.jit(jax.vmap(with_gradients(function), (0, kernel_axis)))

    fast = by_user(rewriting.for_cpu(convolution()))
    clean = fast(x, kernel)
    assert_close(clean, by_user(convolution())(x, kernel))
    x = x.copy()
    x[0, 0, -1, -1] = np.nan
    poisoned = fast(x, kernel)
    assert np.isnan(poisoned[0][0, 0]).any()
    np.testing.assert_array_equal(poisoned[0][0, 1], clean[0][0, 1])  # The user's other image.
    for before, after in zip(clean, poisoned, strict=True):
        np.testing.assert_array_equal(before[1:], after[1:])


@pytest.mark.parametrize(
    ("function", "x", "kernel", "dtype"),
    [
        (convolution(order=None), (1, 2, 3, 3, 3), (2, 2, 2, 2, 2), "float32"),
        (convolution(batch_group_count=2), (2, 3, 3, 2), (2, 2, 2, 2), "float32"),
        (convolution(), (1, 3, 3, 2), (2, 2, 2, 2), "int32"),
        (convolution(), (1, 3, 3, 2), (17, 1, 2, 2), "float32"),
        (convolution(padding="VALID"), (1, 1, 1, 2), (2, 2, 2, 2), "float32"),
    ],
    ids=["three axes", "batch groups", "integers", "many taps", "no outputs"],
)
def test_what_is_not_covered_is_left_alone(function, x, kernel, dtype):
    arrays = np.ones(x, dtype), np.ones(kernel, dtype)
    traces = (str(jax.make_jaxpr(f)(*arrays)) for f in (function, rewriting.for_cpu(function)))
    assert len(set(traces)) == 1
