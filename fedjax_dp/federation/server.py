"""The server: an executor whose users are at the nodes, in the loop of an ordinary run.

A round's noised mean is stored in the run folder before the model moves. A server that resumes
from an earlier checkpoint replays those, and so never releases a round in two forms.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import cast

import jax
import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Array, Json, PathLike, PyTree
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import hardware
from fedjax_dp.engine.computation import Computation
from fedjax_dp.engine.executors.base import Executor
from fedjax_dp.engine.packing import Layout
from fedjax_dp.engine.round import (
    MemberSettings,
    Placement,
    RoundDraws,
    RoundResult,
    State,
    Tally,
    Work,
    take_step,
)
from fedjax_dp.errors import InputError, log
from fedjax_dp.federation import messages
from fedjax_dp.federation.ledger import Ledger, open_ledger
from fedjax_dp.federation.messages import MessageError
from fedjax_dp.federation.recipes import Public, Recipe
from fedjax_dp.privacy import randomness
from fedjax_dp.privacy.aggregators import Aggregate, Aggregator, Contribution, Gaussian
from fedjax_dp.run import claim
from fedjax_dp.run.journal import Journal
from fedjax_dp.run.resume import Run, outcome
from fedjax_dp.run.train import train_together
from fedjax_dp.storage import migrate
from fedjax_dp.storage.rundir import RunDir, open_run

# Sends a request to every node. It returns, by node, the answer or the reason for none as text.
Ask = Callable[[bytes], Mapping[object, bytes | str]]


def train(recipe: Recipe, workdir: PathLike, ask: Ask, options: Mapping[str, object]) -> Json:
    """Trains on the nodes' data, or carries on the run in `workdir`.

    Args:
        recipe: what to train.
        workdir: the run folder.
        ask: the transport.
        options: the server's own settings, such as "model.weights".

    Returns:
        The content of summary.json. It has no scores, since the server has no data.
    """
    config = recipe.config_with(options)
    machine = hardware.start(config.engine)
    with open_run(workdir) as folder, jax.default_device(machine.devices[0]):
        folder.require_same("contents", {"the recipe": recipe.digest})
        if not folder.finished:
            migrate.require_resumable(folder)
            public = recipe.set_up(config, machine)
            with open_ledger(folder.path / "releases") as ledger:
                _train(recipe, public, folder, ledger, ask)
        return outcome(folder)


def _train(recipe: Recipe, public: Public, folder: RunDir, ledger: Ledger, ask: Ask) -> None:
    (setup, plan), config = public, public.setup.config
    recipe.verified(plan)
    seed = folder.secret_seed()
    guarantee = claim.guarantee_of(config, plan, setup.data, seed)
    guarantee = dataclasses.replace(guarantee, at_sites=True)
    executors = tuple(
        cast(Executor, Nodes(executor.computation, public.total(i), recipe.digest, ledger, ask))
        for i, executor in enumerate(setup.executors)
    )
    run = Run(config, folder, folder.record, seed, plan, guarantee, {"the recipe": recipe.digest})
    train_together(dataclasses.replace(setup, executors=executors), [run], _NodesJournal)


@dataclasses.dataclass(eq=False)
class Nodes:
    """Stands in for one member's `Executor`. `total` has a sum's shapes; `recipe` is a digest."""

    computation: Computation
    total: Contribution
    recipe: str
    ledger: Ledger
    ask: Ask

    def lay_out(self, users: ClientData, cohort_size: int) -> Layout:
        return ()

    def run(
        self,
        placement: Placement,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> Generator[RoundResult, None, None]:
        """Yields each round. Its tally counts the nodes that answered, and holds nothing else.

        This is `finish_round`, with the ledger between its noise and its step.
        """
        step = jax.jit(functools.partial(take_step, self.computation))
        aggregator = jax.tree.map(lambda leaf: leaf[0], settings.aggregator)
        zero = np.zeros(1, np.float32)
        for draws in rounds:
            release = functools.partial(self._release, aggregator, state, draws)
            stored = self.ledger.once(draws.number + 1, release)
            with self.ledger.reading(draws.number + 1):
                mean, clip = messages.arrays_of(stored, (self.total.vector, state.clip))
            noisy = Aggregate(jax.tree.map(lambda leaf: leaf[None], mean), clip, (), zero, zero)
            tally = Tally._make(zero for _ in Tally._fields)
            tally = tally._replace(users=zero + messages.header_of(stored)["nodes"])
            state, report = jax.device_get(step(state, settings, noisy, tally))
            yield RoundResult(lambda now=state: now, report, Work(0, 0, 0, 0, 0), False)  # type: ignore[misc]

    def _release(self, aggregator: Aggregator, state: State, draws: RoundDraws) -> bytes:
        """Asks the nodes, and makes the round's noised mean and next bound of their answers."""
        server = files.digest([draws.seed, "server"])  # The secret seed cannot be found from it.
        header = {"recipe": self.recipe, "round": draws.number + 1, "server": server}
        replies = self.ask(messages.encode(header, messages.request_of(self.computation, state)))
        answers = _usable(replies, header, messages.answer_of(aggregator, self.total))
        if not answers:
            raise InputError(
                f"No node answered round {header['round']}, so nothing of it was released. See the "
                "warnings above and the nodes' logs, then run the same command to carry on."
            )
        names = sorted(answers)  # So that the same answers give the same bits.
        parts = jax.tree.map(lambda *leaves: sum(leaves), *(answers[name] for name in names))
        total = Contribution(**{"weight": np.float32(0), "votes": np.float32(0)} | parts)
        # Should a release ever be lost, two different sums still never share their noise.
        key = randomness.noise_key(draws.seed, "noise", draws.number, names)
        noisy = _noisy_mean(aggregator, state.clip[0], total, key)
        return messages.encode(header | {"nodes": len(answers)}, (noisy.vector, noisy.clip[None]))


def _noisy_mean(aggregator: Aggregator, clip: Array, total: Contribution, key: Array) -> Aggregate:
    if not isinstance(aggregator, Gaussian):
        return aggregator.noisy_mean(clip, (), total, key)
    if aggregator.trust == "central":  # The silos' sums have their noise already.
        total = aggregator.noised_for_sending(clip, total, key)
    return aggregator.mean_of(clip, (), total)


def _usable(replies: Mapping[object, bytes | str], asked: Json, like: PyTree) -> dict[str, PyTree]:
    """Reads the answers, by digest: two nodes with one workdir must not count their users twice."""
    answers, limit = {}, float(np.finfo(np.float32).max) / (1 + len(replies))  # The sum is finite.
    for node, reply in replies.items():
        try:
            if isinstance(reply, str):
                raise MessageError(f"{reply[:300]!a}")
            header = messages.header_of(reply)
            if any(header[key] != asked[key] for key in ("recipe", "round")):
                raise MessageError("Its answer is to another request.")
            answers[hashlib.sha256(reply).hexdigest()] = messages.arrays_of(reply, like, limit)
        except MessageError as error:
            log.warning("Node %s is absent from round %d: %s", node, asked["round"], error)
    return answers


class _NodesJournal(Journal):
    """Writes how many nodes answered, and null for all that the server does not learn."""

    def add(self, result: RoundResult, seconds: float) -> None:
        tally, stage = result.report.tally, self.plan.stages[self.plan.stage_index(len(self.rows))]
        expected = tally._replace(users=np.asarray(stage.sampler.cohort_size))  # For throughput.
        super().add(result._replace(report=result.report._replace(tally=expected)), seconds)
        unknown = dict.fromkeys(self.rows[-1]["unprotected"])
        self.rows[-1]["unprotected"] = unknown | {"dropped": 0, "nodes": int(tally.users)}
