"""model.safetensors: the trained tensors, with a description in the metadata entry "fedjax_dp".

This is the file that the guarantee covers. It must never hold the seed, a path, or anything that
was computed from training data without noise.
"""

import contextlib
import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params, PathLike
from fedjax_dp.errors import InputError, explained
from fedjax_dp.guarantee import DAMAGE
from fedjax_dp.storage import migrate
from fedjax_dp.storage.migrate import FORMAT_VERSION

NAME = "model.safetensors"
_FIELDS = {"model": dict, "class_names": list, "multi_label": bool, "weights_digest": str}


def model_file(model: PathLike) -> Path:
    """Returns the model file of a run folder, or `model` itself if it is no folder."""
    path = files.user_path(model)
    return path / NAME if path.is_dir() else path


def run_record(file: Path) -> Json:
    """Reads run.json of the run that wrote this model file, or gives {} for a file on its own."""
    path = file.with_name("run.json")
    return migrate.read_record(path) if file.name == NAME and path.exists() else {}


def intact_record(file: Path) -> Json:
    """Is `run_record`, but takes a model beside a damaged run.json to be on its own."""
    with contextlib.suppress(InputError):
        return run_record(file)
    return {}


def save_model(path: Path, params: Params, description: Json) -> None:
    tensors = {name: np.ascontiguousarray(value) for name, value in params.items()}
    metadata = {"fedjax_dp": files.to_json({"format_version": FORMAT_VERSION} | description)}
    files.write_atomically(path, safetensors.numpy.save(tensors, metadata), mode=0o600)


def is_intact(path: Path) -> bool:
    """Says whether the file is there, and as long as its header says."""
    try:
        with safe_open(path, "np"):
            return True
    except (OSError, SafetensorError):
        return False


def load_model(path: Path) -> tuple[Params, Json]:
    """Reads the trained tensors, and their description in today's format."""
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. Give a finished run's folder or its model file. A sweep has "
            "a run folder inside for each member, and its report names the chosen ones."
        )
    problem = f"{path} is not a complete model from fedjax_dp"
    damage = (SafetensorError, RecursionError, *DAMAGE)
    fix = ". In a run folder, the command that trained it restores it."
    with explained(problem, *damage, end=fix, cause=repr), safe_open(path, "np") as file:
        description = json.loads((file.metadata() or {})["fedjax_dp"])
        if (version := description["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"its format {version} needs a newer release")
        if wrong := [k for k, kind in _FIELDS.items() if not isinstance(description[k], kind)]:
            raise ValueError(f"its {wrong[0]} is damaged")
        if not all(isinstance(name, str) for name in description["class_names"]):
            raise ValueError("its class_names is damaged")
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return tensors, migrate.description(description, intact_record(path))
