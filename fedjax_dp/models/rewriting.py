"""Gives any JAX function the CPU's forms of convolution and pooling, by replaying its trace.

A large dense layer counts as a 1x1 convolution, so that its gradients never transpose its kernel.

Whatever has no rule here stays as it was written, and so do the derivatives that a function
defines with `custom_jvp` or `custom_vjp`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params, PyTree
from fedjax_dp.models import conv, windows
from fedjax_dp.models.conv import Convolution
from fedjax_dp.models.windows import Window

T = TypeVar("T")
Convolve = Callable[[Convolution, jax.Array, jax.Array], jax.Array]  # Of x and the kernel.

LAYOUTS = "layouts/"  # Among the frozen tensors, this begins the names of kernels' other layouts.
_MOST_TAPS = 16  # Along one axis of a kernel. Each is an operation to compile.
_MOST_POOLED = 64  # Elements in a pool's window, for the same reason.
_LEAST_DENSE = 2**16  # Weights. A smaller dense layer is as fast in any form.
_CACHED_WEIGHTS = 2**17  # What a core can train at once and keep in its cache.
_CONVOLUTION, _DOT, _SUM = "conv_general_dilated", "dot_general", "reduce_sum"
_POOLS: dict[str, Callable[..., jax.Array]] = {
    "reduce_window_max": windows.max_pool,
    "reduce_window_sum": windows.sum_pool,
}
_CONTROL_FLOW = ("scan", "while", "cond", "custom_jvp_call", "custom_vjp_call")


def for_cpu(function: Callable[..., T], convolve: Convolve = conv.convolve) -> Callable[..., T]:
    """Returns a function of the same pytrees of arrays that gives the same, to rounding."""

    def rewritten(*arguments: PyTree) -> T:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _replay(convolve, jaxpr, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def with_layouts(function: Callable[..., T], frozen: Params, *arguments: PyTree) -> T:
    """Calls `for_cpu(function)`, using the `kernel_layouts` that are among its `frozen` tensors."""

    def convolve(convolution: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
        names = _layout_names(frozen, convolution, kernel)
        layouts = [jnp.asarray(frozen[name]) for name in names if name in frozen]
        return conv.convolve(convolution, x, kernel, layouts)

    tensors = {name: value for name, value in frozen.items() if not name.startswith(LAYOUTS)}
    return for_cpu(function, convolve)(tensors, *arguments)


def kernel_layouts(
    function: Callable[..., PyTree], gradients: bool, frozen: Params, *arguments: PyTree
) -> Params:
    """Lays out those `frozen` tensors that `function(frozen, *arguments)` takes as kernels."""
    wanted: dict[tuple[str, ...], tuple[Convolution, jax.Array]] = {}

    def convolve(convolution: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
        if names := _layout_names(frozen, convolution, kernel):
            wanted[names if gradients else names[:1]] = convolution, kernel
        return conv.convolve(convolution, x, kernel)

    for_cpu(function, convolve)(frozen, *arguments)
    layouts: Params = {}
    for names, (convolution, kernel) in wanted.items():
        layouts.update(zip(names, conv.lay_out(convolution, kernel), strict=False))
    return layouts


def useful_lanes(frozen: PyTree, trained: PyTree, most: int) -> int:
    """Says how many users a CPU should train at once, up to `most`.

    Lanes share the products of frozen kernels alone. Where most weights are trained, more lanes
    only push each other out of the cache.
    """
    shared, per_user = (sum(leaf.size for leaf in jax.tree.leaves(t)) for t in (frozen, trained))
    return most if shared >= per_user else min(most, max(1, _CACHED_WEIGHTS // per_user))


def _layout_names(frozen: Params, convolution: Convolution, kernel: jax.Array) -> tuple[str, ...]:
    """Names the two layouts of a kernel that is itself one of the frozen tensors."""
    for path, tensor in frozen.items():
        if tensor is kernel:
            stem = f"{LAYOUTS}{path}/{files.digest(repr(convolution))[:8]}"
            return f"{stem}/forward", f"{stem}/backward"
    return ()


def _replay(convolve: Convolve, jaxpr: core.ClosedJaxpr, *arguments: jax.Array) -> list[jax.Array]:
    variables = (*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars)
    values = dict(zip(variables, (*jaxpr.consts, *arguments), strict=True))

    def read(atom: core.Var | core.Literal) -> jax.Array:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = _apply(convolve, equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.jaxpr.outvars))


def _apply(
    convolve: Convolve, equation: core.JaxprEqn, inputs: list[jax.Array]
) -> Sequence[jax.Array]:
    primitive, options = equation.primitive, equation.params
    if _is_covered(equation):
        if primitive.name == _CONVOLUTION:
            y = _convolution(convolve, options, *inputs)
        elif primitive.name == _DOT:
            y = _dense(convolve, *inputs)
        elif primitive.name == _SUM:  # Over the pixels first, with all channels side by side.
            by_channel = jnp.sum(inputs[0], sorted(options["axes"])[:-1], jnp.float32)
            y = jax.lax.optimization_barrier(by_channel).sum(axis=-1)
        else:
            y = _POOLS[primitive.name](jnp.float32(inputs[0]), _pool_windows(options))
        return [y.astype(equation.outvars[0].aval.dtype)]  # type: ignore[attr-defined]
    if _has_work(equation):
        # These two are replayed in place, so that a frozen kernel is still known for what it is.
        if primitive.name == "jit":
            return _replay(convolve, options["jaxpr"], *inputs)
        if primitive.name == "remat2":
            body = core.ClosedJaxpr(options["jaxpr"], ())
            how = {name: options[name] for name in ("prevent_cse", "policy")}
            return jax.checkpoint(lambda: _replay(convolve, body, *inputs), **how)()
        if primitive.name in _CONTROL_FLOW:
            options = {name: _retraced(value) for name, value in options.items()}
    results = primitive.bind(*inputs, **primitive.get_bind_params(options))
    return results if primitive.multiple_results else [results]


def _retraced(option: PyTree) -> PyTree:
    """Rewrites an option that is a function, or a tuple of functions."""
    if isinstance(option, core.ClosedJaxpr):
        return jax.make_jaxpr(functools.partial(_replay, conv.convolve, option))(*option.in_avals)
    return tuple(map(_retraced, option)) if type(option) is tuple else option


def _has_work(equation: core.JaxprEqn) -> bool:
    inner = (step for jaxpr in core.jaxprs_in_params(equation.params) for step in jaxpr.eqns)
    return _is_covered(equation) or any(map(_has_work, inner))


def _is_covered(equation: core.JaxprEqn) -> bool:
    """Whether it is a pool, a sum, a dense layer or a convolution that the forms can take."""
    name, options = equation.primitive.name, equation.params
    if name not in (_CONVOLUTION, _DOT, _SUM, *_POOLS):
        return False
    arrays: list[PyTree] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not all(array.size and array.dtype in (jnp.float32, jnp.bfloat16) for array in arrays):
        return False
    if name == _SUM:  # As in group norm: over the pixels and a few channels, but not the groups.
        last, axes = arrays[0].ndim - 1, options["axes"]
        return len(axes) > 1 and last in axes and last - 1 not in axes
    if name == _DOT:
        x, kernel, _ = arrays
        is_dense = options["dimension_numbers"] == (((x.ndim - 1,), (0,)), ((), ()))
        return is_dense and kernel.ndim == 2 and kernel.size >= _LEAST_DENSE
    if name in _POOLS:
        is_small = np.prod(options["window_dimensions"]) <= _MOST_POOLED
        return is_small and max(options["base_dilation"]) == 1
    sizes = [arrays[1].shape[axis] for axis in options["dimension_numbers"].rhs_spec[2:]]
    return len(sizes) in (1, 2) and max(sizes) <= _MOST_TAPS and options["batch_group_count"] == 1


def _pool_windows(options: Json) -> windows.Windows:
    names = "window_dimensions", "window_strides", "padding", "window_dilation"
    return tuple(map(Window, *(options[name] for name in names)))


def _dense(convolve: Convolve, x: jax.Array, kernel: jax.Array) -> jax.Array:
    inputs, outputs = kernel.shape
    images = jnp.float32(x).reshape(len(jnp.atleast_2d(x)), 1, -1, inputs)
    pointwise = Convolution(Window(), Window(), images.shape[1:3], inputs, outputs, kernel.dtype)
    return convolve(pointwise, images, kernel[None, None]).reshape(*x.shape[:-1], outputs)


def _convolution(convolve: Convolve, options: Json, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Brings a convolution into the layout of `conv`, and takes its groups one at a time."""
    (n, c, *pixels), (o, i, *taps), result_order = options["dimension_numbers"]
    x, kernel = jnp.float32(x).transpose(n, *pixels, c), jax.lax.transpose(kernel, (*taps, i, o))
    if max(options["lhs_dilation"]) > 1:  # As in a transposed convolution.
        gaps = [(0, 0, dilation - 1) for dilation in (1, *options["lhs_dilation"], 1)]
        x = jax.lax.pad(x, 0.0, gaps)
    names = "window_strides", "padding", "rhs_dilation"
    slides = list(map(Window, kernel.shape, *(options[name] for name in names)))
    if len(taps) == 1:
        x, kernel, slides = x[:, None], kernel[None], [Window(), *slides]

    (inputs, outputs), groups = kernel.shape[2:], options["feature_group_count"]
    _, height, width, _ = x.shape
    whole = Convolution(slides[0], slides[1], (height, width), inputs, outputs, kernel.dtype)
    if groups == 1:
        y = convolve(whole, x, kernel)
    elif inputs == 1:
        x = jnp.repeat(x, outputs // groups, axis=-1)
        y = convolve(whole._replace(inputs=outputs, depthwise=True), x, kernel)
    else:
        group = functools.partial(convolve, whole._replace(outputs=outputs // groups))
        split = [array.reshape(*array.shape[:3], groups, -1) for array in (x, kernel)]
        y = jax.lax.collapse(jax.vmap(group, 3, 3)(*split), 3)

    n, c, *pixels = result_order
    return (y[:, 0] if len(taps) == 1 else y).transpose(np.argsort([n, *pixels, c]))
