"""A model file with the backbone that it was trained on."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from fedjax_dp.aliases import Json, Params, PathLike
from fedjax_dp.config.checks import check_combination
from fedjax_dp.config.loading import resolve
from fedjax_dp.config.schema import DataConfig, ModelConfig
from fedjax_dp.data.images import window_of
from fedjax_dp.data.rgb import Window
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.errors import InputError, explained
from fedjax_dp.guarantee import DAMAGE, Guarantee
from fedjax_dp.models import tuning, whitening
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.run.model import inputs
from fedjax_dp.run.model.network import ELSEWHERE, Network, load_network
from fedjax_dp.storage import export


class SavedModel(NamedTuple):
    file: Path
    params: Params
    network: Network | None
    class_names: list[str]
    multi_label: bool
    inputs: DataConfig  # How its data was read.
    description: Json

    @property
    def window(self) -> Window | None:
        """What brought its deep images to 8 bits, and so brings those that it is given."""
        return window_of(self.inputs.window, self.inputs.bit_depth)

    @property
    def whitens(self) -> bool:
        return whitening.MATRIX in self.params

    def in_float32(self) -> "SavedModel":
        """Each runtime rounds to bfloat16 in other places, which changes about 2% of the labels."""
        return self._replace(network=self.network and self.network._replace(dtype="float32"))


def saved_guarantee(file: Path, description: Json) -> Guarantee:
    with explained(f"The guarantee in {file} is damaged", *DAMAGE, cause=repr):
        return Guarantee.from_json(description["privacy"])


def load_saved(
    model: PathLike, weights: PathLike, backbone: str | Backbone | None, machine: Hardware
) -> SavedModel:
    """Loads a model file or a run's model. `weights` and `backbone` are as for `predict`."""
    file = export.model_file(model)
    params, description = export.load_model(file)
    config = resolve({"model": description["model"]}, {"model.weights": weights} if weights else {})
    check_combination(config)
    is_own = config.model.backbone_name == "custom"
    if is_own and backbone is None:
        raise InputError(
            f"{file} has a backbone of its user's own. Pass --backbone=FILE.py:FUNCTION."
        )
    digest, code = description["weights_digest"], backbone if is_own else None
    places = _places_of_the_run(file, digest)
    if weights:
        places["weights"] = config.model.weights
    if isinstance(backbone, str):
        places["backbone"] = backbone
    settings = _with_places(config.model, places, file)
    network = load_network(settings, config.augment, machine, own=code, trained_on=digest)
    if network and network.digest != digest:
        raise InputError(
            f"{file} was trained on other pretrained weights (or config, mean and std) than "
            f"{settings.weights or settings.backbone}. Pass --weights with its own."
        )
    with explained(f"The record of its inputs in {file} is damaged", InputError, *DAMAGE):
        how = inputs.settings_of(description.get("inputs", {}))
    classes, multi_label = description["class_names"], description["multi_label"]
    return SavedModel(file, params, network, classes, multi_label, how, description)


def _places_of_the_run(file: Path, weights_digest: str) -> dict[str, str]:
    """Returns where training found these weights, if the model's run folder is at hand."""
    trials = file.parent.glob(f"../trials/*/{export.NAME}")  # Beside a random search's release.
    for record in map(export.intact_record, [file, *trials]):
        if "places" in record and record["contents"].get("the weights") in (None, weights_digest):
            return dict(record["places"])
    return {}


def _with_places(model: ModelConfig, places: dict[str, str], file: Path) -> ModelConfig:
    """Puts back the paths that a model file leaves out."""
    folder, weights = model.backbone, model.weights
    if weights == ELSEWHERE:
        weights = places.get("weights", ELSEWHERE)
    if folder == ELSEWHERE:
        folder = places.get("backbone", ELSEWHERE)
    if folder != model.backbone and ":" in folder:  # It would be taken for code.
        folder, weights = ELSEWHERE, weights or folder  # `weights` comes first for every file.
    lacks_weights = weights == ELSEWHERE and "weights" not in places
    if lacks_weights or (folder == ELSEWHERE and not weights):
        raise InputError(
            f"{file} was trained on pretrained weights from a local file or folder, and a model "
            "file holds no paths. Give their place with --weights, or give the run's folder."
        )
    return dataclasses.replace(model, backbone=folder, weights=weights)


def check_shapes(saved: SavedModel, model: tuning.Model) -> None:
    needed = {name: value.shape for name, value in model.params.items()}
    if saved.params.keys() & tuning.PROMPT:
        held = tuning.held_shapes(*needed["head/kernel"])
        needed |= {name: held[name] for name in tuning.PROMPT}
    for name in sorted(saved.params.keys() | needed.keys()):
        shape = saved.params[name].shape if name in saved.params else None
        if shape != (wanted := needed.get(name)):
            raise InputError(
                f"{saved.file}: the tensor {name} is {shape or 'missing'}, where these inputs and "
                f"this backbone need {wanted or 'no such tensor'}."
            )
