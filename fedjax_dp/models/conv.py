"""A convolution that is fast on a CPU, as a JAX primitive.

XLA's CPU convolution is slow on small maps, on depthwise kernels and in its gradients, and never
uses the bfloat16 units. So each convolution takes the form that suits its shapes:

    a kernel for each channel                    shifted products
    a frozen kernel on at most four pixels       one dense matrix
    3x3 at stride 1, on enough pixels            Winograd in float32, and by rows in bfloat16
    anything else                                patches times the kernel

A convolution ties three arrays together: the inputs x [N, H, W, I], the kernel [h, w, I, O] and the
outputs y [N, H', W', O]. The primitive takes any two and gives the third, which for x or the kernel
means its gradient when y is the cotangent. Every derivative is then the same primitive again, and
the form is chosen last of all, when `vmap` has settled the size of the batch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from fedjax_dp.models import winograd
from fedjax_dp.models.products import product, written_transpose
from fedjax_dp.models.windows import Window, padded, patches, shifted

_ROLES = ("x", "kernel", "y")


class Convolution(NamedTuple):
    """All about a convolution but its batch. x and y are float32, whatever the kernel's `dtype`."""

    down: Window
    across: Window
    pixels: tuple[int, int]  # H and W.
    inputs: int
    outputs: int
    dtype: jnp.dtype
    depthwise: bool = False  # The kernel is then [h, w, 1, O], with O = I.

    @property
    def output_pixels(self) -> tuple[int, int]:
        return self.down.outputs(self.pixels[0]), self.across.outputs(self.pixels[1])

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return self.down.size, self.across.size, 1 if self.depthwise else self.inputs, self.outputs

    def mirrored(self) -> "Convolution":
        """Returns the convolution that gives the gradient of x, from y as it is at stride 1."""
        down, across = self.down._replace(stride=1), self.across._replace(stride=1)
        pixels = down.outputs(self.pixels[0]), across.outputs(self.pixels[1])
        channels = self.outputs, self.inputs
        windows = down.mirrored(), across.mirrored()
        return Convolution(*windows, pixels, *channels, self.dtype, self.depthwise)

    def form(self, batch: int | None) -> str:
        """Chooses the form for so many images. None stands for a kernel that is laid out ahead."""
        if self.depthwise:
            return "depthwise"
        if batch is None and math.prod(self.pixels) <= 4 < math.prod(self.kernel_shape[:2]):
            return "dense"
        is_3x3 = all(w.unpadded() == Window(3) for w in (self.down, self.across))
        if not is_3x3 or min(self.inputs, self.outputs) < 16:
            return "patches"
        if self.dtype == jnp.bfloat16:
            return "rows"
        pixels = math.prod(self.output_pixels)
        if batch is None:  # These would be two thirds of a ResNet-18's layouts, and save no time.
            return "patches" if self.outputs >= 512 and pixels <= 7 * 7 else "winograd"
        return "winograd" if batch * pixels >= 8 * max(self.inputs, self.outputs) else "patches"


def convolve(
    conv: Convolution, x: jax.Array, kernel: jax.Array, layouts: Sequence[jax.Array] = ()
) -> jax.Array:
    """Computes y. `layouts` come from `lay_out`, and the gradient of x needs the second."""
    return _solve("y", conv, {"x": x, "kernel": kernel}, layouts)


def lay_out(conv: Convolution, kernel: jax.Array) -> list[jax.Array]:
    """Returns a frozen kernel's layouts for y and for the gradient of x, if its form has any."""
    form = conv.form(None)
    if form == "dense":
        matrix = _unrolled(conv, kernel)
        return [matrix, matrix.T]
    if form in _LAYOUTS:
        return [_LAYOUTS[form](kernel), _LAYOUTS[form](_mirrored(kernel))]
    return []


# The forms.


def _outputs(conv: Convolution, x: jax.Array, kernel: jax.Array, *layouts: jax.Array) -> jax.Array:
    form = conv.form(None if layouts else len(x))
    shape = (len(x), *conv.output_pixels, conv.outputs)
    if form == "depthwise":
        # The padding is left outside, where it joins the step that computes x.
        x, weights = padded(x, conv.down, conv.across), kernel.astype(x.dtype)
        return _apart(functools.partial(_shifted_products, conv), x, weights)
    if form == "dense":
        return product(x.reshape(len(x), -1), layouts[0], on_cpu=True).reshape(shape)
    if form in _LAYOUTS:
        return _three_by_three(conv, form, x, layouts[0] if layouts else _LAYOUTS[form](kernel))
    if _suits_xla(conv):
        _, strides, padding, dilation = zip(*[conv.down, conv.across], strict=True)
        order = "NHWC", "HWIO", "NHWC"
        kernel = kernel.astype(x.dtype)
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, None, dilation, order)
    matrix = kernel.reshape(-1, conv.outputs)
    return product(patches(x, conv.down, conv.across), matrix, on_cpu=True)


def _input_gradient(
    conv: Convolution, kernel: jax.Array, y: jax.Array, *layouts: jax.Array
) -> jax.Array:
    layouts = layouts[1:]
    form = conv.form(None if layouts else len(y))
    if form == "depthwise":
        # With gaps for the stride, y goes through the mirrored kernel as x went through this one.
        gaps = [
            (0, (size + sum(window.padding) - window.reach - 1) % window.stride, window.stride - 1)
            for window, size in zip((conv.down, conv.across), conv.pixels, strict=True)
        ]
        y = jax.lax.pad(y, 0.0, [(0, 0, 0), *gaps, (0, 0, 0)])
        return _outputs(conv.mirrored(), y, kernel[::-1, ::-1])
    if form == "dense":
        flat = product(y.reshape(len(y), -1), layouts[0], on_cpu=True)
        return flat.reshape(len(y), *conv.pixels, -1)
    if form == "winograd" and not layouts:
        return winograd.input_gradient(y, kernel, conv.down, conv.across)
    if form in _LAYOUTS:
        layout = layouts[0] if layouts else _LAYOUTS[form](_mirrored(kernel))
        return _three_by_three(conv.mirrored(), form, y, layout)
    matrix = kernel.reshape(-1, conv.outputs)
    transposed = matrix.T if conv.dtype == jnp.float32 else written_transpose(matrix)
    x = product(y, transposed, on_cpu=True)  # The gradient of the patches.
    for axis, window in ((1, conv.down), (2, conv.across)):
        x = window.spread(jnp.split(x, window.size, axis=-1), axis, conv.pixels[axis - 1])
    return x


def _kernel_gradient(conv: Convolution, x: jax.Array, y: jax.Array) -> jax.Array:
    form = conv.form(len(x))
    if form == "winograd":
        return winograd.kernel_gradient(x, y, conv.down, conv.across)
    if form == "depthwise":
        x = _apart(functools.partial(padded, down=conv.down, across=conv.across), x)
        # One reduction for all taps reads the maps once.
        terms = [tap * y for tap in shifted(x, conv.down, conv.across)]
        add = functools.partial(jax.tree.map, jnp.add)
        gradient = jnp.stack(jax.lax.reduce(terms, [0.0] * len(terms), add, (0, 1, 2)))
    else:
        y = y.reshape(-1, conv.outputs)
        x = patches(x, conv.down, conv.across).reshape(len(y), -1)
        # Something must be transposed, and it is whichever costs least.
        if len(y) <= conv.outputs or conv.dtype == jnp.bfloat16:
            gradient = product(written_transpose(x), y.astype(conv.dtype), on_cpu=True)
        elif x.shape[1] <= conv.outputs:
            gradient = x.T @ y
        else:
            gradient = jax.lax.optimization_barrier(y.T @ x).T
    return gradient.reshape(conv.kernel_shape).astype(conv.dtype)


def _suits_xla(conv: Convolution) -> bool:
    """Whether XLA's own convolution gives y at the machine's rate, and so saves the patches."""
    taps = conv.down.size * conv.across.size
    is_large = min(conv.output_pixels) >= max(8, conv.down.reach, conv.across.reach)
    wants_bfloat16 = conv.dtype == jnp.bfloat16 and conv.inputs > 3
    return taps > 1 and taps * conv.inputs >= 64 and is_large and not wants_bfloat16


def _shifted_products(conv: Convolution, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Applies a depthwise kernel to an x that is padded."""
    taps, weights = shifted(x, conv.down, conv.across), kernel.reshape(-1, conv.outputs)
    return functools.reduce(jnp.add, map(jnp.multiply, taps, weights))


def _apart(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Keeps a step out of XLA's fusions, which may repeat it or read its input out of order."""
    return set_xla_metadata(jax.jit(function)(*arrays), inlineable="false")


def _three_by_three(conv: Convolution, form: str, x: jax.Array, layout: jax.Array) -> jax.Array:
    if form == "winograd":
        return winograd.convolve(x, layout, conv.down, conv.across)
    # One product applies all three rows of the kernel to every row of the map, and the results are
    # shifted and summed. That copies the input three times, where patches copy it nine times.
    (x,) = Window(padding=conv.down.padding).taps(x.astype(layout.dtype), axis=1)
    # As floats, XLA would widen the three copies to float32 before it joined them.
    bits = [tap.view(jnp.uint16) for tap in conv.across.taps(x, axis=2)]
    y = product(jnp.concatenate(bits, axis=-1).view(layout.dtype), layout, on_cpu=True)
    top, middle, bottom = jnp.split(y, 3, axis=-1)
    return top[:, :-2] + middle[:, 1:-1] + bottom[:, 2:]


def _by_rows(kernel: jax.Array) -> jax.Array:
    """Lays out a kernel [3, 3, I, O] as [3 * I, 3 * O]."""
    return kernel.transpose(1, 2, 0, 3).reshape(3 * kernel.shape[2], -1)


def _mirrored(kernel: jax.Array) -> jax.Array:
    return kernel[::-1, ::-1].swapaxes(2, 3)


def _unrolled(conv: Convolution, kernel: jax.Array) -> jax.Array:
    """Returns the matrix [H * W * I, H' * W' * O] of the convolution on flattened maps."""
    count = math.prod(conv.pixels)
    dots = jnp.eye(count, dtype=kernel.dtype).reshape(count, *conv.pixels, 1)
    under = patches(dots, conv.down, conv.across)  # Is pixel p under tap t of output (h, w)?
    matrix = jnp.einsum("phwt,tio->pihwo", under, kernel.reshape(-1, *kernel.shape[2:]))
    return matrix.reshape(count * conv.inputs, -1)


_LAYOUTS = {"winograd": winograd.transform, "rows": _by_rows}


# The primitive. Its operands are the two known arrays in the order of `_ROLES`, then any layouts.


def _solve(
    unknown: str, conv: Convolution, known: dict[str, jax.Array], layouts: Sequence[jax.Array] = ()
) -> jax.Array:
    operands = [known[role] for role in _known(unknown)]
    return _primitive.bind(*operands, *layouts, unknown=unknown, conv=conv)


def _known(unknown: str) -> list[str]:
    return [role for role in _ROLES if role != unknown]


def _compute(*operands: jax.Array, unknown: str, conv: Convolution) -> jax.Array:
    forms: dict[str, Callable[..., jax.Array]] = {
        "y": _outputs,
        "x": _input_gradient,
        "kernel": _kernel_gradient,
    }
    compute = functools.partial(forms[unknown], conv)
    is_strided = max(conv.down.stride, conv.across.stride) > 1
    apart = {
        "x": conv.depthwise or is_strided,
        "kernel": conv.form(len(operands[0])) != "winograd",  # Which shares tiles with x's.
    }
    return _apart(compute, *operands) if apart.get(unknown) else compute(*operands)


def _result_type(
    first: jax.core.ShapedArray,
    second: jax.core.ShapedArray,
    *layouts: jax.core.ShapedArray,
    unknown: str,
    conv: Convolution,
) -> jax.core.ShapedArray:
    if unknown == "kernel":
        return first.update(shape=conv.kernel_shape, dtype=conv.dtype)
    if unknown == "x":
        return second.update(shape=(second.shape[0], *conv.pixels, conv.inputs))
    return first.update(shape=(first.shape[0], *conv.output_pixels, conv.outputs))


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], *, unknown: str, conv: Convolution
) -> tuple[jax.Array, jax.Array]:
    """The result is linear in each of the known arrays. The layouts only repeat the kernel."""
    known, layouts = dict(zip(_known(unknown), operands, strict=False)), operands[2:]
    terms = [
        _solve(unknown, conv, known | {role: tangent}, () if role == "kernel" else layouts)
        for role, tangent in zip(known, tangents, strict=False)
        if not isinstance(tangent, ad.Zero)
    ]
    return _solve(unknown, conv, known, layouts), functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: jax.Array, *operands: jax.Array, unknown: str, conv: Convolution
) -> list[jax.Array | None]:
    known = dict(zip(_known(unknown), operands, strict=False))
    known[unknown] = ad.instantiate_zeros(cotangent)
    results: list[jax.Array | None] = [None] * len(operands)
    for i, role in enumerate(_known(unknown)):
        if ad.is_undefined_primal(operands[i]):
            results[i] = _solve(role, conv, known, operands[2:])
    return results


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, unknown: str, conv: Convolution
) -> tuple[jax.Array, int]:
    """Lanes that share the kernel form one batch of images. Lanes with their own take turns."""
    known = dict(zip(_known(unknown), operands, strict=False))
    lanes = {
        role: jnp.moveaxis(known[role], axis, 0)
        for role, axis in zip(known, axes, strict=False)
        if axis is not None
    }
    if unknown != "kernel" and "kernel" not in lanes:
        ((role, images),) = lanes.items()
        merged = jax.lax.collapse(images, 0, 2)
        result = _solve(unknown, conv, known | {role: merged}, operands[2:])
        return result.reshape(*images.shape[:2], *result.shape[1:]), 0
    if len(next(iter(lanes.values()))) == 1:  # Without the copies of a loop.
        return _solve(unknown, conv, known | jax.tree.map(lambda a: a[0], lanes))[None], 0
    return jax.lax.map(lambda lane: _solve(unknown, conv, known | lane), lanes), 0


_primitive = core.Primitive("cpu_convolution")
_primitive.def_impl(jax.jit(_compute, static_argnames=("unknown", "conv")))
_primitive.def_abstract_eval(_result_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_compute, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
