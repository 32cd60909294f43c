"""A checkpoint's files, in a folder or on the Hugging Face hub, and the settings in its JSON."""

import errno
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

from fedjax_dp import files
from fedjax_dp.errors import InputError
from fedjax_dp.models.backbone import Rgb

K = TypeVar("K")
T = TypeVar("T")
PICKLES = (".pth", ".pt", ".bin", ".ckpt", ".pkl")
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
_SUFFIXES = (".safetensors", ".npz", ".json", *PICKLES)
_MAX_SIZE = 2**20


class Checkpoint(NamedTuple):
    """What `model.backbone` and `model.weights` name together.

    A folder or hub id in `weights` comes first for every file, so it can stand in for a backbone
    that has moved. A single file gives the tensors, and its folder only what the backbone lacks.
    """

    backbone: str
    weights: str = ""

    @property
    def places(self) -> list[str]:
        """The folders and hub ids to look in, in order."""
        given = files.user_path(self.weights)
        if given.is_file():
            return [self.backbone, str(given.parent)]
        return [place for place in (self.weights, self.backbone) if place]

    def find(self, *names: str) -> Path | None:
        """The local copy of the first of these files that there is."""
        return next(filter(None, (find(place, *names) for place in self.places)), None)

    def tensor_file(self) -> Path:
        return locate(self.weights) if self.weights else locate(self.backbone, "model.backbone")


def locate(place: str, key: str = "model.weights") -> Path:
    """The local file of tensors, or the index of their shards, for a path or a hub id."""
    path = files.user_path(place)
    if path.exists() and not path.is_dir():
        return path
    if file := find(place, _WHOLE, _INDEX):
        for shard in shards(file):
            if not find(place, shard.name):
                raise InputError(f"{key}: {place} lacks the shard {shard.name}. Fetch it again.")
        return file
    if is_hub_id(place):  # It exists, or `find` would have said so.
        refuse_adapter(_snapshot(place, (ADAPTER,)))
        raise InputError(
            f"{key}: {place} has no {_WHOLE} on the Hugging Face hub or, offline, in the cache. "
            "Weights in a pytorch_model.bin are never opened: a pickle can run code. Convert "
            "it to safetensors, as transformers' `save_pretrained` does, and give that folder."
        )
    if not path.is_dir():
        raise InputError(
            f"{key}: {place} does not exist. Give a .safetensors or .npz, its folder or a hub id."
        )
    if len(others := _checkpoints_in(path)) != 1:
        raise InputError(
            f"{key}: {path} holds {len(others)} checkpoints. Name the one to use in model.weights."
        )
    return others[0]


def _checkpoints_in(folder: Path) -> list[Path]:
    readable = [*folder.glob("[!.]*.safetensors"), *folder.glob("[!.]*.npz")]
    return readable or [file for file in sorted(folder.iterdir()) if file.suffix in PICKLES][:1]


def owns_its_folder(file: Path) -> bool:
    """Says whether the settings beside a file of tensors are its own, and not another's."""
    return file.name in (_WHOLE, _INDEX) or _checkpoints_in(file.parent) == [file]


def refuse_adapter(folder: Path) -> None:
    """Refuses a folder with a PEFT adapter, which transformers would apply and we would not."""
    if (folder / ADAPTER).exists() or any(folder.glob("adapter_model.*")):
        raise InputError(
            f"{folder} holds a PEFT adapter, which is not applied. Merge it into its base model "
            "with `merge_and_unload().save_pretrained(NEW_FOLDER)`, and give that folder. To use "
            "the base model alone, give a folder without the adapter's files."
        )


def shards(file: Path) -> list[Path]:
    """Returns the files that hold the tensors: this one, or those that it lists as an index."""
    if file.suffix != ".json":
        return [file]
    weight_map = Entries.of(file).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*\.safetensors", str(name)) for name in names):
        raise InputError(f"{file} needs a weight_map that names .safetensors files beside it.")
    return [file.with_name(name) for name in sorted(set(names))]


def is_hub_id(place: str) -> bool:
    has_the_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", place) and not place.endswith(_SUFFIXES)
    return bool(has_the_form) and not files.user_path(place).exists()


def find(place: str, *names: str) -> Path | None:
    """Returns the local copy of the first of these files that a folder or hub id has."""
    folder = _snapshot(place, names) if is_hub_id(place) else files.user_path(place)
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _snapshot(repository: str, names: tuple[str, ...]) -> Path:
    """Returns the repository's folder in the cache. It downloads `names` if that has none of them.

    So runs start offline. All files are of one commit, so weights never change under a study.
    """
    import huggingface_hub.constants  # Slow to import, and not needed for local files.
    from huggingface_hub import errors

    cache = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    commit = (cache / "refs/main").read_text() if (cache / "refs/main").is_file() else None
    if commit and any((cache / "snapshots" / commit / name).is_file() for name in names):
        return cache / "snapshots" / commit
    try:
        # The settings come with the first file. Later, offline, they would seem not to exist.
        download = functools.partial(huggingface_hub.snapshot_download, repository, revision=commit)
        return Path(download(allow_patterns=[*names, "*config.json"]))
    except Exception as error:  # The client passes on the errors of whichever HTTP library it has.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            raise
        if commit and isinstance(error, errors.OfflineModeIsEnabled):  # From hub clients before 2.
            return cache / "snapshots" / commit
        responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
        statuses = {getattr(response, "status_code", None) for response in responses}
        page = f"https://huggingface.co/{repository}"
        if isinstance(error, errors.RevisionNotFoundError):
            fix = f"The hub no longer has the cached commit. Move {cache} away to use the newest."
        elif isinstance(error, errors.HFValidationError) or statuses & {401, 403, 404}:
            fix = f"The id is mistyped, or the repository is gated: see {page}, and set HF_TOKEN."
        else:
            fix = f"Fetch the files of {page} on a machine with a network, and copy them here."
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{repository} is not a folder here, and cannot be downloaded: {reason}\n{fix} For a "
            "local copy, pass --config.model.weights=FOLDER (--weights to use a model)."
        ) from error


class Entries:
    """One JSON object, read strictly, so that an option which we lack cannot pass unnoticed.

    Each reader checks an entry, and `finish` refuses those that none has read.
    An entry that is absent or null has the `default`, which is that of the library that wrote it.
    """

    def __init__(self, content: object, where: str) -> None:
        if not isinstance(content, dict):
            raise InputError(f"{where} must hold a JSON object.")
        self.where = where
        self._values = {key: value for key, value in content.items() if value is not None}
        self._unread = set(self._values)

    @classmethod
    def of(cls, file: Path) -> "Entries":
        return cls(files.read_json(file), str(file))

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: object = None) -> object:
        self._unread.discard(key)
        return self._values.get(key, default)

    def section(self, key: str) -> "Entries":
        return Entries(self.get(key, {}), f"{self.where}, {key}")

    def size(self, key: str, default: int, most: int = _MAX_SIZE) -> int:
        return self._size(key, self.get(key, default), most)

    def sizes(self, key: str, default: tuple[int, ...], most: int = _MAX_SIZE) -> tuple[int, ...]:
        """One for each stage of a network."""
        values = self.get(key, default)
        if not isinstance(values, list | tuple) or not 1 <= len(values) <= 8:
            self.refuse(key, "a list of 1 to 8 integers")
        return tuple(self._size(key, value, most) for value in values)

    def side(self, key: str, default: int) -> int:
        """Of a square: N, [N, N], [3, N, N] or {"height": N, "width": N}."""
        value = self.get(key, default)
        if isinstance(value, dict) and value.keys() == {"height", "width"}:
            value = list(value.values())
        if isinstance(value, list) and len(value) > 1 and value[:-2] in ([], [3]):
            if value[-1] != value[-2]:
                self.refuse(key, "a square")
            value = value[-1]
        return self._size(key, value, 2**14)

    def number(self, key: str, default: float, most: float = 1.0, least: float = 1e-30) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not least <= value <= most:
            self.refuse(key, f"a number from {least:g} to {most:g}")
        return float(value)

    def channels(self, key: str, default: Rgb, least: float) -> Rgb:
        """A number for each of red, green and blue."""
        value = self.get(key, default)
        values = value if isinstance(value, list | tuple) else [value] * 3
        usable = [float(v) for v in values if isinstance(v, int | float) and least <= v <= 1e6]
        if not len(usable) == len(values) == 3:
            self.refuse(key, f"one number or three, from {least:g} to 1e6")
        return usable[0], usable[1], usable[2]

    def choice(self, key: str, default: object, meanings: Mapping[K, T]) -> T:
        value = self.get(key, default)
        for option, meaning in meanings.items():
            if value == option:
                return meaning
        self.refuse(key, " or ".join(map(json.dumps, meanings)))

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, default, {True: True, False: False})

    def require(self, **values: object) -> None:
        """For options of which only the default is implemented."""
        for key, value in values.items():
            self.choice(key, value, {value: value})

    def finish(self, harmless: str = "") -> None:
        """`harmless` is a regular expression for the keys that have no bearing on the features."""
        for key in sorted(self._unread):
            if not re.fullmatch(harmless, key):
                self.refuse(key)

    def refuse(self, key: str, wanted: str = "") -> NoReturn:
        value = json.dumps(self._values[key])[:80] if key in self else "null"
        allowed = f"; it must be {wanted}" if wanted else ""
        raise InputError(
            f"{self.where}: {key}={value} is not implemented{allowed}. Choose another checkpoint, "
            "or bring your own backbone as FILE.py:FUNCTION."
        )

    def _size(self, key: str, value: object, most: int) -> int:
        if type(value) is not int or not 1 <= value <= most:
            self.refuse(key, f"whole, from 1 to {most:,}")
        return value
