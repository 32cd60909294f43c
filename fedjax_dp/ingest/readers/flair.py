"""FLAIR (Song et al. 2022), raw or as HDF5. Its classes are the sorted names in all splits."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from fedjax_dp import placeholders
from fedjax_dp.aliases import Json
from fedjax_dp.data import images
from fedjax_dp.errors import InputError, explained, some
from fedjax_dp.ingest import archives
from fedjax_dp.ingest.examples import Example, Source
from fedjax_dp.ingest.names import require_split
from fedjax_dp.ingest.reading import Reading

METADATA = "labels_and_metadata.json"
_FIELDS = ("labels", "fine_grained_labels")
_Names = dict[int, str]  # The classes by their indices.


class _Photo(NamedTuple):
    image: str
    user: str
    split: str
    labels: tuple[str, ...]


def read_raw(metadata: Path, others: list[str], reading: Reading) -> Source:
    """Reads the JPEGs among `others`, or those in its small_images-NN.tar.gz archives."""
    field = _label_field(reading)

    def compact(item: Json) -> _Photo:  # Saves memory, since there are 429,078 items.
        split = require_split(item["partition"], f"{metadata}, image {item['image_id']}")
        names = tuple(map(sys.intern, item[field]))
        return _Photo(str(item["image_id"]), sys.intern(item["user_id"]), split, names)

    damage = (InputError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
    with explained(f"{metadata} is not FLAIR's list of images", *damage, cause=repr):
        listed = json.loads(metadata.read_bytes(), object_hook=compact)
        photos = {photo.image: photo for photo in listed}
    if len(photos) < len(listed):
        raise InputError(f"{metadata} lists {len(listed) - len(photos)} images twice.")
    names = sorted({name for photo in listed for name in photo.labels})
    examples = _from_jpegs(metadata, photos, [*map(Path, others)], reading)
    return Source(str(metadata), examples, names, len(listed))


def _from_jpegs(
    metadata: Path, photos: dict[str, _Photo], others: list[Path], reading: Reading
) -> Iterator[Example]:
    loose = {path.stem: path for path in others if path.suffix.lower() == ".jpg"}
    packed = [path for path in others if path.name.endswith(".tar.gz")]

    def take(image: str, content: bytes, where: str) -> Example:
        photo = photos.pop(image)
        return Example(photo.split, content, list(photo.labels), where, photo.user)

    unlisted = [path.name for image, path in loose.items() if image not in photos]
    if packed or photos.keys() <= loose.keys():  # Otherwise some are missing: read none.
        for image in [image for image in photos if image in loose]:
            yield take(image, images.read_file(loose[image]), str(loose[image]))
    if not photos:
        packed = []
    for archive in packed:
        placeholders.refuse(archive)
        for name, stream in archives.tar_files(archive):
            image = name.removesuffix(".jpg")
            if image in photos:
                content = archives.read_member(stream, archive, images.MAX_FILE_BYTES)
                yield take(image, content, f"{archive}, {name}")
            elif image not in loose:
                unlisted.append(name)
    if missing := [f"{image}.jpg" for image in photos if image not in loose]:
        raise InputError(f"{metadata} lists {some(missing)}, which are in no folder or archive.")
    if unlisted:
        reading.leave_out(some(unlisted), f"{metadata} does not list them")


def read_hdf5(path: Path, reading: Reading) -> Source:
    field = _label_field(reading)
    with archives.open_hdf5(path) as file:
        stem = field.removesuffix("s")
        key = f"{stem}_counter" if f"{stem}_counter" in file["metadata"] else f"{stem}_mapping"
        table = dict(json.loads(archives.bounded(file["metadata"][key])[()]))
        # The values are counts, except in pfl's grouped layout, where they are the class indices.
        by_index = {index: name for name, index in table.items()}
    return Source(str(path), _from_hdf5(path, field, by_index), sorted(table))


def _from_hdf5(path: Path, field: str, by_index: _Names) -> Iterator[Example]:
    with archives.open_hdf5(path) as file:
        for partition in (name for name in file if name != "metadata"):
            split = require_split(partition, str(path))
            for name in file[partition]:
                group, where = file[partition][name], f"{path}, {partition}/{name}"
                group = {key: archives.bounded(array) for key, array in group.items()}
                if "images" not in group:  # Not grouped by user: one image.
                    labels = _names(group[field][()], by_index)
                    jpeg = _jpeg(group["image"][()], where)
                    yield Example(split, jpeg, labels, where, group["user_id"][()])
                    continue
                for i, labels in enumerate(_user_labels(group, field, by_index)):
                    jpeg = _jpeg(group["images"][i], where)
                    yield Example(split, jpeg, labels, f"{where}/{i}", name)


def _user_labels(group: dict[str, h5py.Dataset], field: str, by_index: _Names) -> list[list[str]]:
    count = len(group["images"])
    if field in group:
        cells = zip(range(count), group[field][()], strict=True)  # Fails unless one per image.
        return [_names(cell, by_index) for _, cell in cells]
    labels: list[list[str]] = [[] for _ in range(count)]
    for row, index in zip(group[f"{field}_row"][()], group[f"{field}_col"][()], strict=True):
        labels[row].append(by_index[index])
    return labels


def _names(cell: np.ndarray | bytes | str, by_index: _Names) -> list[str]:
    """From names joined by "|", or from an array of names or of indices."""
    parts = (p.decode() if isinstance(p, bytes) else p for p in np.ravel(cell).tolist())
    texts = [part if isinstance(part, str) else by_index[part] for part in parts]
    return [name for text in texts for name in text.split("|") if name]


def _jpeg(pixels: np.ndarray, where: str) -> bytes:
    """The HDF5 files hold 80 GB of decoded JPEGs. Encoding them again keeps the store small."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise InputError(f"{where}: the image is {pixels.dtype} {pixels.shape}, not uint8 RGB.")
    return images.encoded(pixels, "JPEG", quality=90)


def _label_field(reading: Reading) -> str:
    label = reading.config.label_column
    if label and label not in _FIELDS:
        raise InputError(f"For FLAIR, data.label_column is {' or '.join(_FIELDS)}, not {label!r}.")
    reading.note(input="the photos", label=label or _FIELDS[0], user="user_id", split="partition")
    return label or _FIELDS[0]
