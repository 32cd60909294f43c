"""The benchmark's models in PyTorch, with channels last and no gradients for frozen tensors."""

import re
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F


def to_torch_layout(array: np.ndarray, name: str) -> Any:
    tensor = torch.from_numpy(array)
    if tensor.ndim == 4:
        return tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return tensor.T.contiguous() if name.endswith("kernel") else tensor


def from_torch_layout(tensor: Any, name: str) -> np.ndarray:
    array = tensor.detach().numpy()
    if array.ndim == 4:
        return array.transpose(2, 3, 1, 0)
    return array.T if name.endswith("kernel") else array


def dense(w: dict[str, Any], name: str, x: Any) -> Any:
    y = F.linear(x, w[f"{name}/kernel"], w[f"{name}/bias"])
    return y + x @ w[f"{name}/lora_a"] @ w[f"{name}/lora_b"] if f"{name}/lora_a" in w else y


def resnet18(w: dict[str, Any], x: Any) -> Any:
    def unit(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        kernel = w[f"{conv}/kernel"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return F.batch_norm(x, *(w[f"{norm}/{part}"] for part in ("mean", "var", "scale", "bias")))

    x = F.max_pool2d(unit(x.permute(0, 3, 1, 2), "conv1", "bn1", 2).relu_(), 3, 2, 1)
    for block in (f"layer{layer}_{i}" for layer in (1, 2, 3, 4) for i in (0, 1)):
        shrinks = f"{block}/downsample_0/kernel" in w
        y = unit(x, f"{block}/conv1", f"{block}/bn1", 2 if shrinks else 1).relu_()
        y = unit(y, f"{block}/conv2", f"{block}/bn2")
        y += unit(x, f"{block}/downsample_0", f"{block}/downsample_1", 2) if shrinks else x
        x = y.relu_()
    return x.mean(dim=(2, 3))


def vit_b16(w: dict[str, Any], x: Any) -> Any:
    def norm(name: str, x: Any) -> Any:
        return F.layer_norm(x, (768,), w[f"{name}/scale"], w[f"{name}/bias"], 1e-12)

    n, grid = len(x), x.shape[1] // 16
    x = dense(w, "patches", x.reshape(n, grid, 16, grid, 48).transpose(2, 3).reshape(n, -1, 768))
    x = torch.cat([w["token"].expand(n, 1, 768), x], dim=1) + w["positions"]
    for block in (f"block{i}" for i in range(12)):
        y = norm(f"{block}/norm1", x)
        parts = (dense(w, f"{block}/{part}", y) for part in ("query", "key", "value"))
        y = F.scaled_dot_product_attention(*(p.view(n, -1, 12, 64).transpose(1, 2) for p in parts))
        x = x + dense(w, f"{block}/out", y.transpose(1, 2).reshape(x.shape))
        x = x + dense(
            w, f"{block}/fc2", F.gelu(dense(w, f"{block}/fc1", norm(f"{block}/norm2", x)))
        )
    return norm("norm", x[:, 0])


def cifar_cnn(w: dict[str, Any], x: Any) -> Any:
    x = F.conv2d(x.permute(0, 3, 1, 2), w["conv1/kernel"], w["conv1/bias"]).relu_()
    x = F.max_pool2d(F.conv2d(x, w["conv2/kernel"], w["conv2/bias"]).relu_(), 2)
    return dense(w, "dense", x.permute(0, 2, 3, 1).flatten(1)).relu_()


def separable_cnn(w: dict[str, Any], x: Any) -> Any:
    x = x.permute(0, 3, 1, 2)
    for i, stride in enumerate((1, 2, 1, 1, 2)):
        kernel = w[f"conv{i}/kernel"]
        groups = x.shape[1] // kernel.shape[1]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2, groups=groups)
        x = F.group_norm(x, 8, w[f"norm{i}/scale"], w[f"norm{i}/bias"]).relu_()
    return x.mean(dim=(2, 3))


class Classifier(torch.nn.Module):
    """`weights` are the backbone's variables, by their paths in fedjax_dp."""

    def __init__(self, work: Any, weights: Any, shared: dict[str, Any]) -> None:
        super().__init__()
        bodies = {
            "resnet18": (resnet18, 512),
            "vit_b16": (vit_b16, 768),
            "cifar_cnn": (cifar_cnn, 128),
            "separable_cnn": (separable_cnn, 128),
            "none": (None, work.inputs),
        }
        self.body, width = bodies[work.backbone]
        self.tensors: dict[str, Any] = {
            "head/kernel": torch.nn.Parameter(torch.zeros(work.classes, width)),
            "head/bias": torch.nn.Parameter(torch.zeros(work.classes)),
        }
        for path, array in weights.items():
            collection, _, name = path.partition("/")
            tensor = to_torch_layout(array, name)
            trains = collection in ("params", "lora") and re.fullmatch(shared["trainable"], name)
            self.tensors[name] = torch.nn.Parameter(tensor) if trains else tensor
        # Only these are registered, so pfl's optimisers never even visit a frozen tensor.
        for name, tensor in self.tensors.items():
            if tensor.requires_grad:
                self.register_parameter(name, tensor)
        self.mean, self.std = (255 * torch.tensor(shared.get(key, 0.0)) for key in ("mean", "std"))

    def loss(self, x: Any, y: Any) -> Any:
        features = self.body(self.tensors, (x - self.mean) / self.std) if self.body else x
        logits = dense(self.tensors, "head", features)
        return (
            F.binary_cross_entropy_with_logits(logits, y)
            if y.ndim == 2
            else F.cross_entropy(logits, y)
        )

    def metrics(self, x: Any, y: Any) -> dict[str, Any]:
        """pfl insists on this method. The benchmark never evaluates."""
        raise NotImplementedError
