"""model.onnx: uint8 images [N, H, W, 3], or float32 features [N, D] -> probabilities [N, K]."""

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from fedjax_dp import __version__, files
from fedjax_dp.aliases import Json
from fedjax_dp.errors import InputError
from fedjax_dp.exporting import eight_bits
from fedjax_dp.exporting.tracing import Graph, Node

MAX_BYTES = 2**31 - 2**24  # A protocol buffer holds 2 GiB, and the nodes need a little of that.
_HEADER = '<ir_version: 8, opset_import: ["": 18]>'  # The first opset that can antialias.
_INDEX_INPUTS = {  # Options that ONNX takes as further inputs, in this order.
    "Reshape": ["shape"],
    "ReduceMax": ["axes"],
    "ReduceSum": ["axes"],
    "Slice": ["starts", "ends", "axes", "steps"],
    "Pad": ["pads"],
}
# The products with these weights have names, by which a quantiser can be told to leave them.
_NAMES = {"w_whitening_matrix": "whitening", "w_head_kernel": "head", "w_prompt_kernel": "prompt"}
_CENTRAL_SQUARE = """
    lengths = Shape <start = 1, end = 3> (images)
    shorter = ReduceMin (lengths)
    spare = Sub (lengths, shorter)
    two = Constant <value_int = 2> ()
    starts = Div (spare, two)
    ends = Add (starts, shorter)
    axes = Constant <value_ints = [1, 2]> ()
    square = Slice (images, starts, ends, axes)
"""


def write(graph: Graph, description: Json) -> dict[str, bytes]:
    """The files' contents by name."""
    rounded = eight_bits.kernels(graph) if description["weights"] == "int8" else set()
    size = sum(w.size if name in rounded else w.nbytes for name, w in graph.weights.items())
    if size > MAX_BYTES:
        raise InputError(
            f"The model has {size / 2**30:.2f} GiB of weights, and an ONNX file holds less than "
            "2 GiB. Use --format=torch."
        )
    model = _start(description["input"], len(description["class_names"]))
    for name, value in graph.weights.items():
        if name in rounded:
            eight_bits.store(model.graph, name, value)
        else:
            model.graph.initializer.append(numpy_helper.from_array(value, name))
    for node in graph.nodes:
        model.graph.node.extend(_nodes(node))
    squash = "Sigmoid" if description["multi_label"] else "Softmax"
    model.graph.node.append(helper.make_node(squash, [graph.nodes[-1].output], ["probabilities"]))
    model.producer_name, model.producer_version = "fedjax_dp", __version__
    helper.set_model_props(model, {"fedjax_dp": files.to_json(description)})
    return {"model.onnx": model.SerializeToString()}


def _start(takes: Json, classes: int) -> onnx.ModelProto:
    """The model's signature, and the nodes that make the graph's input `x`."""
    returns = f"=> (float[N, {classes}] probabilities)"
    if takes["kind"] == "features":
        signature = f"(float[N, {takes['width']}] features) {returns}"
        return onnx.parser.parse_model(f"{_HEADER} model {signature} {{ x = Identity(features) }}")
    side, size = takes["resize"], takes["crop"]
    start, mode = (side - size) // 2, takes["interpolation"].removeprefix("bi")
    # With these options, Resize is Pillow's. ONNX's defaults would change many labels.
    # It is given all four sizes, because its option `axes` trips ONNX Runtime's optimiser.
    model = onnx.parser.parse_model(f"""
        {_HEADER} model (uint8[N, H, W, 3] images) {returns}
        <int64[2] sides = {{{side}, {side}}}, int64[2] pixel_axes = {{2, 3}},
         int64[2] first = {{{start}, {start}}}, int64[2] last = {{{start + size}, {start + size}}},
         float black = {{0}}, float white = {{255}}>
        {{
            {_CENTRAL_SQUARE if takes["central_square"] else "square = Identity (images)"}
            planes = Transpose <perm = [0, 3, 1, 2]> (square)
            floats = Cast <to = 1> (planes)
            leading = Shape <end = 2> (floats)
            sizes = Concat <axis = 0> (leading, sides)
            resized = Resize <
                mode = "{mode}", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1
            > (floats, "", "", sizes)
            window = Slice (resized, first, last, pixel_axes)
            clipped = Clip (window, black, white)
            centred = Sub (clipped, mean)
            x = Div (centred, std)
        }}
    """)
    for name in ("mean", "std"):
        per_channel = 255 * np.array(takes[name], np.float32).reshape(3, 1, 1)
        model.graph.initializer.append(numpy_helper.from_array(per_channel, name))
    return model


def _nodes(node: Node) -> list[onnx.NodeProto]:
    if node.op == "Expand":
        return _expand(node)
    indices = {key: f"{node.output}_{key}" for key in _INDEX_INPUTS.get(node.op, [])}
    attributes: Json = {
        key: value[0] if key in ("axis", "group") else value
        for key, value in node.options.items()
        if key not in indices
    }
    if node.op.startswith("Reduce"):
        attributes["keepdims"] = 0
    inputs = [node.inputs[0], *indices.values(), *node.inputs[1:]]
    constants = [_integers(name, node.options[key]) for key, name in indices.items()]
    name = _NAMES.get(node.inputs[-1], node.output)
    return [*constants, helper.make_node(node.op, inputs, [node.output], name, **attributes)]


def _expand(node: Node) -> list[onnx.NodeProto]:
    """The second input gives the batch size."""
    (x, batch), name = node.inputs, f"{node.output}_shape"
    lengths = {f"{name}_{axis}": n for axis, n in enumerate(node.options["shape"])}
    return [
        *(
            helper.make_node("Shape", [batch], [part], end=1) if n < 0 else _integers(part, [n])
            for part, n in lengths.items()
        ),
        helper.make_node("Concat", list(lengths), [name], axis=0),
        helper.make_node("Expand", [x, name], [node.output]),
    ]


def _integers(name: str, values: list[int]) -> onnx.NodeProto:
    value = numpy_helper.from_array(np.array(values, np.int64))
    return helper.make_node("Constant", [], [name], value=value)
