"""Trains a job from `build.py`: resumes it, takes it through its rounds, and exports its models.

    state   = restore(job, params, journals)
    trained = train_rounds(job, state, journals, validate, cadence, tell_others)
    finish(setup, inputs, config, guarantee, journal, trained[member])

A job has one member, or several of a sweep side by side. A `Journal` writes one member's metrics
and checkpoints. `engine/rounds.py` says what a round is, `claim.py` words the guarantee, and
`launch.py` opens the folders and calls all of this.
"""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from fedjax_dp.aliases import Json, Params
from fedjax_dp.config.schema import Config
from fedjax_dp.engine.round import Job, RoundResult, State, initial_state, run_rounds
from fedjax_dp.errors import log
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.models import tuning
from fedjax_dp.progress import progress_bar
from fedjax_dp.reporting.pages import write_run_page
from fedjax_dp.run import evaluation, summary
from fedjax_dp.run.build import Inputs, Setup
from fedjax_dp.run.journal import Journal
from fedjax_dp.run.signals import held_signals
from fedjax_dp.storage import export

T = TypeVar("T")
Journals = dict[int, Journal]  # By the member's index in the job.
Validate = Callable[[Params], dict[str, float]]
_CHECKPOINT_SECONDS = 30.0
_SAVING_SHARE = 0.1  # Of the time, at most. Many users' states are slow to save.


class Cadence(NamedTuple):
    """When to score and when to save. The methods take the number of rounds that are done."""

    rounds: int
    eval_every: int
    checkpoint_every: int
    has_validation_data: bool

    def scores_after(self, done: int) -> bool:
        return self.has_validation_data and (_due(done, self.eval_every) or done == self.rounds)

    def saves_after(self, done: int, seconds_unsaved: float, seconds_to_save: float = 0) -> bool:
        every = self.checkpoint_every
        interval = max(_CHECKPOINT_SECONDS, seconds_to_save / _SAVING_SHARE)
        due = _due(done, every) if every else seconds_unsaved > interval
        return due or done == self.rounds

    def pauses_after(self, done: int) -> bool:
        """Whether the engine should stop here rather than compute later rounds ahead."""
        return self.scores_after(done) or _due(done, self.checkpoint_every)


def restore(job: Job, params: Params, journals: Journals) -> State:
    """Returns the newest state of which every journal has a checkpoint, or else the first state."""
    state = initial_state(job, params)
    saved = set.intersection(*(set(journal.saved_rounds()) for journal in journals.values()))
    for done in sorted(saved, reverse=True):
        like = initial_state(job, params, job.members[0].plan.stage_index(done - 1))
        found = {i: each.restore(done, _member(like, slice(1))) for i, each in journals.items()}
        if all(found.values()):  # A damaged checkpoint gives None.
            log.info("Resuming after round %d.", done)
            # A member without a journal borrows another's state, and its results are ignored.
            members = [found.get(i, found[min(found)]) for i in range(len(job.members))]
            state = jax.tree.map(lambda *leaves: np.concatenate(leaves), *members)
            break
    for journal in journals.values():
        journal.rewind(int(state.round[0]))
    return state


def train_rounds(
    job: Job,
    state: State,
    journals: Journals,
    validate: Validate,
    cadence: Cadence,
    tell_others: Callable[[int, bool], object],
) -> dict[int, Params]:
    """Runs the rounds from `state` to the end, with scoring and saving.

    A member that has no journal, has diverged or has run out of patience is still computed, and
    ignored: dropping it would change the arrays' shapes, and with them the others' last bits.

    Args:
        job, state: what to train, and where it stands.
        journals: of the members whose results are wanted.
        validate: scores parameters on the validation data.
        cadence: when to score and when to save.
        tell_others: tells any other processes the rounds done, and whether to stop there.

    Returns:
        The parameters to export, the last or the best, for each member that did not diverge.
    """
    done = int(state.round[0])
    ended = {i: _member(state.params, i) for i, each in journals.items() if each.out_of_patience}
    live = {i: journal for i, journal in journals.items() if i not in ended}
    tell_others(done, not live)
    with (
        progress_bar("Training", cadence.rounds, "round", done) as bar,
        held_signals() as signals,  # Ctrl-C ends the loop, and takes effect once all is saved.
        contextlib.closing(run_rounds(job, state, cadence.pauses_after)) as results,
    ):
        saved_round, result, saving = done, None, 0.0
        saved_at = started_at = time.monotonic()
        for result in signals.until_caught(results) if live else ():
            done, now = done + 1, time.monotonic()
            seconds, started_at = (now - started_at) / len(job.members), now
            scores = cadence.scores_after(done)
            saves = cadence.saves_after(done, now - saved_at, saving)
            ended |= _record(live, result, seconds, validate if scores else None)
            live = {i: each for i, each in live.items() if i not in ended and not each.diverged}
            tell_others(done, not live)
            if not live:
                break
            if saves:
                began = time.monotonic()
                _save(live, result.state())
                saved_round, saved_at, saving = done, time.monotonic(), time.monotonic() - began
            _show(bar, live[min(live)].rows[-1])
            if saves or scores:  # Neither counts as training time.
                started_at = time.monotonic()
        state = result.state() if result and live else state
        if signals.caught:
            if done > saved_round:
                _save(live, state)
            log.warning("Saved round %d. Run the same command to carry on.", done)
    ended |= {i: _member(state.params, i) for i in live}
    return {i: journals[i].kept_params(last) for i, last in ended.items()}


def validation_scores(inputs: Inputs, params: Params) -> dict[str, float]:
    scores = evaluation.evaluate(inputs.forward, params, inputs.splits["val"], by_example=False)
    return scores.metrics


def finish(
    setup: Setup,
    inputs: Inputs,
    config: Config,
    guarantee: Guarantee,
    journal: Journal,
    params: Params,
) -> None:
    """Exports a member's model, scores it, and writes its report and, last, its summary."""
    folder = journal.folder
    tensors = params | tuning.held(setup.model.whole.model.frozen)  # With any whitening or prompt.
    description = summary.model_description(setup, guarantee)
    export.save_model(folder.path / "model.safetensors", tensors, description)
    content = summary.summarise(setup, inputs, config, guarantee, journal, params)
    write_run_page(folder.path, content)
    folder.finish(content)


def _record(
    journals: Journals, result: RoundResult, seconds: float, validate: Validate | None
) -> dict[int, Params]:
    """Writes a round to each journal, and returns the parameters of those that it ends early."""
    stopped = {}
    for i, journal in journals.items():
        journal.add(result._replace(report=_member(result.report, i)), seconds)
        if journal.diverged:
            continue
        if validate:
            params = _member(result.state().params, i)
            journal.add_scores(validate(params), params)
        journal.write()
        if validate and journal.out_of_patience:
            log.info("Stopping after round %d: patience has run out.", len(journal.rows))
            _save({i: journal}, result.state())
            stopped[i] = params
    return stopped


def _save(journals: Journals, state: State) -> None:
    for i, journal in journals.items():
        journal.save(_member(state, slice(i, i + 1)))


def _member(tree: T, index: int | slice) -> T:
    """Takes one member's part of arrays that lead with [members]."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def _due(done: int, every: int) -> bool:
    return every > 0 and done % every == 0


def _show(bar: tqdm, row: Json) -> None:
    if scores := row["unprotected"].get("val"):
        name, score = evaluation.headline(scores)
        bar.set_postfix_str(f"val {name} {score:.3f}", refresh=False)
    bar.update()
