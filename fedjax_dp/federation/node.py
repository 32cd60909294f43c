"""A node: it runs the engine over its own users, and answers each round of its recipe once.

All that the guarantee rests on comes from the node's own copy of the recipe. A request gives only
the round's number, the parameters, and the bound if the recipe lets that adapt.
"""

import dataclasses
import functools
import hashlib
import secrets
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.config.schema import Config
from fedjax_dp.data.dataset import Dataset, require_releasable
from fedjax_dp.data.reading import sentences
from fedjax_dp.engine import hardware
from fedjax_dp.engine.round import Job, RoundDraws, State, initial_state, settings_for, sum_cohort
from fedjax_dp.errors import InputError, log
from fedjax_dp.federation import messages, recipes
from fedjax_dp.federation.ledger import open_ledger
from fedjax_dp.federation.messages import MessageError
from fedjax_dp.federation.recipes import Public, Recipe
from fedjax_dp.privacy import randomness
from fedjax_dp.privacy.aggregators import MAX_CLIP, MIN_CLIP, Aggregator, Contribution
from fedjax_dp.privacy.trust import SiloGaussian
from fedjax_dp.run import build

FAILED = "The node failed. Its own log says why."
# Below this no parameter can overflow a whitening, whose NaN in one user would reach the sum.
_LARGEST_VALUE = 2 * MAX_CLIP
_REQUIRED = ("recipe", "workdir", "data.path")
_ONE_USER = {"data.partition": "iid", "data.num_clients": 1, "data.user_ids": "as_given"}
_SHUFFLING_SEED = 0  # No guarantee needs secret shuffling, and this one repeats a simulation's.


def respond(options: Mapping[str, object], request: bytes) -> bytes | str:
    """Answers a request, or says why not in words that tell nothing of the data.

    Args:
        options: the operator's. "recipe" is the site's copy of recipe.json, and "workdir" the
            folder for its answers. With "one_user", all of the data is one person's. The rest are
            settings, of which "data.path" is required.
        request: from the server, which is not trusted.

    Returns:
        The answer, or the reason as text.
    """
    try:
        return Node.of(options).answer(request)
    except MessageError as error:
        log.warning("Refused a request: %s", error)
        return str(error)
    except Exception as error:  # Its text may name a user, a label or a file.
        log.warning("Cannot answer: %s", error if isinstance(error, InputError) else repr(error))
        return FAILED


@dataclasses.dataclass(eq=False)
class Node:
    """A site's recipe, with its own settings in `config`, and the folder for its answers."""

    recipe: Recipe
    config: Config
    workdir: Path
    one_user: bool

    @classmethod
    def of(cls, options: Mapping[str, object]) -> "Node":
        """Makes a node from the `options` of `respond`."""
        if missing := [key for key in _REQUIRED if not options.get(key)]:
            raise InputError(f"The node has no {missing[0]}. Add it to --node-config.")
        settings = dict(options)
        path, workdir = (files.user_path(str(settings.pop(key))) for key in ("recipe", "workdir"))
        if not isinstance(one_user := settings.pop("one_user", False), bool):
            raise InputError(f"one_user must be true or false without quotes, not {one_user!r}.")
        recipe = recipes.read(path)
        config = recipe.config_with(settings)
        if one_user:
            config = config.changed(_ONE_USER)
        return cls(recipe, config, workdir, one_user)

    def answer(self, request: bytes) -> bytes:
        """Returns the round's one answer, which is repeated only for the same request."""
        header, rounds = messages.header_of(request), sum(self.recipe.rounds)
        if header["recipe"] != self.recipe.digest:
            raise MessageError("The node has another recipe than the server.")
        if not 0 <= header["round"] <= rounds:
            raise MessageError(f"The recipe allows rounds 1 to {rounds}, and no others.")
        reply = {key: header[key] for key in ("recipe", "round", "server")}
        reply |= {"request": hashlib.sha256(request).hexdigest(), "one_user": self.one_user}
        is_ours = all(path.name == "answers" for path in self.workdir.glob("*"))
        files.private_dir(self.workdir, is_ours)
        with open_ledger(self.workdir / "answers") as ledger:
            if not ledger.is_open_to(header):
                raise MessageError(messages.SPENT)
            if not ledger.newest:
                log.info("The recipe has %s.", self.recipe.verified(self._public.plan).terms)
            if header["round"] == 0:
                users = self._job.placements[0].users  # All that can fail on the data is done.
                log.info("The node is ready, with %d users.", users.num_clients)
                return messages.encode(reply, ())
            answer = ledger.once(header["round"], functools.partial(self._computed, request, reply))
        # An answer of message format 1 names only its server, which asked one thing in a round.
        given = messages.header_of(answer)
        if any(given.get(key, reply[key]) != reply[key] for key in ("server", "request")):
            raise MessageError(messages.SPENT)
        return answer

    def _computed(self, request: bytes, reply: Json) -> bytes:
        setup, plan = self._public
        t = reply["round"] - 1
        index = plan.stage_index(t)
        aggregator = plan.stages[index].applied_aggregator
        with jax.default_device(setup.hardware.devices[0]):
            first = initial_state(self._job, setup.params, index)
            like = messages.request_of(setup.executors[index].computation, first)
            state = messages.arrays_of(request, like, _LARGEST_VALUE)
            state = state._replace(round=np.full(1, t, np.int32), clip=_bound(aggregator, state))
            # Fresh in each round and never stored, so that no draw can serve a second sum.
            seed = secrets.randbits(256)
            total = self._sum(index, state, seed)
        if isinstance(aggregator, SiloGaussian):
            key = randomness.noise_key(seed, "noise", t)
            total = aggregator.one_silo().noised_for_sending(state.clip[0], total, key)
        nonce = secrets.token_hex(16)  # It lets the server tell a copy from an equal sum.
        return messages.encode(reply | {"nonce": nonce}, messages.answer_of(aggregator, total))

    def _sum(self, index: int, state: State, seed: int) -> Contribution:
        """Samples the node's users, and returns the sum of their clipped vectors."""
        t, placement = int(state.round[0]), self._job.placements[index]
        sampler = self._public.plan.stages[index].drawing_from(placement.users.num_clients).sampler
        user_key = randomness.key_data(_SHUFFLING_SEED, "users", t)
        draws = RoundDraws(_SHUFFLING_SEED, t, sampler.draw(seed, t), user_key)
        sums = sum_cohort(placement, state, settings_for(self._job, index), draws)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[0], sums.contribution)

    @functools.cached_property
    def _public(self) -> Public:
        machine = hardware.start(self.config.engine, self.config.trains_on_images)
        return self.recipe.set_up(self.config, machine)

    @functools.cached_property
    def _job(self) -> Job:
        """Puts the recipe's stages on the node's users."""
        setup, plan = self._public
        data = setup.data._replace(dataset=_site_data(self.recipe, self.config))
        samples = any(stage.sampler.rate < 1 for stage in plan.stages)
        if samples and self.config.for_release and data.dataset.splits["train"].num_clients == 1:
            raise InputError(
                "The node has one user, and the time that it takes would show whether that user "
                "was sampled. It needs a recipe with privacy.sampling=full and head.cohort_size=0."
            )
        setup = dataclasses.replace(setup, data=data)
        # The shapes follow the plan's cohort size, which is public, and not the node's own count.
        member = build.member_of(setup.config, plan, "")
        return build.make_job(setup, [member], _SHUFFLING_SEED)


def _bound(aggregator: Aggregator, state: State) -> np.ndarray:
    """Gives the round's clip bound [1]. The noise scales with it, so any within range is safe."""
    if not getattr(aggregator, "quantile", 0):
        return np.full(1, aggregator.clip, np.float32)
    if not np.float32(MIN_CLIP) <= state.clip[0] <= np.float32(MAX_CLIP):
        raise MessageError(f"The clip bound must be from {MIN_CLIP:g} to {MAX_CLIP:g}.")
    return np.asarray(state.clip)


def _site_data(recipe: Recipe, config: Config) -> Dataset:
    """Reads the site's training split, in the form of the recipe's model."""
    # The site is one silo, whether or not its files say so.
    dataset = build.load_data(config.changed({"privacy.trust": "central"})).dataset
    if dataset.account:
        log.info("%s", " ".join(sentences(dataset.account)))
    if config.for_release:
        require_releasable(dataset, config.data)
    users = dataset.splits["train"]
    if recipe.features and users.x.shape[1] != recipe.features:
        raise InputError(
            f"The data has {users.x.shape[1]} features, and the recipe {recipe.features}."
        )
    if dataset.class_names != recipe.classes:
        raise InputError("The data's classes are not the recipe's.")
    return dataset._replace(splits={"train": users})
