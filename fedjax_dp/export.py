"""model.safetensors: the trained tensors, with a description in the metadata entry "fedjax_dp".

This is the file that the guarantee covers. It must never hold the seed, or anything that was
computed from training data without noise.
"""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from fedjax_dp import files

FORMAT_VERSION = 1


def save_model(path: Path, params: dict[str, Any], description: dict[str, Any]) -> None:
    tensors = {name: np.ascontiguousarray(value) for name, value in params.items()}
    metadata = {"fedjax_dp": files.to_json({"format_version": FORMAT_VERSION} | description)}
    files.write_atomically(path, safetensors.numpy.save(tensors, metadata))
