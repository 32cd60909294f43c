"""Finds pretrained weights, reads them, and maps them strictly onto a module's variables."""

import re
from collections.abc import Callable
from pathlib import Path

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16, which some checkpoints use.
import numpy as np
import safetensors.numpy

from fedjax_dp import files
from fedjax_dp.aliases import PyTree
from fedjax_dp.arrays import aligned_empty
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.models.backbone import unflatten

_HUB_FILE = "model.safetensors"
_PICKLES = (".pth", ".pt", ".bin", ".ckpt", ".pkl")
_TORCH_NAME = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_SUFFIXES = (".safetensors", ".npz", *_PICKLES)


def locate(weights: str) -> Path:
    """The local file for a path, a folder or a Hugging Face hub id, downloaded if need be."""
    path = files.user_path(weights)
    if path.is_dir():
        found = [*path.glob(_HUB_FILE)]
        found = found or [*path.glob("[!.]*.safetensors"), *path.glob("[!.]*.npz")]
        if len(found) != 1:
            raise InputError(
                f"model.weights: {path} holds {len(found)} checkpoints. Name the one to use."
            )
        return found[0]
    if path.exists():
        return path
    if path.suffix in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", weights):
        raise InputError(
            f"model.weights: {weights} does not exist. Give a .safetensors or .npz file, a folder "
            "that holds one, or a Hugging Face id such as timm/resnet18.a1_in1k."
        )
    return _download(weights)


def _download(repository: str) -> Path:
    import huggingface_hub  # Slow to import, and not needed for local files.

    # A copy in the cache wins, so that runs start offline and weights never change under a study.
    cached = huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # The client passes on the errors of whichever HTTP library it has.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot download the weights {repository}: {reason}\n"
            f"Fetch https://huggingface.co/{repository}/resolve/main/{_HUB_FILE} on a machine "
            "with a network, copy it here and pass --config.model.weights=PATH_TO_THE_FILE."
        ) from error


def read_tensors(path: Path, prefix: str = "") -> dict[str, np.ndarray]:
    """The tensors by key. `prefix` is what a classifier's checkpoint puts before its backbone."""
    if path.suffix in _PICKLES:
        raise InputError(
            f"{path} is a pickle, which can run code when it is opened. Convert it to safetensors."
        )
    # safetensors, zipfile and NumPy's header parser raise many kinds of error.
    with explained(f"{path} is not a complete checkpoint", Exception):
        if path.suffix == ".npz":
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as npz:
                entries = npz.zip.infolist() if npz.zip else []
                files.check_unpacked(path, sum(e.file_size for e in entries), "Use safetensors.")
                tensors = dict(npz)
        else:
            tensors = safetensors.numpy.load_file(path)
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}


def torch_key(path: str) -> str:
    """params/layer1/bn1/scale -> layer1.bn1.weight"""
    _, *modules, leaf = path.split("/")
    return ".".join([*modules, _TORCH_NAME.get(leaf, leaf)])


def from_torch_layout(tensor: np.ndarray) -> np.ndarray:
    """PyTorch keeps kernels as [O, I, H, W] or [O, I]; Flax as [H, W, I, O] or [I, O]."""
    return tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T


def import_strictly(
    file: Path,
    tensors: dict[str, np.ndarray],
    shapes: dict[str, tuple[int, ...]],
    key_of: Callable[[str], str],
    convert: Callable[[str, np.ndarray], np.ndarray],
    unused: str,
) -> dict[str, PyTree]:
    """Fills every variable from `tensors`, or fails and names the tensor.

    Args:
        file: where the tensors came from, for messages.
        tensors: the checkpoint. Each is taken out as it is used, so that memory holds one copy.
        shapes: the variables to fill, by path.
        key_of: a variable's path -> its key in the checkpoint.
        convert: a variable's path and its tensor -> the tensor in the module's layout.
        unused: a regular expression for keys that the module has no use for.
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
