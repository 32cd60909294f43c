"""Saves and restores a run's state with Orbax."""

import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from fedjax_dp.errors import InputError, log


class Checkpoints:
    """Keeps the newest two, each under the number of rounds done. A save is all or nothing.

    Arrays are stored from the host under flat names, so any number of devices can restore them.
    """

    def __init__(self, folder: Path) -> None:
        # Orbax warns of its own internals, such as cleaning up after a kill.
        logging.getLogger("absl").setLevel(logging.ERROR)
        # One process writes, so Orbax must not wait for the others.
        alone = (
            ocp.options.MultiprocessingOptions(active_processes={0})
            if jax.process_count() > 1
            else ocp.options.MultiprocessingOptions()
        )
        folder.mkdir(exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
            create=False,
            multiprocessing_options=alone,
        )
        self._folder = folder
        self._manager = ocp.CheckpointManager(folder.absolute(), options=options)

    def saved_rounds(self) -> list[int]:
        return sorted(self._manager.all_steps(), reverse=True)

    def save(self, rounds: int, tree: Any) -> None:
        self._manager.save(rounds, args=ocp.args.StandardSave(_named(tree)), force=True)

    def restore(self, rounds: int, like: Any) -> Any | None:
        """The tree, with the structure of `like`. None if it is damaged and an older one exists."""
        wanted = _named(like)
        try:
            found = self._manager.restore(rounds, args=ocp.args.StandardRestore(wanted))
        except Exception as error:  # Orbax passes on the errors of its storage layers.
            if rounds == self.saved_rounds()[-1]:
                raise InputError(
                    f"The checkpoint {self._folder / str(rounds)} cannot be read: {error}\n"
                    f"Move {self._folder} away to train again from the start."
                ) from error
            log.warning("The checkpoint of round %d is damaged; using the one before.", rounds)
            return None
        return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

    def discard_after(self, rounds: int) -> None:
        for later in self.saved_rounds():
            if later > rounds:
                self._manager.delete(later)

    def close(self) -> None:
        self._manager.close()


def _named(tree: Any) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").replace("/", "__"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
