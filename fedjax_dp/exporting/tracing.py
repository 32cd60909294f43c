"""Translates a JAX function into a `Graph`: float32 nodes that each format writes in its own words.

JAX itself computes whatever depends on the weights alone, so only the primitives that touch the
input need a rule. A rule raises NotImplementedError for an option that it cannot express.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedjax_dp.aliases import Json, Params
from fedjax_dp.errors import InputError

# The models take `len(x)`, so JAX cannot trace them with a symbolic batch size. They are traced
# with this prime, for which no memory is needed, and any length that it divides follows the batch.
BATCH = 1_000_003

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    """Names a value in the graph. `array` holds a constant, and is None for anything else."""

    name: str
    shape: Shape
    array: np.ndarray | None = None


class Node(NamedTuple):
    """Applies an `op`, named as in ONNX. In the option "shape", -1 follows the batch size."""

    op: str
    inputs: list[str]
    output: str
    options: dict[str, list[int]]


@dataclasses.dataclass
class Graph:
    """Lists nodes in order, of which the last gives the result. All names are identifiers."""

    input: Tensor
    nodes: list[Node] = dataclasses.field(default_factory=list)
    weights: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def add(
        self, op: str, inputs: Sequence[Tensor], result: Sequence[int], **options: Sequence[int]
    ) -> Tensor:
        """Appends a node whose output has the shape `result`."""
        numbers = {key: [int(n) for n in values] for key, values in options.items()}
        if any(n > 0 and n % BATCH == 0 for values in numbers.values() for n in values):
            raise NotImplementedError("across the batch")
        node = Node(op, [self._use(x) for x in inputs], f"t{len(self.nodes)}", numbers)
        self.nodes.append(node)
        return Tensor(node.output, tuple(result))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.array is not None:
            return constant(x.name, x.array.reshape(shape))
        lengths = [n if n % BATCH else -1 for n in shape]
        return x if x.shape == tuple(shape) else self.add("Reshape", [x], shape, shape=lengths)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if x.array is not None:
            return constant(x.name, x.array.transpose(order))
        shape = [x.shape[axis] for axis in order]
        return x if list(order) == sorted(order) else self.add("Transpose", [x], shape, perm=order)

    def _use(self, x: Tensor) -> str:
        """Returns the name that nodes know `x` by, and adds a new constant to the weights."""
        if x.array is None:
            return x.name
        array = np.asarray(x.array, np.float32, order="C")
        name = "w_" + re.sub(r"[^A-Za-z0-9]", "_", x.name or "_".join(map(str, array.flat[:1])))
        while not np.array_equal(self.weights.setdefault(name, array), array, equal_nan=True):
            name += f"_{len(self.weights)}"
        return name


def constant(name: str, value: object) -> Tensor:
    array = np.asarray(value)
    return Tensor(name, array.shape, array)


# The primitives that wrap a function, and the option that holds it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_ELEMENTWISE = {
    "abs": "Abs",
    "add": "Add",
    "div": "Div",
    "erf": "Erf",
    "exp": "Exp",
    "log": "Log",
    "logistic": "Sigmoid",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}


def trace(function: Callable[[Params, jax.Array], jax.Array], weights: Params, row: Shape) -> Graph:
    """Returns the graph of `function(weights, x)`, for float32 x [N, *row] with any N."""
    graph = Graph(Tensor("x", (BATCH, *row)))
    jaxpr = jax.make_jaxpr(function)(weights, jax.ShapeDtypeStruct(graph.input.shape, jnp.float32))
    constants = [constant(name, weights[name]) for name in sorted(weights)]  # JAX's order.
    (result,) = _follow(graph, jaxpr, [*constants, graph.input])
    graph.add("Identity", [result], result.shape)
    return graph


def _follow(
    graph: Graph, jaxpr: core.ClosedJaxpr | core.Jaxpr, arguments: list[Tensor]
) -> list[Tensor]:
    known: dict[core.Var, Tensor] = {}
    if isinstance(jaxpr, core.ClosedJaxpr):
        constants = [constant("", value) for value in jaxpr.consts]
        known = dict(zip(jaxpr.jaxpr.constvars, constants, strict=True))
        jaxpr = jaxpr.jaxpr
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: core.Var | core.Literal) -> Tensor:
        if isinstance(atom, core.Literal):
            return constant("", np.asarray(atom.val, _type(atom).dtype))
        return known[atom]

    for equation in jaxpr.eqns:
        results = _translate(graph, equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _translate(graph: Graph, equation: core.JaxprEqn, inputs: list[Tensor]) -> list[Tensor]:
    primitive, options = equation.primitive, equation.params
    if primitive.name in _CALLS:
        return _follow(graph, options[_CALLS[primitive.name]], inputs)
    if not equation.outvars:  # Such as `jax.debug.print`.
        return []
    result = _type(equation.outvars[0])
    if all(x.array is not None for x in inputs) and all(n % BATCH for n in result.shape):
        values = primitive.bind(*(x.array for x in inputs), **options)
        name = next((x.name for x in inputs if x.name), "")
        return [constant(name, value) for value in jax.tree.leaves(values)]
    try:
        if not jnp.issubdtype(result.dtype, jnp.floating):
            raise NotImplementedError(f"with a result of {result.dtype}")
        return [_apply(graph, primitive.name, inputs, result.shape, options)]
    except NotImplementedError as error:
        raise InputError(
            f"The model cannot be exported: it uses JAX's `{primitive.name}` {error}. Write that "
            "step with arithmetic, products, convolutions, sums, maxima, slices and reshaping."
        ) from error


def _type(atom: core.Var | core.Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, atom.aval)


def _apply(graph: Graph, name: str, inputs: list[Tensor], shape: Shape, options: Json) -> Tensor:
    """Adds the nodes for the primitive `name`, whose result has this `shape`."""
    x = inputs[0] if inputs else graph.input  # `iota` has none, and is refused below.
    axes = range(len(x.shape))
    match name:
        case "max" if inputs[1].shape == () and inputs[1].array == 0:
            return graph.add("Relu", [x], shape)  # Runtimes fuse that into a convolution.
        case _ if name in _ELEMENTWISE:
            return graph.add(_ELEMENTWISE[name], inputs, shape)
        case "convert_element_type" | "stop_gradient":  # All activations are float32.
            return x
        case "rsqrt":
            return graph.add("Reciprocal", [graph.add("Sqrt", inputs, shape)], shape)
        case "integer_pow" | "square":
            return graph.add("Pow", [x, constant("", float(options.get("y", 2)))], shape)
        case "reduce_max" | "reduce_sum":
            op = "ReduceMax" if name == "reduce_max" else "ReduceSum"
            return graph.add(op, inputs, shape, axes=options["axes"]) if options["axes"] else x
        case "squeeze":
            return graph.reshape(x, shape)
        case "reshape":
            return graph.reshape(graph.transpose(x, options["dimensions"] or axes), shape)
        case "transpose":
            return graph.transpose(x, options["permutation"])
        case "concatenate":
            return graph.add("Concat", inputs, shape, axis=[options["dimension"]])
        case "broadcast_in_dim":
            return _broadcast(graph, x, shape, options["broadcast_dimensions"])
        case "tile":
            if any(old not in (1, new) for old, new in zip(x.shape, shape, strict=True)):
                raise NotImplementedError("on an axis that is longer than 1")
            return _broadcast(graph, x, shape, axes)
        case "slice":
            return _slice(graph, x, shape, options)
        case "pad":
            return _pad(graph, x, inputs[1], options)
        case "dot_general":
            return _dot(graph, inputs, shape, options)
        case "conv_general_dilated":
            return _convolve(graph, inputs, shape, options)
        case "reduce_window_max":
            return _max_pool(graph, x, shape, options)
    raise NotImplementedError("on its input")


def _broadcast(graph: Graph, x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    """Repeats `x` to fill `shape`, of which it has these `axes`."""
    lengths = dict(zip(axes, x.shape, strict=True))
    x = graph.reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))])
    if x.shape == shape:
        return x
    target = [-1 if n == BATCH else n for n in shape]
    return graph.add("Expand", [x, graph.input], shape, shape=target)


def _slice(graph: Graph, x: Tensor, shape: Shape, options: Json) -> Tensor:
    cut = [axis for axis, length in enumerate(shape) if length != x.shape[axis]]
    strides = options["strides"] or [1] * len(shape)
    every = options["start_indices"], options["limit_indices"], strides
    starts, ends, steps = ([indices[axis] for axis in cut] for indices in every)
    if not cut:
        return x
    return graph.add("Slice", [x], shape, starts=starts, ends=ends, axes=cut, steps=steps)


def _pad(graph: Graph, x: Tensor, fill: Tensor, options: Json) -> Tensor:
    if fill.array is None or any(between for _, _, between in options["padding_config"]):
        raise NotImplementedError("between elements, or with a computed value")
    if fill.array == 0:  # ONNX Runtime 1.20 merges exact zeros into a max pool, which ignores them.
        fill = constant("", 1e-30)
    return _padded(graph, x, [widths[:2] for widths in options["padding_config"]], fill)


def _dot(graph: Graph, inputs: list[Tensor], shape: Shape, options: Json) -> Tensor:
    """As [*shared, M, K] @ [*shared, K, N], where K holds the summed axes."""

    def arranged(side: int) -> Tensor:
        x = inputs[side]
        summed, shared = (axes[side] for axes in options["dimension_numbers"])
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *shared)]
        groups = [summed, free] if side else [free, summed]
        merged = [math.prod(x.shape[axis] for axis in group) for group in groups]
        if not side and not shared and free:  # A matrix on the right takes any leading axes.
            merged[:1] = [x.shape[axis] for axis in free]
        moved = graph.transpose(x, [*shared, *groups[0], *groups[1]])
        return graph.reshape(moved, [*(x.shape[axis] for axis in shared), *merged])

    left, right = arranged(0), arranged(1)
    product = graph.add("MatMul", [left, right], (*left.shape[:-1], right.shape[-1]))
    return graph.reshape(product, shape)


def _convolve(graph: Graph, inputs: list[Tensor], shape: Shape, options: Json) -> Tensor:
    if len(shape) != 4 or max(*options["lhs_dilation"], options["batch_group_count"]) > 1:
        raise NotImplementedError("other than as a plain convolution in two dimensions")
    to_nchw, to_oihw, result_to_nchw = options["dimension_numbers"]
    x, kernel = graph.transpose(inputs[0], to_nchw), graph.transpose(inputs[1], to_oihw)
    before, after = zip(*options["padding"], strict=True)
    if before != after or min(before) < 0:
        x = _padded(graph, x, [(0, 0), (0, 0), *options["padding"]], constant("", 0.0))
        before = (0, 0)
    y = graph.add(
        "Conv",
        [x, kernel],
        [shape[axis] for axis in result_to_nchw],
        strides=options["window_strides"],
        pads=[*before, *before],
        dilations=options["rhs_dilation"],
        group=[options["feature_group_count"]],
    )
    return graph.transpose(y, np.argsort(result_to_nchw).tolist())


def _max_pool(graph: Graph, x: Tensor, shape: Shape, options: Json) -> Tensor:
    window, strides = options["window_dimensions"], options["window_strides"]
    dilation = max(*options["base_dilation"], *options["window_dilation"])
    if len(shape) < 4 or max(*window[:-3], window[-1], *strides[:-3], strides[-1], dilation) > 1:
        raise NotImplementedError("other than over the pixels of [N, H, W, C]")
    x = _padded(graph, x, options["padding"], constant("", -np.inf))
    n, (height, width) = math.prod(x.shape[:-3]), shape[-3:-1]
    y = graph.add(
        "MaxPool",
        [graph.transpose(graph.reshape(x, (n, *x.shape[-3:])), (0, 3, 1, 2))],
        (n, x.shape[-1], height, width),
        kernel_shape=window[-3:-1],
        strides=strides[-3:-1],
    )
    return graph.reshape(graph.transpose(y, (0, 2, 3, 1)), shape)


def _padded(graph: Graph, x: Tensor, widths: Sequence[Sequence[int]], fill: Tensor) -> Tensor:
    """`widths` has (before, after) for each axis."""
    before, after = zip(*widths, strict=True)
    shape = [n + sum(width) for n, width in zip(x.shape, widths, strict=True)]
    return graph.add("Pad", [x, fill], shape, pads=before + after) if any(before + after) else x
