"""Where a run starts, if not from a head of zeros: the class names, or an earlier model."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params
from fedjax_dp.config.schema import SETTINGS, Config
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.errors import InputError, explained, log, some
from fedjax_dp.guarantee import DAMAGE, Guarantee
from fedjax_dp.methods.method import Workload
from fedjax_dp.models import text, tuning
from fedjax_dp.privacy.composition import composed
from fedjax_dp.run.model.network import Network
from fedjax_dp.run.model.saved_model import saved_guarantee
from fedjax_dp.storage import export
from fedjax_dp.storage.checkpoints import Checkpoints
from fedjax_dp.storage.rundir import RunDir

_BY_CLASS = ("head/kernel", "head/bias", *tuning.PROMPT)  # Their last axis is the classes.


class Start(NamedTuple):
    """The first values of a run's tensors, and where they come from.

    Attributes:
        tensors: computes them, once the network is loaded.
        digest: names all that the tensors depend on, beside the settings and the data's classes.
        weights_digest: of the backbone that an earlier model was trained on.
        earlier: the guarantees of the runs that made it, oldest first. Empty if it is public.
        same_data: whether its run folder shows the same training rows in the same order. A model
            file cannot, since a digest of the data would give users away.
        layer: the `model.layer` that its head reads.
    """

    tensors: Callable[[Network | None], Params]
    digest: str
    weights_digest: str = ""
    earlier: tuple[Guarantee, ...] = ()
    same_data: bool = False
    layer: int | str = "last"


def find(config: Config, dataset: Dataset) -> Start | None:
    if config.model.start:
        with explained(f"model.start={config.model.start}", InputError):
            return _earlier_model(config, dataset)
    return _class_names(config, dataset) if config.head.prompt else None


def with_initial_params(workload: Workload, tensors: Params) -> Workload:
    """Puts the `tensors` into the model. A whitening or a prompt that it lacks is held frozen."""
    model = workload.model
    held = {name: value for name, value in tuning.held(tensors).items() if name not in model.params}
    width, classes = model.params["head/kernel"].shape
    wanted = tuning.held_shapes(width, classes) | {k: v.shape for k, v in model.params.items()}
    for name, value in tensors.items():
        if name not in wanted:
            raise InputError(
                f"model.start has a trained {name}, which this run would not train. Keep its "
                "model.tune, or use one that trains more."
            )
        if value.shape != wanted[name]:
            raise InputError(
                f"model.start has a {name} of the shape {value.shape}, and this run needs "
                f"{wanted[name]}. Keep its model settings and its kind of input."
            )
    params = {name: tensors.get(name, value) for name, value in model.params.items()}
    return workload._replace(model=model._replace(frozen=model.frozen | held, params=params))


def _class_names(config: Config, dataset: Dataset) -> Start:
    model, names = config.model, dataset.class_names
    text.check(model.backbone, config.head.prompt, model.weights, dataset.multi_label)
    if all(name.isdigit() for name in names):
        raise InputError(
            f"head.prompt needs class names in words, and these are numbers: {some(names)}. Give "
            "the labels as text."
        )

    def tensors(network: Network | None) -> Params:
        head = text.class_head(model.backbone, config.head.prompt, names, model.weights)
        return dict(zip(tuning.PROMPT, head, strict=True))

    return Start(tensors, text.digest(model.backbone, model.weights))


def _earlier_model(config: Config, dataset: Dataset) -> Start:
    file = export.model_file(config.model.start)
    params, description, digest = _load(file, dataset)
    prompted = description.get("prompt", "")  # A checkpoint lacks the head of the class names.
    if prompted and config.head.prompt != prompted:
        raise InputError(f"It began from the class names. Set head.prompt={prompted!r} as it was.")
    if config.head.prompt and not prompted and tuning.PROMPT_KERNEL not in params:
        raise InputError("It did not start from the class names. Leave head.prompt empty.")
    _check_fit(dataset, params, description)
    params = _for_classes(params, description["class_names"], dataset.class_names)
    weights_digest = description["weights_digest"]
    stored_layer = description["model"].get("layer")
    layer = SETTINGS["model.layer"].checked(stored_layer, "Its layer") or "last"

    def tensors(network: Network | None) -> Params:
        if weights_digest not in (None, network.digest if network else ""):
            raise InputError(
                f"model.start={config.model.start} was trained on other pretrained weights. Set "
                "model.backbone and model.weights as they were."
            )
        if network and network.layer != layer:
            raise InputError(f"model.start reads model.layer={layer}. Set that, or leave it unset.")
        return params | _class_names(config, dataset).tensors(network) if prompted else params

    if config.model.start_is_public:
        return Start(tensors, digest, weights_digest or "", layer=layer)
    claim = saved_guarantee(file, description)
    if claim.search:
        raise InputError(
            "It comes from a random search, whose epsilon cannot be composed with further "
            "rounds. If its users need no protection, set model.start_is_public."
        )
    earlier = (*claim.earlier, dataclasses.replace(claim, earlier=(), composed=None, model=digest))
    with explained("Its guarantee is damaged", *DAMAGE, cause=repr):
        composed(earlier, [None] * len(earlier))
    trained_on = export.run_record(file).get("contents", {}).get("the train data")
    same_data = trained_on == dataset.digests["the train data"]
    return Start(tensors, digest, weights_digest or "", earlier, same_data, layer)


def _load(file: Path, dataset: Dataset) -> tuple[Params, Json, str]:
    """Returns a model's tensors, description and digest. A stopped run's are its checkpoint's."""
    if export.is_intact(file) or not export.run_record(file):
        return *export.load_model(file), files.file_digest(file)
    run = RunDir(file.parent)
    with contextlib.closing(Checkpoints(run.path / "checkpoints")) as checkpoints:
        params = checkpoints.newest_params()
    if not params:
        raise InputError("That run has neither a model nor a checkpoint.")
    # A run folder has only a digest of its classes, so the data must have the same ones.
    contents, stored = run.record["contents"], run.config()
    same_count = params["head/bias"].shape == (len(dataset.class_names),)
    if not same_count or contents.get("the classes") not in (None, dataset.digests["the classes"]):
        raise InputError("That run has not finished, so it can start only one of the same classes.")
    description = {
        "class_names": dataset.class_names,
        "multi_label": dataset.multi_label,
        "weights_digest": contents.get("the weights"),  # A Flower server's folder has none.
        "model": {"layer": run.record.get("layer", stored["model"]["layer"])},
        "privacy": run.guarantee().to_json(),
        "prompt": stored["head"]["prompt"],
    }
    if start := stored["model"]["start"]:  # It may have given a whitening or a prompt to hold.
        first, described, digest = _load(export.model_file(start), dataset)
        if digest != contents["the start"]:
            raise InputError(f"That run's own start is no longer at {start}. Put it back.")
        first = _for_classes(first, described["class_names"], dataset.class_names)
        params, description["prompt"] = tuning.held(first) | params, described.get("prompt", "")
    content = safetensors.numpy.save({name: np.asarray(value) for name, value in params.items()})
    return params, description, hashlib.sha256(content).hexdigest()


def _check_fit(dataset: Dataset, params: Params, description: Json) -> None:
    if description["multi_label"] != dataset.multi_label:
        raise InputError("Of its labels and the data's, only one kind has several to an example.")
    classes = (len(description["class_names"]),)
    whole = all((a in params) == (b in params) for a, b in tuning.HELD_PAIRS)
    whole &= {"head/kernel", "head/bias"} <= params.keys()
    for name, value in params.items():
        whole &= value.dtype == np.float32 and bool(np.isfinite(value).all())
        whole &= name not in _BY_CLASS or value.shape[-1:] == classes
    if not whole:
        raise InputError("Its tensors are damaged. The command that trained it restores it.")


def _for_classes(params: Params, had: list[str], wanted: list[str]) -> Params:
    """Classes are matched by name. A new one starts as the mean of the old ones."""
    column = {name: index for index, name in enumerate(had)}
    if new := [name for name in wanted if name not in column]:
        log.warning("model.start has not learned the class %s.", some(map(repr, new)))
    columns = [column.get(name, len(had)) for name in wanted]

    def matched(tensor: np.ndarray) -> np.ndarray:
        return np.concatenate([tensor, tensor.mean(-1, keepdims=True)], -1)[..., columns]

    return {k: matched(np.asarray(v)) if k in _BY_CLASS else v for k, v in params.items()}
