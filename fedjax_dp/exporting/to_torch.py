"""model.py and its weights. The code holds numbers and names of ours, and no text of the user's."""

import importlib.resources
import itertools

import jinja2
import safetensors.numpy

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.exporting import to_pixels
from fedjax_dp.exporting.tracing import Graph, Node

_FUNCTIONS = ("Abs", "Erf", "Exp", "Log", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Tanh")
_EXPRESSIONS = {op: f"torch.{op.lower()}({{0}})" for op in _FUNCTIONS} | {
    "Add": "{0} + {1}",
    "Conv": "F.conv2d({0}, {1}, None, {strides}, [{pads[0]}, {pads[1]}], {dilations}, {group[0]})",
    "Div": "{0} / {1}",
    "Identity": "{0}",
    "MatMul": "{0} @ {1}",
    "Max": "torch.maximum({0}, {1})",
    "MaxPool": "F.max_pool2d({0}, {kernel_shape}, {strides})",
    "Min": "torch.minimum({0}, {1})",
    "Mul": "{0} * {1}",
    "ReduceMax": "{0}.amax({axes})",
    "ReduceSum": "{0}.sum({axes})",
    "Reshape": "{0}.reshape({shape})",
    "Sub": "{0} - {1}",
    "Transpose": "{0}.permute({perm})",
}


def write(graph: Graph, description: Json) -> dict[str, bytes]:
    """The files' contents by name."""
    text = (importlib.resources.files(__package__) / "templates/model.py.jinja").read_text()
    template = jinja2.Template(text, trim_blocks=True, keep_trailing_newline=True)
    code = template.render(
        statements=_statements(graph),
        row=graph.input.shape[1:],
        takes=description["input"],
        to_pixels=to_pixels.code,
        multi_label=description["multi_label"],
    )
    weights = safetensors.numpy.save(graph.weights, {"fedjax_dp": files.to_json(description)})
    return {"model.py": code.encode(), "weights.safetensors": weights}


def _statements(graph: Graph) -> list[str]:
    """Variables are used again once their values are not needed, so that Python frees those."""
    last_use = {name: i for i, node in enumerate(graph.nodes) for name in node.inputs}
    fixed = {graph.input.name: "x"} | {name: f'w["{name}"]' for name in graph.weights}
    live: dict[str, str] = {}
    statements = []
    for i, node in enumerate(graph.nodes):
        expression = _expression(graph, node, [live.get(n) or fixed[n] for n in node.inputs])
        live = {name: variable for name, variable in live.items() if last_use.get(name, 0) > i}
        variable = next(f"v{n}" for n in itertools.count() if f"v{n}" not in live.values())
        live[node.output] = variable
        statements.append(f"{variable} = {expression}")
    return [*statements[:-1], f"return {expression}"]


def _expression(graph: Graph, node: Node, inputs: list[str]) -> str:
    options = node.options
    if node.op == "Concat":
        return f"torch.cat([{', '.join(inputs)}], {options['axis'][0]})"
    if node.op == "Expand":
        lengths = (f"{inputs[1]}.shape[0]" if n < 0 else str(n) for n in options["shape"])
        return f"{inputs[0]}.expand({', '.join(lengths)})"
    if node.op == "Pad":  # PyTorch lists the last axis first, and takes no tensor as the value.
        pads, rank = options["pads"], len(options["pads"]) // 2
        widths = [n for axis in reversed(range(rank)) for n in pads[axis::rank]]
        return f'F.pad({inputs[0]}, {widths}, value=float("{graph.weights[node.inputs[1]]}"))'
    if node.op == "Pow":  # With a number as the exponent, squares and cubes are far faster.
        return f"{inputs[0]} ** {graph.weights[node.inputs[1]]}"
    if node.op == "Slice":
        columns = (options[key] for key in ("axes", "starts", "ends", "steps"))
        cuts = {axis: f"{a}:{b}:{step}" for axis, a, b, step in zip(*columns, strict=True)}
        return f"{inputs[0]}[{', '.join(cuts.get(axis, ':') for axis in range(max(cuts) + 1))}]"
    return _EXPRESSIONS[node.op].format(*inputs, **options)
