"""ResNet-18 on a checkpoint in PyTorch's layout, with channels first."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def random_checkpoint(seed=0):
    rng = np.random.default_rng(seed)
    tensors = {"fc.weight": np.zeros((10, 512)), "fc.bias": np.zeros(10)}

    def add(conv, norm, inputs, outputs, size):
        shape = (outputs, inputs, size, size)
        tensors[f"{conv}.weight"] = rng.standard_normal(shape, np.float32) / (size * inputs**0.5)
        tensors[f"{norm}.weight"] = rng.uniform(0.5, 1.5, outputs) * rng.choice([-1, 1], outputs)
        tensors[f"{norm}.bias"] = rng.normal(0, 0.2, outputs)
        tensors[f"{norm}.running_mean"] = rng.normal(0, 0.2, outputs)
        tensors[f"{norm}.running_var"] = rng.uniform(0.5, 1.5, outputs)

    add("conv1", "bn1", 3, 64, 7)
    inputs = 64
    for layer, width in enumerate((64, 128, 256, 512), start=1):
        for block in (f"layer{layer}.0", f"layer{layer}.1"):
            add(f"{block}.conv1", f"{block}.bn1", inputs, width, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            if inputs != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", inputs, width, 1)
            inputs = width
    tensors = {key: value.astype(np.float32) for key, value in tensors.items()}
    return tensors | {"bn1.num_batches_tracked": np.array(7)}


def windows(x, size, stride, fill):
    pad = size // 2
    x = np.pad(x, ((0, 0), (0, 0), (pad, pad), (pad, pad)), constant_values=fill)
    return sliding_window_view(x, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]


def convolve(x, kernel, stride):
    patches = windows(x, kernel.shape[-1], stride, 0)
    return np.einsum("nihwab,oiab->nohw", patches, kernel.astype(float), optimize=True)


def features(tensors, images):
    """Normalised images [N, H, W, 3] -> [N, 512]."""
    return stage(tensors, images, 4).mean(axis=(2, 3))


def stage(tensors, images, last):
    """Normalised images [N, H, W, 3] -> the map [N, C, h, w] after a stage."""

    def unit(x, conv, norm, stride=1):
        x = convolve(x, tensors[f"{conv}.weight"], stride)
        weight, bias, mean, var = (
            tensors[f"{norm}.{name}"].astype(float)[:, None, None]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        return (x - mean) / np.sqrt(var + 1e-5) * weight + bias

    x = np.maximum(unit(np.moveaxis(images, 3, 1).astype(float), "conv1", "bn1", 2), 0)
    x = windows(x, 3, 2, -np.inf).max(axis=(4, 5))
    for block in (f"layer{layer}.{i}" for layer in range(1, last + 1) for i in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in tensors
        y = np.maximum(unit(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1), 0)
        y = unit(y, f"{block}.conv2", f"{block}.bn2")
        if shrinks:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = np.maximum(x + y, 0)
    return x
