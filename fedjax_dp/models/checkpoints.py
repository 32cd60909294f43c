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

# Regular expressions and their replacements, which are applied in order.
Rewrites = Mapping[str, str | Callable[[re.Match[str]], str]]
_UNUSED = (  # Classifiers, and what only training needs.
    r"(fc|head\.fc|classifier|pooler)\..*|head\.(weight|bias)|(resnet/)?(head|pre_logits)/.*"
    r"|.*(num_batches_tracked|position_ids|mask_token)"
)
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


def key_of(path: str, rewrites: Rewrites, from_torch: bool = True) -> str:
    """Rewrites a variable's path. For PyTorch, params/bn1/scale first becomes bn1.weight."""
    _, *modules, leaf = path.split("/")
    name = [*modules, _TORCH_NAME.get(leaf, leaf) if from_torch else leaf]
    key = ("." if from_torch else "/").join(name)
    for pattern, replacement in rewrites.items():
        key = re.sub(pattern, replacement, key)
    return key


def import_strictly(
    file: Path,
    tensors: dict[str, np.ndarray],
    shapes: dict[str, tuple[int, ...]],
    rewrites: Rewrites,
    from_torch: bool = True,
    reshape: Callable[[str, np.ndarray], np.ndarray] = lambda path, tensor: tensor,
) -> dict[str, PyTree]:
    """Fills every variable from `tensors`, or fails and names the tensor.

    Args:
        file: where the tensors came from, for messages.
        tensors: the checkpoint. Each is taken out as it is used, so that memory holds one copy.
        shapes: the variables to fill, by path.
        rewrites: for `key_of`.
        from_torch: whether it has PyTorch's names, and kernels as [O, I, H, W] or [O, I].
        reshape: a variable's path and its tensor -> the tensor in the module's shape.
    """
    keys = {path: key_of(path, rewrites, from_torch) for path in shapes}
    missing = sorted(set(keys.values()) - set(tensors))
    extra = sorted(k for k in set(tensors) - set(keys.values()) if not re.fullmatch(_UNUSED, k))
    if missing or extra:
        problems = [f"it lacks {some(missing)}"] if missing else []
        problems += [f"it has the unexpected {some(extra)}"] if extra else []
        raise InputError(f"{file} does not fit model.backbone: {'; '.join(problems)}.")
    variables = {}
    for path, key in keys.items():
        converted = tensor = tensors.pop(key)
        if from_torch and path.endswith("kernel"):
            converted = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        converted = reshape(path, converted)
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
