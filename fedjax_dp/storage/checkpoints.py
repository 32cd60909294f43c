"""Saves and restores a run's state with Orbax."""

import functools
import hashlib
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from fedjax_dp import files
from fedjax_dp.aliases import Params, PyTree
from fedjax_dp.errors import InputError, log
from fedjax_dp.storage import migrate

T = TypeVar("T")
_KEPT = 2
_CHECKSUM, _PARAMS = "checksum", "state__params__"


def saved_rounds(folder: Path) -> list[int]:
    """Lists the rounds that have a checkpoint, the newest first."""
    return sorted((int(p.name) for p in folder.glob("*") if p.name.isdecimal()), reverse=True)


class Checkpoints:
    """Keeps the newest two checkpoints, named by the rounds done. A save is all or nothing.

    Arrays are stored from the host under flat names, so any number of devices can restore them.
    Each is read only when it is restored, so a damaged one cannot affect the other.
    """

    def __init__(self, folder: Path) -> None:
        """Opens the folder, and changes nothing in it."""
        # Orbax warns of its own internals, and each of its threads logs an error that it raises.
        logging.getLogger("absl").setLevel(logging.CRITICAL)
        if getattr(sys.unraisablehook, "func", None) is not _report_unless_closed:
            sys.unraisablehook = functools.partial(_report_unless_closed, sys.unraisablehook)
        # One process writes, so Orbax must not wait for the others.
        active = {0} if jax.process_count() > 1 else None
        alone = ocp.options.MultiprocessingOptions(active_processes=active)
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
        self._orbax = ocp.Checkpointer(handler, multiprocessing_options=alone)
        self._folder = folder.absolute()

    def save(self, rounds: int, tree: PyTree) -> None:
        path, arrays = self._folder / str(rounds), _flat_arrays(tree)
        arrays[_CHECKSUM] = _checksum(arrays)
        files.private_dir(self._folder, ours=True)
        try:
            self._orbax.save(path, args=ocp.args.StandardSave(arrays))
        except Exception as error:  # Orbax passes on the errors of its storage layers.
            self._remove_unfinished()
            raise OSError(
                f"Cannot save {path}: {_short_message(error)}\nThe earlier checkpoints are kept. "
                "If the disk is full, make room and run the same command again."
            ) from error
        files.sync(filter(Path.is_file, path.rglob("*")))  # On the disk before an older one goes.
        for older in saved_rounds(self._folder)[_KEPT:]:
            self._discard(older)

    def restore(self, rounds: int, like: T) -> T | None:
        """Restores a tree shaped as `like`, or None if it is damaged and an older one exists."""
        if (arrays := self._read(rounds)) is None:
            return None
        wanted = _flat_arrays(like)
        for name, array in wanted.items():
            if name not in arrays or arrays[name].shape != array.shape:
                raise self._unusable(rounds, f"it has no {name} of the shape {array.shape}")
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])

    def newest_params(self) -> Params:
        """Reads the model's tensors from the newest intact checkpoint, or gives {} without one."""
        arrays = next(filter(None, map(self._read, saved_rounds(self._folder))), {})
        return {
            name.removeprefix(_PARAMS).replace("__", "/"): array[0]  # That of its one member.
            for name, array in arrays.items()
            if name.startswith(_PARAMS)
        }

    def discard_after(self, rounds: int) -> None:
        self._remove_unfinished()
        for later in saved_rounds(self._folder):
            if later > rounds:
                self._discard(later)

    def close(self) -> None:
        self._orbax.close()

    def _read(self, rounds: int) -> dict[str, np.ndarray] | None:
        try:
            stored = self._orbax.restore(self._folder / str(rounds))
            arrays = {name: np.asarray(array) for name, array in stored.items()}
            if not np.array_equal(arrays.pop(_CHECKSUM), _checksum(arrays)):
                raise ValueError("its checksum is wrong")
        except Exception as error:
            if rounds == saved_rounds(self._folder)[-1]:
                raise self._unusable(rounds, _short_message(error)) from error
            log.warning("The checkpoint of round %d is damaged; using the one before.", rounds)
            return None
        return migrate.checkpoint(arrays)

    def _unusable(self, rounds: int, cause: str) -> InputError:
        return InputError(
            f"The checkpoint {self._folder / str(rounds)} cannot be read: {cause}\n"
            f"Move {self._folder} away to train again from the start."
        )

    def _discard(self, rounds: int) -> None:
        """Deletes a checkpoint, renamed first so that a kill leaves no part under its name."""
        path = self._folder / str(rounds)
        shutil.rmtree(path.rename(path.with_suffix(".discarded-tmp")))

    def _remove_unfinished(self) -> None:
        for path in self._folder.glob("[0-9]*.*-tmp*"):
            shutil.rmtree(path, ignore_errors=True)


def _report_unless_closed(report: Callable[[Any], object], event: Any) -> None:
    """Drops the traceback of a write or read that ends after Orbax has given up."""
    if str(event.exc_value) != "Event loop is closed":
        report(event)


def _flat_arrays(tree: PyTree) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").replace("/", "__"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Digests the arrays, since Orbax has no checksum of its own over the values."""
    sha = hashlib.sha256()
    for name in sorted(arrays):
        sha.update(arrays[name].ravel().view(np.uint8).data)
    return np.frombuffer(sha.digest(), np.uint8)


def _short_message(error: Exception) -> str:
    """Gives the system's own message, or else the error without TensorStore's details."""
    if number := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(number[1]))
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]
