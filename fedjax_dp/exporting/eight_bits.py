"""Stores the kernels of an ONNX model in 8 bits. It looks at the weights alone, and at no data.

The nodes that restore a kernel read only constants, so a runtime folds them as it loads the model.
It then computes in float32, with the same fused operations as for the full weights.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fedjax_dp.exporting.tracing import Graph

_LEAST_SIZE = 4096


def kernels(graph: Graph) -> set[str]:
    """Names the weights that are worth rounding.

    Small kernels, depthwise ones and those that read the image save little and cost most accuracy.
    """
    used = {name for node in graph.nodes if node.op in ("Conv", "MatMul") for name in node.inputs}
    return {
        name
        for name, value in graph.weights.items()
        if name in used and value.size > _LEAST_SIZE and value.shape[1] > 3
    }


def store(graph: onnx.GraphProto, name: str, kernel: np.ndarray) -> None:
    """Adds the tensors and the nodes that give `name`, a kernel [O, I, H, W] or [..., I, O]."""

    def tensor(part: str, value: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(value, f"{name}/{part}"))
        return f"{name}/{part}"

    def node(op: str, inputs: list[str], output: str = "", **attributes: int) -> str:
        output = output or f"{name}/{op}"
        made = graph.node.add(op_type=op, input=inputs, output=[output])
        made.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        return output

    # A whitening is a large diagonal with small corrections, which one scale would round away.
    is_square = kernel.shape == (len(kernel),) * 2
    levels, scales = rounded(kernel - np.diag(kernel.diagonal()) if is_square else kernel)
    floats = node("Cast", [tensor("levels", levels)], to=onnx.TensorProto.FLOAT)
    scaled = node("Mul", [floats, tensor("scales", scales)], "" if is_square else name)
    if is_square:
        ones, values = node("EyeLike", [floats]), tensor("values", kernel.diagonal())
        node("Add", [scaled, node("Mul", [ones, values], f"{name}/diagonal")], name)


def rounded(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns int8 levels, and a scale for each output. Their product is close to the kernel."""
    is_convolution = kernel.ndim == 4
    scales = np.abs(kernel).max(axis=(1, 2, 3) if is_convolution else -2, keepdims=True) / 127
    exact = kernel / np.where(scales > 0, scales, 1)
    # Each tap of a filter makes up for the error of those before it. Neighbouring pixels are
    # alike, so the errors then nearly cancel.
    taps = exact.reshape(-1, np.prod(kernel.shape[2:]) if is_convolution else 1)
    levels = np.diff(np.rint(taps.cumsum(axis=1)), axis=1, prepend=0)
    return levels.clip(-127, 127).astype(np.int8).reshape(kernel.shape), scales
