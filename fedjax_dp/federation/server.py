"""The server: an executor whose users are at the nodes, in the loop of an ordinary run.

A round's noised mean is stored in the run folder before the model moves. A server that resumes
from an earlier checkpoint replays those, and so never releases a round in two forms.
"""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import cast

import jax
import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Array, Json, PathLike, PyTree
from fedjax_dp.config.schema import Config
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
from fedjax_dp.errors import InputError, log, some
from fedjax_dp.federation import messages
from fedjax_dp.federation.ledger import Ledger, open_ledger
from fedjax_dp.federation.messages import MessageError
from fedjax_dp.federation.recipes import Public, Recipe
from fedjax_dp.privacy import randomness
from fedjax_dp.privacy.aggregators import Aggregate, Aggregator, Contribution, Gaussian
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run import claim
from fedjax_dp.run.journal import Journal
from fedjax_dp.run.resume import Run, outcome
from fedjax_dp.run.train import train_together
from fedjax_dp.storage import migrate
from fedjax_dp.storage.rundir import RunDir, open_run

# Sends a request to every node. It returns, by node's name, the answer or the reason for none.
Ask = Callable[[bytes], Mapping[object, bytes | str]]


def train(
    recipe: Recipe, workdir: PathLike, ask: Ask, options: Mapping[str, object], nodes: int = 1
) -> Json:
    """Trains on the nodes' data, or carries on the run in `workdir`.

    Args:
        recipe: what to train.
        workdir: the run folder.
        ask: the transport.
        options: the server's own settings, such as "model.weights".
        nodes: how many must pass their check before any is asked for a round.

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
                _train(recipe, public, folder, ledger, Sites(ask, nodes, folder.path))
        return outcome(folder)


def _train(recipe: Recipe, public: Public, folder: RunDir, ledger: Ledger, sites: "Sites") -> None:
    (setup, plan), config = public, public.setup.config
    recipe.verified(plan)
    seed = folder.secret_seed()
    guarantee = claim.guarantee_of(config, plan, setup.data, seed)
    guarantee = dataclasses.replace(guarantee, at_sites=True)
    executors = tuple(
        cast(Executor, Nodes(executor.computation, public.total(i), recipe.digest, ledger, sites))
        for i, executor in enumerate(setup.executors)
    )
    run = Run(config, folder, folder.record, seed, plan, guarantee, {"the recipe": recipe.digest})
    journal = functools.partial(_NodesJournal, ledger)
    train_together(dataclasses.replace(setup, executors=executors), [run], journal)


@dataclasses.dataclass(eq=False)
class Sites:
    """Asks the nodes for rounds, once `needed` of them have shown that they can answer."""

    transport: Ask
    needed: int
    workdir: Path
    _checked: bool = False

    def ask(self, header: Json, state: State) -> Mapping[object, bytes | str]:
        if not self._checked:
            self._check(header | {"round": 0})
            self._checked = True
        return self._replies(self._request(header, state))

    def _check(self, header: Json) -> None:
        replies = self._replies(messages.encode(header, ()))
        failed = [f"{n}: {reply[:300]!a}" for n, reply in replies.items() if isinstance(reply, str)]
        if (ready := len(replies) - len(failed)) < self.needed:
            raise InputError(
                f"Only {ready} of the {self.needed} nodes passed their check, which spent nothing. "
                f"These did not: {some(failed)}. Mend them or lower `nodes`, then run the same "
                "command again."
            )
        if failed:
            log.warning("Going on, although these nodes failed their check: %s", some(failed))

    def _request(self, header: Json, state: State) -> bytes:
        """Keeps the open round's request, since a resumed server's state may round differently."""
        path = self.workdir / "request.bin"
        with contextlib.suppress(FileNotFoundError, MessageError):
            if header.items() <= messages.header_of(request := path.read_bytes()).items():
                return request
        files.write_atomically(path, request := messages.encode(header, state), mode=0o600)
        return request

    def _replies(self, request: bytes) -> Mapping[object, bytes | str]:
        replies = self.transport(request)
        if spent := [node for node, reply in replies.items() if reply == messages.SPENT]:
            raise InputError(
                f"These nodes have spent their budget on another run: {some(spent)}. To carry that "
                "run on, give its workdir. A new run costs their users its epsilon again. To begin "
                "one, have each site that agrees restart its node with a new workdir, use a new "
                "workdir here too, and give the earlier run's folder to `statement --spent`."
            )
        return replies


@dataclasses.dataclass(eq=False)
class Nodes:
    """Stands in for one member's `Executor`. `total` has a sum's shapes; `recipe` is a digest."""

    computation: Computation
    total: Contribution
    recipe: str
    ledger: Ledger
    sites: Sites

    def lay_out(self, users: ClientData, cohort_size: int) -> Layout:
        return ()

    def run(
        self,
        placement: Placement,
        state: State,
        settings: MemberSettings,
        rounds: Iterable[RoundDraws],
    ) -> Generator[RoundResult, None, None]:
        """Yields each round, with an empty tally.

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
            state, report = jax.device_get(step(state, settings, noisy, tally))
            yield RoundResult(lambda now=state: now, report, Work(0, 0, 0, 0, 0), False)  # type: ignore[misc]

    def _release(self, aggregator: Aggregator, state: State, draws: RoundDraws) -> bytes:
        """Asks the nodes, and makes the round's noised mean and next bound of their answers."""
        server = files.digest([draws.seed, "server"])  # The secret seed cannot be found from it.
        header = {"recipe": self.recipe, "round": draws.number + 1, "server": server}
        replies = self.sites.ask(header, messages.request_of(self.computation, state))
        answers, sites = _usable(replies, header, messages.answer_of(aggregator, self.total))
        if not answers:
            raise InputError(
                f"No node answered round {header['round']}, so nothing of it was released. See the "
                "warnings above and the nodes' logs, then run the same command to carry on."
            )
        digests = sorted(answers)  # So that the same answers give the same bits.
        parts = jax.tree.map(lambda *leaves: sum(leaves), *(answers[name] for name in digests))
        total = Contribution(**{"weight": np.float32(0), "votes": np.float32(0)} | parts)
        # Should a release ever be lost, two different sums still never share their noise.
        key = randomness.noise_key(draws.seed, "noise", draws.number, digests)
        noisy = _noisy_mean(aggregator, state.clip[0], total, key)
        header |= {"nodes": len(answers), "sites": sites}
        return messages.encode(header, (noisy.vector, noisy.clip[None]))


def _noisy_mean(aggregator: Aggregator, clip: Array, total: Contribution, key: Array) -> Aggregate:
    if not isinstance(aggregator, Gaussian):
        return aggregator.noisy_mean(clip, (), total, key)
    if aggregator.trust == "central":  # The silos' sums have their noise already.
        total = aggregator.noised_for_sending(clip, total, key)
    return aggregator.mean_of(clip, (), total)


def _usable(
    replies: Mapping[object, bytes | str], asked: Json, like: PyTree
) -> tuple[dict[str, PyTree], list[str]]:
    """Reads the answers.

    Returns:
        Their arrays by digest, so that two nodes with one workdir count once. Then the names of the
        nodes that gave them, but for nodes of one user, whose names would be those of people.
    """
    answers, limit = {}, float(np.finfo(np.float32).max) / (1 + len(replies))  # The sum is finite.
    sites = {}
    for node, reply in replies.items():
        try:
            if isinstance(reply, str):
                raise MessageError(f"{reply[:300]!a}")
            header, digest = messages.header_of(reply), hashlib.sha256(reply).hexdigest()
            if any(header[key] != asked[key] for key in asked):
                raise MessageError("Its answer is to another request.")
            answers[digest] = messages.arrays_of(reply, like, limit)
            if header.get("one_user") is False:
                sites[digest] = str(node)
        except MessageError as error:
            log.warning("Node %s is absent from round %d: %s", node, asked["round"], error)
    return answers, sorted(sites.values())


class _NodesJournal(Journal):
    """Writes who answered, and null for all that the server does not learn."""

    def __init__(self, ledger: Ledger, folder: RunDir, plan: Plan, config: Config) -> None:
        super().__init__(folder, plan, config)
        self._ledger = ledger

    def add(self, result: RoundResult, seconds: float) -> None:
        tally, stage = result.report.tally, self.plan.stages[self.plan.stage_index(len(self.rows))]
        expected = tally._replace(users=np.asarray(stage.sampler.cohort_size))  # For throughput.
        super().add(result._replace(report=result.report._replace(tally=expected)), seconds)
        release = messages.header_of(self._ledger.stored(len(self.rows)))
        who = {key: release[key] for key in ("nodes", "sites") if key in release}
        unknown = dict.fromkeys(self.rows[-1]["unprotected"])
        self.rows[-1]["unprotected"] = unknown | {"dropped": 0} | who
