"""Writes the files of a store, in the format that `store` describes and opens."""

import contextlib
import hashlib
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import rgb, users
from fedjax_dp.errors import InputError

_FREE_BYTES = 2**24  # Past this, decoded images are kept only while within twice their files' size.


class SplitWriter:
    """Writes one split into `folder`. Its open files are closed with `stack`.

    Image files are written both as they are and decoded, for as long as they have one shape and
    decoding takes little more space. If that holds to the end, the decoded copy is kept. Digests
    are of the pixels either way, so a file's format cannot change a run.
    """

    def __init__(self, folder: Path, stack: contextlib.ExitStack, how: DataConfig) -> None:
        self._folder, self._how = files.private_dir(folder), how
        self._array_file = stack.enter_context((folder / "arrays").open("wb"))
        self._encoded_file = stack.enter_context((folder / "encoded").open("wb"))
        self._file_sizes, self._checksums = list[int](), list[int]()
        self._shape: tuple[int, ...] = ()  # Of the first row.
        self._uniform = self._keeps_arrays = True
        self._value_hash, self._shape_hash = hashlib.sha256(), hashlib.sha256()

    @property
    def kind(self) -> str:
        return f"{self._shape[0]} features" if len(self._shape) == 1 else "images"

    def native_shape(self, pixels: np.ndarray) -> tuple[int, ...]:
        """Gives an image's shape if it may reach the device without being resized, or else ()."""
        is_small = pixels.size <= 3 * rgb.SMALL_PIXELS
        return pixels.shape if is_small and not self._how.mixed_sizes else ()

    def add(self, x: np.ndarray, file: bytes | None, where: str) -> None:
        """Adds features [D] or uint8 pixels [H, W, C], with the `file` that they came from."""
        if self._checksums and (file is not None) != bool(self._file_sizes):
            raise InputError(f"{where}: the input is of another kind than in earlier rows.")
        x = np.ascontiguousarray(x, np.float32 if x.ndim == 1 else None)
        self._shape = self._shape or x.shape
        if file is not None:
            self._file_sizes.append(self._encoded_file.write(file))
            self._shape_hash.update(str(x.shape).encode())
            self._uniform &= self.native_shape(x) == self._shape
            room = max(_FREE_BYTES, 2 * self._encoded_file.tell())
            self._keeps_arrays &= self._uniform and self._array_file.tell() <= room
        elif x.shape != self._shape or not x.size:
            actual, first = ("x".join(map(str, shape)) for shape in (x.shape, self._shape))
            unit = "features" if x.ndim == 1 else "pixels"
            raise InputError(f"{where}: {actual} {unit}, not {first if x.size else 'some'}.")
        elif x.ndim == 1 and not np.isfinite(x).all():
            raise InputError(f"{where}: a feature is NaN, infinite or too large for float32.")
        self._value_hash.update(x.data)
        self._checksums.append(zlib.crc32(x.data) << 32 | zlib.adler32(x.data))
        if self._keeps_arrays:
            self._array_file.write(x.data)

    def finish(
        self, columns: dict[str, np.ndarray], user_ids: Iterable[str], silos: Iterable[str]
    ) -> Json:
        """Writes y and the other small columns, and returns the split's entry in meta.json."""
        y = columns["y"]
        keep, drop = ("arrays", "encoded") if self._keeps_arrays else ("encoded", "arrays")
        (self._folder / keep).rename(self._folder / "x.bin")
        (self._folder / drop).unlink()
        info: Json = {"dtype": self._shape_hash.hexdigest(), "shape": [len(y)]}
        if self._uniform:
            dtype = "uint8" if self.kind == "images" else "float32"
            info = {"dtype": dtype, "shape": [len(y), *self._shape]}
        x_digest = files.digest([info, self._value_hash.hexdigest()])
        if not self._keeps_arrays:
            np.save(self._folder / "x_ends.npy", np.cumsum([0, *self._file_sizes], dtype=np.int64))
            info |= {"dtype": "encoded", "window": self._how.window}
            info["bit_depth"] = self._how.bit_depth
        # Keys of images, users and rows that do not depend on their order.
        checksums = np.array(self._checksums, "u8")
        keys = {"image_keys": checksums} if self.kind == "images" else {}
        if "client" in columns:
            label_keys = y if y.ndim == 1 else [zlib.crc32(row.data) for row in y]
            keys["user_ids"] = users.hashed(t.encode(errors="surrogatepass") for t in user_ids)
            keys["row_keys"] = checksums >> 32 << 32 | np.array(label_keys, "u8")
        for name, values in (columns | keys).items():
            np.save(self._folder / f"{name}.npy", values)
        digests = {name: files.file_digest(self._folder / f"{name}.npy") for name in columns}
        if digests.pop("silo", None):  # Naming the silos changes no run but one that trusts them.
            info["silos"] = list(silos)
        info |= {"columns": sorted(columns), "identities": list(keys)}
        return info | {"x_digest": x_digest, "digest": files.digest([x_digest, digests])}
