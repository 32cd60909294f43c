"""`fedjax-dp export`: the function that `predict` runs, traced and written for another runtime.

What an export says of its model is picked here by name, so that no seed or path gets in.
"""

import hashlib
import importlib
import importlib.util
import math
import os
from pathlib import Path

import jax

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params, PathLike
from fedjax_dp.engine import hardware
from fedjax_dp.errors import InputError, explained, log, some
from fedjax_dp.exporting import FORMAT_VERSION, to_flower, to_pixels, tracing
from fedjax_dp.guarantee import DAMAGE, Guarantee
from fedjax_dp.models import tuning, whitening
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.run.model.saved_model import SavedModel, check_shapes, load_saved, saved_guarantee

# A run's own delta and population would tell its number of users, even without a guarantee.
_NO_GUARANTEE = Guarantee(math.inf, 1.0, "none", "add_or_remove", "central")


class _OtherRuntime(hardware.Hardware):
    """Stands for the target runtime, whose convolutions need none of the CPU's workarounds."""

    is_cpu = False


def export(
    model: PathLike,
    *,
    format: str,
    out: PathLike,
    weights: PathLike = "",
    backbone: str | Backbone | None = None,
    no_guarantee: bool = False,
    int8: bool = False,
) -> Json:
    """Writes a model for ONNX Runtime or PyTorch, or a run's recipe as an app for Flower.

    Args:
        model: a run folder, or its model.safetensors.
        format: "onnx", "torch" or "flower".
        out: the folder to write to.
        weights, backbone: as for `predict`.
        no_guarantee: export it as a model that claims no privacy. Without this, a private model
            that is not fit for release is refused.
        int8: store the weights of an ONNX model in 8 bits.

    Returns:
        What export.json says of the model, with "format" and the paths of the "files" written.
    """
    if format not in ("onnx", "torch", "flower"):
        raise InputError(f"The format must be onnx, torch or flower, not {format!r}.")
    if int8 and format != "onnx":
        raise InputError("--int8 is for --format=onnx alone.")
    if format == "onnx" and importlib.util.find_spec("onnx") is None:
        raise InputError("Exporting to ONNX needs an extra: pip install onnx.")
    folder = files.user_path(out)
    if format == "flower":
        if weights or backbone or no_guarantee:
            raise InputError(
                "A Flower app holds no model. Leave out --weights, --backbone and --no_guarantee."
            )
        contents, description, source = to_flower.app_of(model)
    else:
        runtime = _OtherRuntime(hardware.find().devices)
        saved = load_saved(model, weights, backbone, runtime).in_float32()
        privacy = _privacy(saved, no_guarantee)
        graph = _graph(saved)
        description = {
            "format_version": FORMAT_VERSION,
            "input": _input(saved, graph.input.shape[1:]),
            "class_names": saved.class_names,
            "multi_label": saved.multi_label,
            "layer": saved.network and saved.network.layer,
            "weights": "int8" if int8 else "float32",
            "weights_digest": saved.description["weights_digest"],
            "privacy": privacy,
        }
        writer = importlib.import_module(f"fedjax_dp.exporting.to_{format}")
        contents = writer.write(graph, description)
        if format == "onnx" and saved.network:
            contents["pixels.py"] = to_pixels.code(description["input"]).encode()
        contents["classes.json"] = files.json_bytes(saved.class_names)
        source = files.digest([files.file_digest(saved.file), privacy["guarantee"]])
    _write(folder, contents, description, source)
    written = [str(folder / name) for name in (*contents, "export.json")]
    return {"format": format, "files": written} | description


def _privacy(saved: SavedModel, no_guarantee: bool) -> Json:
    """Returns the guarantee to export, or refuses a private model that is not fit for release."""
    claim = saved_guarantee(saved.file, saved.description)
    if no_guarantee or not claim.private:
        log.info("Exporting a model that claims no privacy.")
        words = {"statement": _NO_GUARANTEE.statement, "caveats": []}
        fitness = {"fit_for_release": False, "unfit": _NO_GUARANTEE.unfit}
        return _NO_GUARANTEE.to_row() | words | fitness
    with explained(f"The guarantee in {saved.file} is damaged", *DAMAGE, cause=repr):
        if claim.unfit:
            reasons = " ".join(dict.fromkeys([*claim.unfit, *claim.caveats]))
            raise InputError(
                f"{saved.file} is not fit for release as a private model. {reasons} To export it "
                "all the same, as a model that claims no privacy, pass --no_guarantee."
            )
        log.info("Exporting a model with %s.", claim.one_line)
        for line in claim.caveats:
            log.warning("%s", line)
        return claim.to_json()


def _write(folder: Path, contents: dict[str, bytes], description: Json, source: str) -> None:
    """Writes the files and export.json. Formats of the same `source` may share a folder."""
    outputs, earlier = files.Outputs(folder, "export"), {}
    if files.contains(folder / "export.json", b'"exported_by": "fedjax_dp"'):
        earlier = files.read_json(folder / "export.json")
    listed = earlier.get("files", {})
    if listed and not outputs.digests:  # The folder was copied, or is older than the record.
        outputs.digests = {name: [digest] for name, digest in listed.items()}
        outputs.digests["export.json"] = [files.file_digest(folder / "export.json")]
    kept = {n: d for n, d in listed.items() if n not in contents and os.path.lexists(folder / n)}
    if kept and earlier.get("source") != source:
        raise InputError(
            f"{folder} holds {some(kept)} of another model or guarantee, which would be left with "
            "this one's classes and guarantee. Choose another --out."
        )
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    record = {"exported_by": "fedjax_dp", "source": source, "files": kept | digests}
    outputs.write(contents | {"export.json": files.json_bytes(description | record)})


def _input(saved: SavedModel, row: tuple[int, ...]) -> Json:
    if saved.network is None:
        return {"kind": "features", "width": row[0]}
    steps = saved.network.preprocessing
    fit = steps.fit()
    return {
        "kind": "images",
        "central_square": fit.square,
        "resize": fit.side,
        "interpolation": fit.interpolation,
        "crop": steps.size,
        "mean": list(steps.mean),
        "std": list(steps.std),
    } | to_pixels.description(saved.window)


def _graph(saved: SavedModel) -> tracing.Graph:
    """Traces normalised images [N, 3, S, S], or features [N, D], to logits [N, K]."""
    classes, network = len(saved.class_names), saved.network
    if network is None:
        row: tuple[int, ...] = (_feature_width(saved),)
        model = tuning.linear_head(row[0], classes, saved.whitens)
    else:
        row = (3, network.preprocessing.size, network.preprocessing.size)
        model = tuning.classifier(network.body(), row[1], classes, saved.whitens)
    check_shapes(saved, model)

    def logits(weights: Params, x: jax.Array) -> jax.Array:
        frozen, params = ({k: weights[k] for k in part} for part in (model.frozen, saved.params))
        return model.apply(frozen, params, x.transpose(0, 2, 3, 1) if network else x)

    return tracing.trace(logits, model.frozen | saved.params, row)


def _feature_width(saved: SavedModel) -> int:
    """Reads the input's width. A damaged tensor gives 1, which `check_shapes` then reports."""
    first = saved.params.get(whitening.MATRIX if saved.whitens else "head/kernel")
    return 1 if first is None or first.ndim == 0 else len(first)
