"""Reads pretrained weights, and maps them strictly onto a module's variables."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, which some checkpoints use.
import numpy as np
import safetensors

from fedjax_dp import files, placeholders
from fedjax_dp.aliases import PyTree
from fedjax_dp.arrays import aligned_empty
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.models import hub
from fedjax_dp.models.backbone import unflatten

# What DataParallel, torch.compile and a classifier around the backbone put before each key.
_WRAPPERS = r"^((module|_orig_mod)\.)*"
_PREFIX = r"((resnet|bit|vit|dinov2|dinov2_with_registers|vision_model|text_model)\.)?"
_TORCH_NAME = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def read_tensors(path: Path, text_tower: bool = False) -> dict[str, np.ndarray]:
    """Reads the image network's tensors by key, or the text tower's, from a file or its shards."""
    only = _WRAPPERS + ("(text_|logit_)" if text_tower else r"(?!(\w+\.)*(text_|logit_))")
    tensors = {}
    for shard in hub.shards(path):
        for stored, tensor in _read(shard, only).items():
            if (key := re.sub(_WRAPPERS + _PREFIX, "", stored)) in tensors:
                raise InputError(f"{path} holds the tensor {key} twice. Keep one.")
            tensors[key] = tensor
    return tensors


def _read(path: Path, only: str) -> dict[str, np.ndarray]:
    if path.suffix in hub.PICKLES:
        raise InputError(
            f"{path} is a pickle, which can run code when it is opened. Convert it to safetensors."
        )
    placeholders.refuse(path)
    # safetensors, zipfile and NumPy's header parser raise many kinds of error.
    with explained(f"{path} is not a complete checkpoint", Exception):
        if path.suffix != ".npz":
            with safetensors.safe_open(path, "np") as stored:
                keys = stored.keys()
                return {key: stored.get_tensor(key) for key in keys if re.match(only, key)}
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as npz:
            entries = npz.zip.infolist() if npz.zip else []
            files.check_unpacked(path, sum(e.file_size for e in entries), "Use safetensors.")
            return {key: npz[key] for key in npz if re.match(only, key)}


def rewritten(key: str, rewrites: Mapping[str, str]) -> str:
    """`rewrites` has regular expressions and their replacements, which are applied in order."""
    for pattern, replacement in rewrites.items():
        key = re.sub(pattern, replacement, key)
    return key


def torch_key(path: str) -> str:
    """params/layer1/bn1/scale -> layer1.bn1.weight"""
    _, *modules, leaf = path.split("/")
    return ".".join([*modules, _TORCH_NAME.get(leaf, leaf)])


def from_torch_layout(path: str, tensor: np.ndarray) -> np.ndarray:
    """PyTorch keeps kernels as [O, I, H, W] or [O, I]; Flax as [H, W, I, O] or [I, O]."""
    if not path.endswith("kernel"):
        return tensor
    return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T


def import_strictly(
    file: Path,
    tensors: dict[str, np.ndarray],
    shapes: dict[str, tuple[int, ...]],
    key_of: Callable[[str], str],
    unused: str,
    convert: Callable[[str, np.ndarray], np.ndarray] = from_torch_layout,
) -> dict[str, PyTree]:
    """Fills every variable from `tensors`, or fails and names the tensor.

    Args:
        file: where the tensors came from, for messages.
        tensors: the checkpoint. Each is taken out as it is used, so that memory holds one copy.
        shapes: the variables to fill, by path.
        key_of: a variable's path -> its key in the checkpoint.
        unused: a regular expression for keys that the module has no use for.
        convert: a variable's path and its tensor -> the tensor in the module's layout.
    """
    keys = {path: key_of(path) for path in shapes}
    missing = sorted(set(keys.values()) - set(tensors))
    extra = sorted(k for k in set(tensors) - set(keys.values()) if not re.fullmatch(unused, k))
    if missing or extra:
        problems = [f"it lacks {some(missing)}"] if missing else []
        problems += [f"it has the unexpected {some(extra)}"] if extra else []
        raise InputError(f"{file} does not fit model.backbone: {'; '.join(problems)}.")
    variables = {}
    for path, key in keys.items():
        tensor = tensors.pop(key)
        converted = convert(path, tensor)
        if converted.shape != shapes[path]:
            raise InputError(
                f"{file}: tensor {key} has the shape {tensor.shape}, which does not fit "
                f"{path} {shapes[path]}. Check model.backbone."
            )
        value = aligned_empty(converted.shape, np.float32)
        value[...] = converted
        if not np.isfinite(value).all():
            raise InputError(f"{file}: tensor {key} holds NaN or infinite values.")
        variables[path] = value
    return unflatten(variables)
