"""What an export says of itself. Fields are picked by name, so no seed or path gets in."""

from fedjax_dp import guarantee
from fedjax_dp.aliases import Json
from fedjax_dp.errors import explained, log
from fedjax_dp.experiment.saved_model import SavedModel
from fedjax_dp.storage import format_1
from fedjax_dp.storage.rundir import RunDir

FORMAT_VERSION = 2
_UNKNOWN = "one user may have moved the others (only its run folder can tell)"


def describe(saved: SavedModel, row: tuple[int, ...]) -> Json:
    """`row` is the shape of one input to the network."""
    return {
        "format_version": FORMAT_VERSION,
        "input": _input(saved, row),
        "class_names": saved.class_names,
        "multi_label": saved.multi_label,
        "weights_digest": saved.description["weights_digest"],
        "privacy": _privacy(saved),
    }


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
    }


def _privacy(saved: SavedModel) -> Json:
    """Logs and returns the guarantee. A file of format 1 may claim one that it does not have."""
    damage = (AttributeError, KeyError, TypeError, ValueError, ArithmeticError)
    with explained(f"The guarantee in {saved.file} is damaged", *damage, cause=repr):
        privacy = saved.description["privacy"]
        privacy = privacy | {"epsilon": float(privacy["epsilon"])}  # It may be "inf".
        if saved.description["format_version"] == 1:
            privacy = format_1.corrected(privacy, _faults(saved))
        log.info("Exporting a model with %s.", guarantee.one_line(privacy))
        for line in guarantee.warnings(privacy):
            log.warning("%s", line)
    return privacy


def _faults(saved: SavedModel) -> tuple[str, ...]:
    folder = saved.file.parent
    if saved.file.name == "model.safetensors" and (folder / "run.json").exists():
        run = RunDir(folder)
        if run.record["format_version"] == 1:
            return run.faults
    return (_UNKNOWN,)
