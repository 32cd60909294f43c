"""Streams a `Source` into the client store, checking every row on the way."""

import collections
import contextlib
import hashlib
import shutil
import zlib
from pathlib import Path

import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.data import images, rgb, store, users
from fedjax_dp.data.reading import FEW_USERS, flag
from fedjax_dp.data.spelling import SPLITS
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.ingest import checks, labels
from fedjax_dp.ingest.examples import Example, Source
from fedjax_dp.ingest.reading import Reading
from fedjax_dp.progress import progress_bar

_FREE_BYTES = 2**24  # Past this, decoded images are kept only while within twice their files' size.
_IDS = {"client": "user id", "coarse": "coarse label", "silo": "silo"}


def write_store(source: Source, folder: Path, reading: Reading) -> None:
    """Writes the store for `source` into the empty `folder`, with the notes of the `reading`."""
    collector = labels.LabelCollector(source.class_names, reading)
    writers: dict[str, _SplitWriter] = {}
    losses = images.Losses(reading.window)
    with contextlib.ExitStack() as stack, np.errstate(over="ignore"):
        bar = stack.enter_context(progress_bar("Converting", source.rows, "row"))
        for example in source.examples:
            bar.update()
            if not collector.add(example.split, example.y, example.where, _owner(example)):
                continue
            if example.split not in writers:
                writers[example.split] = _SplitWriter(
                    folder / example.split, stack, reading, losses
                )
            writers[example.split].add(example)
    classes, y = collector.finish()
    if not y:
        raise InputError(f"{source.name} holds no examples with labels.")
    for split in writers.keys() - y.keys():
        shutil.rmtree(writers.pop(split).folder)
    splits = {name: writers[name].finish(y[name]) for name in SPLITS if name in y}
    kinds = {name: writers[name].kind for name in splits}
    if len(set(kinds.values())) > 1:
        listed = ", ".join(f"{name} has {kind}" for name, kind in kinds.items())
        raise InputError(f"The splits of {source.name} do not match: {listed}.")

    if not classes.declared:
        checks.check_classes(classes.names, reading)
    for name in sorted(writers.keys() - {"test"}):  # The test split shapes no model.
        writers[name].check_sizes(reading)
    if (train := writers.get("train")) and train.ids["client"]:
        ids, owners = list(train.numberings["client"].index), train.ids["client"]
        validating = writers["val"].numberings["client"].index if "val" in writers else {}
        checks.check_users(ids, owners, y["train"], validating, reading)
    reading.warnings += losses.check()
    meta = {"labels": classes._asdict(), "splits": splits, "notes": reading.notes()}
    (folder / "meta.json").write_text(
        files.to_json({"format_version": store.FORMAT_VERSION} | meta)
    )


def _owner(example: Example) -> object:
    """Stands for an example's user, to count users. Without an id, the example is its own."""
    return example.where if labels.is_blank(example.client) else example.client


class _SplitWriter:
    """Writes one split.

    Image files are written both as they are and decoded, for as long as they have one shape and
    decoding takes little more space. If that holds to the end, the decoded copy is kept. Digests
    are of the pixels either way, so a file's format cannot change a run.
    """

    def __init__(
        self, folder: Path, stack: contextlib.ExitStack, reading: Reading, losses: images.Losses
    ) -> None:
        files.private_dir(folder)
        self.folder, self.kind = folder, ""
        self._reading, self._losses = reading, losses
        self.numberings = {name: labels.Numbering(what) for name, what in _IDS.items()}
        if reading.config.user_ids == "merged":
            self.numberings["client"] = labels.Numbering(_IDS["client"], merges_twins=True)
        self.ids: dict[str, list[int]] = {name: [] for name in _IDS}
        self._first_without: dict[str, str] = {}  # The place of the first row that lacks an id.
        self._silo_of: dict[int, int] = {}  # By user.
        self._array_file = stack.enter_context((folder / "arrays").open("wb"))
        self._encoded_file = stack.enter_context((folder / "encoded").open("wb"))
        self._file_sizes, self._checksums = list[int](), list[int]()
        self._shape: tuple[int, ...] = ()  # Of the first row.
        self._uniform = self._keeps_arrays = True
        self._mixed_sizes = reading.config.mixed_sizes
        # By user: the one small shape of all their image files, or () if there is none.
        self._shape_of: dict[object, tuple[int, ...]] = {}
        self._first_with: dict[tuple[int, ...], str] = {}  # The place of each shape's first row.
        self._value_hash, self._shape_hash = hashlib.sha256(), hashlib.sha256()

    def add(self, example: Example) -> None:
        x, where = example.x, example.where
        for name in _IDS:
            value = getattr(example, name)
            if value is None or (example.split != "train" and labels.is_blank(value)):
                self._first_without.setdefault(name, where)
            else:
                self.ids[name].append(self.numberings[name](value, where))
        if self._first_without.keys().isdisjoint(("client", "silo")):
            self._check_silo(self.ids["client"][-1], self.ids["silo"][-1], where)
        if self._checksums and isinstance(x, bytes) != bool(self._file_sizes):
            raise InputError(f"{where}: the input is of another kind than in earlier rows.")
        row = self._decoded(x, example) if isinstance(x, bytes) else self._checked(x, where)
        self.kind = self.kind or (f"{len(row)} features" if row.ndim == 1 else "images")
        self._value_hash.update(row.data)
        self._checksums.append(zlib.crc32(row.data) << 32 | zlib.adler32(row.data))
        if self._keeps_arrays:
            self._array_file.write(row.data)

    def _check_silo(self, user: int, silo: int, where: str) -> None:
        if (earlier := self._silo_of.setdefault(user, silo)) != silo:
            users, silos = ([*self.numberings[name].index] for name in ("client", "silo"))
            raise InputError(
                f"{where}: the user {users[user]!r} is in the silos {silos[earlier]!r} and "
                f"{silos[silo]!r}, and would be released twice. Keep each user in one silo. If "
                "these are different people, give them different ids."
            )

    def _decoded(self, content: bytes, example: Example) -> np.ndarray:
        with explained(example.where, InputError, end="."):
            picture = images.picture(content, self._reading.window)
        self._losses.add(picture, example.where)
        pixels = picture.pixels
        self._file_sizes.append(self._encoded_file.write(content))
        self._shape = self._shape or pixels.shape
        self._shape_hash.update(str(pixels.shape).encode())
        small = pixels.size <= 3 * rgb.SMALL_PIXELS and not self._mixed_sizes
        shape, owner = pixels.shape if small else (), _owner(example)
        self._uniform &= shape == self._shape
        self._shape_of[owner] = shape if self._shape_of.get(owner, shape) == shape else ()
        self._first_with.setdefault(shape, example.where)
        room = max(_FREE_BYTES, 2 * self._encoded_file.tell())
        self._keeps_arrays &= self._uniform and self._array_file.tell() <= room
        return pixels

    def _checked(self, x: np.ndarray, where: str) -> np.ndarray:
        x = np.ascontiguousarray(x, np.float32 if x.ndim == 1 else None)
        self._shape = self._shape or x.shape
        if x.shape != self._shape or not x.size:
            actual, first = ("x".join(map(str, shape)) for shape in (x.shape, self._shape))
            unit = "features" if x.ndim == 1 else "pixels"
            raise InputError(f"{where}: {actual} {unit}, not {first if x.size else 'some'}.")
        if x.ndim == 1 and not np.isfinite(x).all():
            raise InputError(f"{where}: a feature is NaN, infinite or too large for float32.")
        if x.ndim > 1:
            self._losses.add(images.Picture(x), where)
        return x

    def check_sizes(self, reading: Reading) -> None:
        """Images of one small shape are resized on the device, and others to other pixels."""
        holders = collections.Counter(filter(None, self._shape_of.values()))
        for usual, count in holders.most_common(1):
            if 0 < len(self._shape_of) - count < FEW_USERS:
                places = [where for shape, where in self._first_with.items() if shape != usual]
                reading.object_to(
                    f"Fewer than {FEW_USERS} users have images that are not {usual[1]} x "
                    f"{usual[0]} ({some(places, 3)}), which changes how everyone's are resized. "
                    "Resize those, or say that sizes may differ.",
                    flag("mixed_sizes", "true"),
                    warns=False,
                )

    def finish(self, y: np.ndarray) -> Json:
        """Writes the small columns, and returns the split's entry in meta.json."""
        columns = {"y": y}
        for name, numbers in self.ids.items():
            if name not in self._first_without:
                columns[name] = np.array(numbers, np.int32)
            elif numbers and self.folder.name == "train":  # Scoring needs no ids.
                raise InputError(f"{self._first_without[name]}: the {_IDS[name]} is missing.")
        keep, drop = ("arrays", "encoded") if self._keeps_arrays else ("encoded", "arrays")
        (self.folder / keep).rename(self.folder / "x.bin")
        (self.folder / drop).unlink()
        info: Json = {"dtype": self._shape_hash.hexdigest(), "shape": [len(y)]}
        if self._uniform:
            dtype = "uint8" if self.kind == "images" else "float32"
            info = {"dtype": dtype, "shape": [len(y), *self._shape]}
        x_digest = files.digest([info, self._value_hash.hexdigest()])
        if not self._keeps_arrays:
            np.save(self.folder / "x_ends.npy", np.cumsum([0, *self._file_sizes], dtype=np.int64))
            config = self._reading.config
            info |= {"dtype": "encoded", "window": config.window, "bit_depth": config.bit_depth}
        identities = self._identities(y) if "client" in columns else {}
        if self.kind == "images":
            identities["image_keys"] = np.array(self._checksums, "u8")
        for name, values in (columns | identities).items():
            np.save(self.folder / f"{name}.npy", values)
        digests = {name: files.file_digest(self.folder / f"{name}.npy") for name in columns}
        if digests.pop("silo", None):  # Naming the silos changes no run but one that trusts them.
            info["silos"] = [*self.numberings["silo"].index]
        info |= {"columns": sorted(columns), "identities": list(identities)}
        return info | {"x_digest": x_digest, "digest": files.digest([x_digest, digests])}

    def _identities(self, y: np.ndarray) -> dict[str, np.ndarray]:
        """Keys of users and rows that do not depend on their order."""
        label_keys = y if y.ndim == 1 else [zlib.crc32(row.data) for row in y]
        texts = self.numberings["client"].index
        ids = users.hashed(text.encode(errors="surrogatepass") for text in texts)
        row_keys = np.array(self._checksums, "u8") >> 32 << 32 | np.array(label_keys, "u8")
        return {"user_ids": ids, "row_keys": row_keys}
