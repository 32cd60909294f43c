"""Divides a stored data set into training users, validation data and test data."""

import dataclasses
import hashlib
import shlex
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import DataConfig
from fedjax_dp.data import partitions, spelling, users
from fedjax_dp.data.reading import FEW_USERS, classes_flag, flag, objection, sentences
from fedjax_dp.data.store import ClientData, Split, Store
from fedjax_dp.errors import InputError, log, some

_ROWS_AT_ONCE = 8192


class Dataset(NamedTuple):
    """Users and their examples. `splits` has "train", and "val" and "test" where they exist."""

    splits: dict[str, ClientData]
    class_names: list[str]
    multi_label: bool
    digests: dict[str, str]  # Of each stored split, the classes and the users' ids.
    account: Json | None = None  # How the data was read.
    classes_declared: bool = False  # By the user or the format, and not taken from the rows.
    objections: Sequence[str] = ()  # Why no model should be released from this reading.

    @property
    def holds_images(self) -> bool:
        return any(len(data.x.shape) > 2 for data in self.splits.values())

    @property
    def silos(self) -> list[str]:
        """Names the sites of the training split, also any whose users are all held out."""
        silos = self.splits["train"].silos
        return silos.names if silos else []


def federate(store: Store, how: DataConfig) -> Dataset:
    """Partitions the training split, and holds out users where that is asked for.

    Args:
        store: the data as it was read.
        how: the partition, and how many users to hold out.

    Returns:
        The users of each split, with the digests that a run keeps of them.
    """
    _check_trainable(store)
    silos = store.splits["train"].silos
    if how.silo_column and not silos:
        raise InputError(f"The training data has no {how.silo_column!r} for data.silo_column.")
    if silos and how.partition != "natural":
        raise InputError(
            f"The users that data.partition={how.partition} simulates would each lie in several "
            "silos. Give the data user ids, and set data.partition=natural."
        )
    if how.test_clients and "test" in store.splits:
        raise InputError("The data has a test split of its own. Set data.test_clients=0.")
    everyone = users.grouped(with_users(store, how))
    splits = {name: users.grouped(store.splits[name]) for name in store.splits if name != "train"}
    splits = {"train": everyone} | splits | hold_out(everyone, how)
    _warn_of_copies(store, splits, how)
    digests = {f"the {name} data": split.digest for name, split in store.splits.items()}
    digests["the classes"] = files.digest([store.labels.names, store.labels.multi_label])
    digests["the user ids"] = hashlib.sha256(everyone.ids.tobytes()).hexdigest()
    account = store.account
    if account and how.partition != "natural":
        account = account | {"user": f"simulated, by the {how.partition} partition"}
    names, multi_label, declared, _ = store.labels
    objections = [] if store.built_in else [*_about_ignored_ids(store, how), *store.objections]
    declared = (declared and not store.classes_from_rows) or store.built_in or bool(how.classes)
    return Dataset(splits, names, multi_label, digests, account, declared, objections)


def require_releasable(dataset: Dataset, how: DataConfig) -> None:
    """Refuses data that would give a user away, whatever noise is added.

    That is data in which one person is several users, or in which a few users decide the classes
    or how the others are read. The message has each reason, with the flags that settle it.
    """
    objections = list(dataset.objections)
    if not dataset.classes_declared and (rare := _rare_classes(dataset)):
        common = sorted(set(dataset.class_names) - set(rare), key=dataset.class_names.index)
        problem = (
            f"Fewer than {FEW_USERS} training users hold the class {some(map(repr, rare))}. The "
            "model names every class, which would give them away. Declare only classes that "
            "anyone may know of: examples of the others are left out."
        )
        offered = common if len(common) > 1 else dataset.class_names
        objections.append(objection(problem, classes_flag(offered)))
    if objections:
        closing = "For an experiment whose model is not to be released, pass --config.seed=0."
        raise InputError("\n".join([*objections, closing]))


def _about_ignored_ids(store: Store, how: DataConfig) -> list[str]:
    has_ids = store.splits["train"].client is not None
    if how.partition == "natural" or not has_ids or how.user_ids == "as_given":
        return []
    problem = (
        f"data.partition={how.partition} spreads each of the data's own users over several "
        "simulated ones, so epsilon would not protect them. If the data's ids are not people, "
        "data.user_ids=as_given says so."
    )
    return [objection(problem, flag("partition", "natural"), flag("user_ids", "as_given"))]


def hold_out(everyone: ClientData, how: DataConfig) -> dict[str, ClientData]:
    """Divides the users into "train", and "test" and "val" where `how` asks for any."""
    held = how.test_clients + how.val_clients
    if held >= everyone.num_clients:
        raise InputError(
            f"data.val_clients and data.test_clients hold out {held} of {everyone.num_clients} "
            "users, which leaves none to train on. Lower them."
        )
    if not held:
        return {"train": everyone}
    # Test users come first, so that they stay the same when validation users return to training.
    rank = users.holdout_rank(everyone.ids, how.partition_seed)
    tested = rank < how.test_clients
    masks = {"train": rank >= held, "test": tested, "val": (rank < held) & ~tested}
    return {name: everyone.select(mask) for name, mask in masks.items() if mask.any()}


def _warn_of_copies(store: Store, splits: dict[str, ClientData], how: DataConfig) -> None:
    """Counts the held-out images whose pixels are those of a training image."""
    taken_from_training = {"val": how.val_clients, "test": how.test_clients}
    keys = {}
    for name, data in splits.items():
        stored = store.splits["train" if taken_from_training.get(name) else name].image_keys
        if stored is None:
            return
        keys[name] = stored[data.rows]
    for name in sorted(keys.keys() - {"train"}):
        if copies := int(np.isin(keys[name], keys["train"]).sum()):
            log.warning(
                "%s of the %s %s images are copies of training images, which flatters their "
                "score. Remove the duplicates.",
                *(f"{copies:,}", f"{len(keys[name]):,}", name),
            )


def _rare_classes(dataset: Dataset) -> list[str]:
    """Lists the classes that fewer than `FEW_USERS` training users hold."""
    train, holders = dataset.splits["train"], np.zeros(len(dataset.class_names), np.int64)
    owners = np.repeat(np.arange(train.num_clients), train.sizes)
    # In parts that end between users, since 0/1 rows for many labels are large.
    cuts = np.unique(train.offsets[owners[::_ROWS_AT_ONCE]])[1:]
    for rows, owner in zip(np.split(train.rows, cuts), np.split(owners, cuts), strict=True):
        y = train.y[rows]
        examples, labels = np.nonzero(y) if y.ndim == 2 else (np.arange(len(y)), y)
        held = np.unique(owner[examples] * len(holders) + labels) % len(holders)
        holders += np.bincount(held, minlength=len(holders))
    return [dataset.class_names[label] for label in np.flatnonzero(holders < FEW_USERS)]


def for_scoring(store: Store, split: str, class_names: list[str], multi_label: bool) -> Dataset:
    """Takes one split (by default the test split, or the only one) in a model's class indices."""
    default = "test" if len(store.splits) > 1 else min(store.splits)
    name = spelling.split_named(split) if split else default
    if name not in store.splits:
        raise InputError(f"The data has the splits {some(store.splits)}. Name one with --split.")
    if store.labels.multi_label and not multi_label:
        raise InputError("The data is multi-label, and the model predicts one label per example.")
    data, stored = users.grouped(store.splits[name]), store.labels.names
    y = data.y[np.arange(len(data.rows))]
    rows, labels = np.nonzero(y) if y.ndim == 2 else (np.arange(len(y)), y)
    # An older model may have a class "7.0", which is now read as "7".
    index = {spelling.canonical(label): i for i, label in enumerate(class_names)}
    index |= {label: i for i, label in enumerate(class_names)}
    if unknown := [stored[label] for label in np.unique(labels) if stored[label] not in index]:
        raise InputError(
            f"The model has no class {some(map(repr, unknown))}. It knows {some(class_names, 20)}. "
            "Labels are matched by name, never by place. Say what they mean, as with "
            f"{shlex.quote(f'--label_values={unknown[0]}=CLASS')} (or skip), or give the data "
            "class names."
        )
    y = np.array([index.get(label, 0) for label in stored], np.int32)[labels]
    if multi_label:
        y, columns = np.zeros((len(data.rows), len(class_names)), np.uint8), y
        y[rows, columns] = 1
    return Dataset({name: dataclasses.replace(data, y=y)}, class_names, multi_label, {})


def describe(dataset: Dataset) -> Json:
    """Counts users, examples, user sizes and classes. A split without user ids has 0 clients."""
    num_classes = len(dataset.class_names)
    result: Json = {
        "num_classes": num_classes,
        "multi_label": dataset.multi_label,
        "input": "images" if dataset.holds_images else "features",
        "class_names": dataset.class_names,
        "reading": dataset.account,
    }
    for name, data in dataset.splits.items():
        result[name] = {"clients": data.num_clients, "examples": len(data.rows)}
        if data.num_clients:
            quartiles = np.quantile(data.sizes, [0, 0.25, 0.5, 0.75, 1], method="lower").tolist()
            sizes = dict(zip(("min", "q1", "median", "q3", "max"), quartiles, strict=True))
            result[name]["examples_per_client"] = sizes | {"mean": float(data.sizes.mean())}
        result[name]["class_counts"] = _class_counts(data, num_classes).tolist()
    return result


def _class_counts(data: ClientData, num_classes: int) -> np.ndarray:
    counts = np.zeros(num_classes, np.int64)
    for rows in np.array_split(data.rows, 1 + len(data.rows) // _ROWS_AT_ONCE):
        y = data.y[rows]
        counts += y.sum(0, np.int64) if y.ndim == 2 else np.bincount(y, minlength=num_classes)
    return counts


def _check_trainable(store: Store) -> None:
    names, _, declared, untrained = store.labels
    if "train" not in store.splits:
        raise InputError(f"The data has no training split, only {some(store.splits)}.")
    if len(names) < 2:
        raise InputError(f"The data has {len(names)} class ({some(names)}); it needs two.")
    if untrained and not declared:
        train = users.grouped(store.splits["train"])
        trained = [names[label] for label in np.flatnonzero(_class_counts(train, len(names)))]
        problem = (
            f"No training example has the label {some(untrained)}. Correct the label, add "
            "training examples of it, or leave it out of data.classes."
        )
        raise InputError(objection(problem, classes_flag(trained)))
    if untrained:
        log.warning("No training example has the label %s.", some(untrained))


def with_users(store: Store, how: DataConfig) -> Split:
    """Gives the training split with the data's own users, or with simulated ones."""
    train = store.splits["train"]
    if how.partition == "natural":
        if train.client is None:
            read = sentences(store.account) if store.account else []
            raise InputError(
                "data.partition=natural needs a user id for each training example, and the data "
                "has none. Name their column with data.client_column or their folders with "
                "data.layout, add them (train_client in an .npz), or simulate users with "
                f"--config.data.partition=iid --config.data.num_clients=N. {' '.join(read)}"
            )
        if how.size_skew:
            raise InputError("data.size_skew is for simulated users, not data.partition=natural.")
        return train
    return train._replace(client=_simulated_owners(store, how), user_ids=None, row_keys=None)


def _simulated_owners(store: Store, how: DataConfig) -> np.ndarray:
    train = store.splits["train"]
    rows = train.x.shape[0]
    if not 1 <= how.num_clients <= rows:
        raise InputError(
            f"data.partition={how.partition} needs data.num_clients between 1 and the {rows:,} "
            f"training examples, not {how.num_clients}."
        )
    if train.client is not None:
        log.warning(
            "data.partition=%s ignores the data's own user ids: epsilon is for the simulated "
            "users, not the real ones. Set data.partition=natural to use them.",
            how.partition,
        )
    rng = np.random.default_rng([how.partition_seed, 0])
    sizes = partitions.user_sizes(rows, how.num_clients, how.size_skew, rng)
    if how.partition == "iid":
        return partitions.iid(sizes, rng)
    if store.labels.multi_label:
        raise InputError(f"data.partition={how.partition} needs one label per example. Use iid.")
    y = train.y[np.arange(rows)]
    if how.partition == "shards":
        return partitions.shards(y, sizes, how.classes_per_client, rng)
    if how.partition == "dirichlet":
        return partitions.dirichlet(y, sizes, how.alpha, rng)
    if train.coarse is None:
        raise InputError(
            "data.partition=pachinko needs coarse labels (a coarse_label column, or train_coarse "
            "in an .npz), and the data has none. Use data.partition=dirichlet."
        )
    return partitions.pachinko(y, train.coarse, sizes, how.alpha, how.beta, rng)
