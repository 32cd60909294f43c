"""Each held-out user fine-tunes the model on a share of its examples, and is scored on the rest.

Nothing goes back to the server, so this spends no privacy.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp.aliases import Json, Params
from fedjax_dp.config.schema import ClientConfig, Config
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import packing
from fedjax_dp.engine.computation import User
from fedjax_dp.errors import InputError
from fedjax_dp.methods.local_sgd import local_sgd
from fedjax_dp.methods.method import Workload
from fedjax_dp.models import tuning
from fedjax_dp.privacy import randomness
from fedjax_dp.run import evaluation
from fedjax_dp.run.build import Setup
from fedjax_dp.run.model.workloads import training_limits


def splits_for(dataset: Dataset, max_examples: int) -> list[str]:
    """Lists those of the test and validation splits that have a user with two examples or more."""
    held_out = (name for name in ("test", "val") if name in dataset.splits and max_examples > 1)
    usable: list[str] = [name for name in held_out if (dataset.splits[name].sizes > 1).any()]
    if usable:
        return usable
    raise InputError(
        "personalize.epochs needs held-out users with two examples or more. Give the test data "
        "user ids, or set data.test_clients or data.val_clients."
    )


def personalized(setup: Setup, config: Config, params: Params) -> Json:
    """Scores the test users, or else the validation users. With both, "val" has the latter."""
    splits = splits_for(setup.data.dataset, config.client.max_examples)
    first, *val = (_on_split(setup, config, params, split) for split in splits)
    return first | {"val": val[0]} if val else first


def _on_split(setup: Setup, config: Config, params: Params, split: str) -> Json:
    """Averages users' scores before and after tuning, on the examples that they did not tune on.

    A user's few examples have no AUROC, so "pooled" has the scores of all of them after tuning.
    """
    settings, cap, workload = config.personalize, config.client.max_examples, setup.whole
    users = _shuffled(setup.splits[split].select(setup.splits[split].sizes > 1), config.seed or 0)
    client = ClientConfig(settings.learning_rate, settings.epochs, config.client.batch_size)
    sizes, everyone = np.minimum(users.sizes, cap), np.arange(users.num_clients)
    limits = training_limits(workload, setup.hardware)
    layout = packing.lay_out(sizes, None, cap, len(sizes), limits)
    key = randomness.key_data(config.seed or 0, "personalize")

    @jax.jit
    def logits_of(frozen: Params, params: Params, block: packing.Block) -> jax.Array:
        keys = randomness.user_keys(key, block.id)
        lanes = User(block.x, block.y, block.size, keys)  # type: ignore[arg-type]
        tune = functools.partial(_before_and_after, workload, client, frozen, params)
        return jax.vmap(tune)(lanes)

    frozen, scores = jax.device_put(workload.model.frozen), {}

    def after_tuning() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each user's logits and labels, and notes its two scores."""
        for shape, packed in packing.pack(everyone, sizes, layout, 1):
            for (lanes,) in packed:
                block = packing.gather(users, lanes, shape.slots, cap, config.seed or 0, 0)
                tuned = np.rint(settings.share * block.size).clip(1, block.size - 1)
                tuned = tuned.astype(np.int32)
                logits = np.asarray(logits_of(frozen, params, block._replace(size=tuned)))
                for lane in np.flatnonzero(block.size):
                    rest = slice(tuned[lane], block.size[lane])
                    both, y = logits[lane, :, rest].copy(), np.asarray(block.y[lane, rest])
                    scores[lanes[lane]] = [evaluation.example_scores(z, y).mean() for z in both]
                    yield both[1], y

    pooled = {}
    if setup.data.dataset.multi_label:
        collections.deque(after_tuning(), maxlen=0)
    else:
        pooled = evaluation.single_label(evaluation.kept(after_tuning)).metrics
    before, after = np.mean(list(scores.values()), axis=0).tolist()
    means = {"before": before, "after": after, "pooled": pooled}
    return means | {"users": len(scores), "split": split}


def _before_and_after(
    workload: Workload, client: ClientConfig, frozen: Params, params: Params, user: User
) -> jax.Array:
    """Tunes on the first `user.size` examples, and gives logits [2, slots, K] before and after."""
    trained = tuning.trained(params)

    def logits(now: Params, x: jax.Array, keys: jax.Array) -> jax.Array:
        return workload.logits(frozen, params | now, x, keys)

    delta, _ = local_sgd(logits, trained, client, user)
    after = params | jax.tree.map(jnp.add, trained, delta)
    return jnp.stack([workload.model.apply(frozen, tree, user.x) for tree in (params, after)])


def _shuffled(users: ClientData, seed: int) -> ClientData:
    """Shuffles each user's examples, since files are often sorted by class."""
    owners = np.repeat(np.arange(users.num_clients), users.sizes)
    draws = randomness.generator(seed, "personalize").random(len(owners))
    return dataclasses.replace(users, rows=users.rows[np.lexsort((draws, owners))])
