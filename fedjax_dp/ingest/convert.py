"""Streams a `Source` into the client store, checking every row on the way."""

import collections
import contextlib
import shutil
from pathlib import Path

import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.data import images
from fedjax_dp.data.reading import FEW_USERS, flag
from fedjax_dp.data.spelling import SPLITS
from fedjax_dp.data.store import FORMAT_VERSION
from fedjax_dp.data.writing import SplitWriter
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.ingest import checks, labels
from fedjax_dp.ingest.examples import Example, Source
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.progress import progress_bar

_IDS = {"client": "user id", "coarse": "coarse label", "silo": "silo"}


def write_store(source: Source, folder: Path, reading: Reading) -> None:
    """Writes the store for `source` into the empty `folder`, with the notes of the `reading`."""
    collector = labels.LabelCollector(source.class_names, reading)
    splits: dict[str, _Split] = {}
    losses = images.Losses(reading.window)
    with contextlib.ExitStack() as stack, np.errstate(over="ignore"):
        bar = stack.enter_context(progress_bar("Converting", source.rows, "row"))
        for example in source.examples:
            bar.update()
            if not collector.add(name := example.split, example.y, example.where, _owner(example)):
                continue
            if name not in splits:
                splits[name] = _Split(SplitWriter(folder / name, stack, reading.config), reading)
            splits[name].add_ids(example)
            splits[name].add_input(example, losses)
    classes, y = collector.finish()
    if not y:
        raise InputError(f"{source.name} holds no examples with labels.")
    for name in splits.keys() - y.keys():
        shutil.rmtree(folder / name)
    entries = {name: splits[name].finish(name, y[name]) for name in SPLITS if name in y}
    if len({splits[name].writer.kind for name in y}) > 1:
        listed = ", ".join(f"{name} has {splits[name].writer.kind}" for name in entries)
        raise InputError(f"The splits of {source.name} do not match: {listed}.")

    if not classes.declared:
        checks.check_classes(classes.names, reading)
    for name in sorted(y.keys() - {"test"}):  # The test split shapes no model.
        splits[name].check_sizes()
    if (train := splits.get("train")) and train.ids["client"]:
        ids, owners = list(train.numberings["client"].index), train.ids["client"]
        validating = splits["val"].numberings["client"].index if "val" in y else {}
        checks.check_users(ids, owners, y["train"], validating, reading)
    reading.warnings += losses.check()
    meta = {"format_version": FORMAT_VERSION, "labels": classes._asdict(), "splits": entries}
    (folder / "meta.json").write_text(files.to_json(meta | {"notes": reading.notes()}))


def _owner(example: Example) -> object:
    """Stands for an example's user, to count users. Without an id, the example is its own."""
    return example.where if labels.is_blank(example.client) else example.client


class _Split:
    """Numbers one split's ids and decodes its images, on their way to the `writer`."""

    def __init__(self, writer: SplitWriter, reading: Reading) -> None:
        self.writer, self._reading = writer, reading
        self.numberings = {name: labels.Numbering(what) for name, what in _IDS.items()}
        self.numberings["client"].merges_twins = reading.config.user_ids == "merged"
        self.ids: dict[str, list[int]] = {name: [] for name in _IDS}
        self._first_without: dict[str, str] = {}  # The place of the first row that lacks an id.
        self._silo_of: dict[int, int] = {}  # By user.
        # By user: the one small shape of all their image files, or () if there is none.
        self._shape_of: dict[object, tuple[int, ...]] = {}
        self._first_with: dict[tuple[int, ...], str] = {}  # The place of each shape's first row.

    def add_ids(self, example: Example) -> None:
        for name in _IDS:
            value = getattr(example, name)
            if value is None or (example.split != "train" and labels.is_blank(value)):
                self._first_without.setdefault(name, example.where)
            else:
                self.ids[name].append(self.numberings[name](value, example.where))
        if self._first_without.keys().isdisjoint(("client", "silo")):
            user, silo = self.ids["client"][-1], self.ids["silo"][-1]
            if (earlier := self._silo_of.setdefault(user, silo)) != silo:
                users, silos = ([*self.numberings[name].index] for name in ("client", "silo"))
                raise InputError(
                    f"{example.where}: the user {users[user]!r} is in the silos {silos[earlier]!r} "
                    f"and {silos[silo]!r}, and would be released twice. Keep each user in one "
                    "silo. If these are different people, give them different ids."
                )

    def add_input(self, example: Example, losses: images.Losses) -> None:
        x, where = example.x, example.where
        if not isinstance(x, bytes):
            self.writer.add(x, None, where)
            if x.ndim > 1:
                losses.add(images.Picture(x), where)
            return
        with explained(where, InputError, end="."):
            picture = images.picture(x, self._reading.window)
        self.writer.add(picture.pixels, x, where)
        losses.add(picture, where)
        shape, owner = self.writer.native_shape(picture.pixels), _owner(example)
        self._shape_of[owner] = shape if self._shape_of.get(owner, shape) == shape else ()
        self._first_with.setdefault(shape, where)

    def check_sizes(self) -> None:
        """Images of one small shape are resized on the device, and others to other pixels."""
        holders = collections.Counter(filter(None, self._shape_of.values()))
        for usual, count in holders.most_common(1):
            if 0 < len(self._shape_of) - count < FEW_USERS:
                places = [where for shape, where in self._first_with.items() if shape != usual]
                problem = (
                    f"Fewer than {FEW_USERS} users have images that are not {usual[1]} x "
                    f"{usual[0]} ({some(places, 3)}), which changes how everyone's are resized. "
                    "Resize those, or say that sizes may differ."
                )
                self._reading.object_to(problem, flag("mixed_sizes", "true"), warns=False)

    def finish(self, split: str, y: np.ndarray) -> Json:
        columns = {"y": y}
        for name, numbers in self.ids.items():
            if name not in self._first_without:
                columns[name] = np.array(numbers, np.int32)
            elif numbers and split == "train":  # Scoring needs no ids.
                raise InputError(f"{self._first_without[name]}: the {_IDS[name]} is missing.")
        users, silos = (self.numberings[name].index for name in ("client", "silo"))
        return self.writer.finish(columns, users, silos)
