"""Drives the round loop for the folders of a run's members: resuming, saving and stopping."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from fedjax_dp.aliases import Json, Params
from fedjax_dp.engine import hosts
from fedjax_dp.engine.rounds import Job, State, initial_state, run_rounds
from fedjax_dp.errors import log
from fedjax_dp.experiment.journal import Journal
from fedjax_dp.experiment.signals import held_signals
from fedjax_dp.progress import progress_bar

T = TypeVar("T")
_CHECKPOINT_SECONDS = 30.0


class Cadence(NamedTuple):
    eval_every: int
    checkpoint_every: int


def run_to_end(
    job: Job,
    params: Params,
    journals: dict[int, Journal],
    validate: Callable[[Params], dict[str, float]] | None,
    cadence: Cadence,
) -> dict[int, Params]:
    """Trains from `params` or from checkpoints, and returns the parameters of those that finish.

    `journals` is by member index. A member that has none, or has diverged, is computed all the
    same: in a narrower job the others would round differently.
    """
    total, live = job.members[0].plan.rounds, dict(journals)
    state = _restore(job, params, live)
    done = hosts.broadcast(int(state.round[0]))
    for journal in live.values():
        journal.rewind(done)
    state = hosts.broadcast_arrays(state)

    def scores_after(done: int) -> bool:
        return validate is not None and (_due(done, cadence.eval_every) or done == total)

    def pauses(done: int) -> bool:
        return scores_after(done) or _due(done, cadence.checkpoint_every)

    with (
        progress_bar("Training", total, "round", done) as bar,
        held_signals() as signals,
        contextlib.closing(run_rounds(job, state, pauses)) as results,
    ):
        saved_round, result = done, None
        saved = started = time.monotonic()
        for result in signals.until_caught(results):
            done, now = done + 1, time.monotonic()
            seconds, started = (now - started) / len(job.members), now
            for i, journal in list(live.items()):
                journal.add(result._replace(report=_member(result.report, i)), seconds)
                if journal.diverged:
                    del live[i]
                elif validate and scores_after(done):
                    journal.write(validate(_member(result.state().params, i)))
                else:
                    journal.write(None)
            if not live:
                break
            overdue = time.monotonic() - saved > _CHECKPOINT_SECONDS
            save = _due(done, cadence.checkpoint_every) if cadence.checkpoint_every else overdue
            if save or done == total:
                _save(live, result.state())
                saved_round, saved = done, time.monotonic()
            _show(bar, live[min(live)].rows[-1])
            if save or scores_after(done):  # Neither counts as training.
                started = time.monotonic()
        state = result.state() if result else state
        if signals.caught:
            if done > saved_round:
                _save(live, state)
            log.warning("Saved round %d. Run the same command to carry on.", done)
    return {i: _member(state.params, i) for i in live}


def follow(job: Job, params: Params) -> None:
    """The other processes' part of `run_to_end`: the leader's state, and then the rounds."""
    done = hosts.broadcast(0)  # The leader's value takes the place of this one.
    stage = job.members[0].plan.stage_index(max(0, done - 1))
    for _ in run_rounds(job, hosts.broadcast_arrays(initial_state(job, params, stage))):
        pass


def _save(journals: dict[int, Journal], state: State) -> None:
    for i, journal in journals.items():
        journal.save(_member(state, slice(i, i + 1)))


def _due(done: int, every: int) -> bool:
    return every > 0 and done % every == 0


def _member(tree: T, index: int | slice) -> T:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def _restore(job: Job, params: Params, journals: dict[int, Journal]) -> State:
    """The newest state of which every member has a checkpoint, or else the first."""
    rounds = set.intersection(*(set(journal.saved_rounds()) for journal in journals.values()))
    for done in sorted(rounds, reverse=True):
        like = initial_state(job, params, job.members[0].plan.stage_index(done - 1))
        found = {
            i: journal.restore(done, _member(like, slice(1))) for i, journal in journals.items()
        }
        if all(found.values()):
            log.info("Resuming after round %d.", done)
            states: Sequence[State | None] = [
                found.get(i, found[min(found)]) for i in range(len(job.members))
            ]
            return jax.tree.map(lambda *leaves: np.concatenate(leaves), *states)
    return initial_state(job, params)


def _show(bar: tqdm, row: Json) -> None:
    if scores := row["unprotected"].get("val"):
        name = "accuracy" if "accuracy" in scores else "macro_ap"
        bar.set_postfix_str(f"val {name} {scores[name]:.3f}", refresh=False)
    bar.update()
