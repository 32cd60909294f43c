"""A run, from its config to its model file.

A run is a list of stages under one privacy budget, and a stage is a series of rounds of one kind.
`fedopt` has one stage, and `whitened` has three: mean, covariance and head. `engine/round.py` says
what a round is. A sweep trains several runs side by side, as the members of one job, so the second
half of this file takes a list of runs, and the arrays of a `State` lead with an axis of members.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Sequence

import numpy as np

from fedjax_dp.aliases import Json, Params, PathLike
from fedjax_dp.config.loading import ConfigSource
from fedjax_dp.engine import hardware, hosts
from fedjax_dp.engine.round import Job, RoundResult, State, initial_state, of_member, run_rounds
from fedjax_dp.errors import log
from fedjax_dp.ingest.loading import InMemory
from fedjax_dp.methods.own import Algorithm
from fedjax_dp.methods.whitened import choice
from fedjax_dp.models import tuning
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.progress import progress_bar
from fedjax_dp.reporting.pages import write_run_page
from fedjax_dp.run import build, evaluation, resume, settings, summary
from fedjax_dp.run.build import Setup
from fedjax_dp.run.journal import Cadence, Callback, Journal, Journals, MakeJournal
from fedjax_dp.run.resume import Run
from fedjax_dp.run.signals import held_signals
from fedjax_dp.storage import export


def train(
    config: ConfigSource,
    workdir: PathLike,
    *,
    data: InMemory | None = None,
    backbone: Backbone | None = None,
    algorithm: Algorithm | None = None,
    callback: Callback | None = None,
) -> Json:
    """Trains a model, or carries on the run in `workdir`.

    Args:
        config: anything that `load_config` takes or returns.
        workdir: the run folder. A finished run is not trained again.
        data: a mapping with the keys of an .npz, or a table, in place of `data.path`.
        backbone: a network of your own, in place of `model.backbone`.
        algorithm: an algorithm of your own, in place of the setting.
        callback: gets each new row of metrics.jsonl, as it is written.

    Returns:
        The content of summary.json, with the guarantee under "privacy" and the scores under "test".
    """
    # 1. Check the settings, find the devices, and take the folder, which may hold a stopped run.
    given = settings.checked_config(config, backbone, algorithm)
    settings.warn_of_idle(given, () if data is None else ("data.name", "data.path"))
    with resume.opened(given, workdir) as (checked, machine, folder):
        if resume.finished_by_an_earlier_release(folder):
            return resume.outcome(folder)
        seed = resume.seed_of(checked, folder)  # A secret, unless the config gives one.

        # 2. Read the data, form its users, and count them with noise.
        loaded = build.load_data(checked, data, secret=seed, record=resume.record_in(folder))

        # 3. Load the model, and build what the users and the server compute in each stage.
        setup = build.set_up(checked, loaded, machine, backbone)

        # 4. Find the least noise that keeps the stages within the budget, or refuse the run.
        run = resume.planned(setup, checked, folder, seed)

        train_together(setup, [run], functools.partial(Journal, callback=callback))
        return resume.outcome(folder)


@hardware.one_blas_thread()
def train_together(setup: Setup, runs: Sequence[Run], make_journal: MakeJournal = Journal) -> None:
    """Trains planned runs of one seed side by side, and writes those whose folders are unfinished.

    A journal is what writes one run's metrics and checkpoints.
    """
    if resume.all_finished(runs):
        log.info("The run is finished already.")
        return
    summary.announce(setup, [run.guarantee for run in runs])

    # 5. Extract any features, which can take hours, and lay the users out on the devices.
    job, runs = resume.job_of(setup, runs)

    # 6. Under `model.layer=auto`, take the rounds that choose the layer, and cut the model there.
    choosing: list[tuple[RoundResult, float]] = []
    if setup.pilots:
        (run,) = runs  # A run of several stages has no company.
        layer, choosing = choose_layer(setup, run, job)
        setup, data = setup.at_layer(layer), setup.data._replace(count=run.count)
        run = resume.planned(setup, run.config, run.folder, run.seed, data)
        job, runs = resume.job_of(setup, [run])

    with resume.begun(setup, runs, job, make_journal) as journals:
        # 7. Start from the newest checkpoint, or else from the model's first parameters.
        state = resume.restored(job, setup.params, journals)
        for member, journal in journals.items():
            for result, seconds in choosing[len(journal.rows) :]:
                _write_round(setup, journal, member, result, seconds, scores=False)

        # 8. Take the rounds, with scores and checkpoints between them.
        validates = "val" in setup.data.dataset.splits
        cadence = Cadence.of([run.config for run in runs], runs[0].plan.rounds, validates)
        trained = train_rounds(setup, job, state, journals, cadence)

    # 9. Save each model with its guarantee, score it, and write its report and its summary.
    for member, journal in journals.items():
        if journal.diverged:
            write_run_page(journal.folder.path)
        else:
            finish(setup, runs[member], journal, journal.kept_params(trained[member]))


def choose_layer(
    setup: Setup, run: Run, job: Job
) -> tuple[int | str, list[tuple[RoundResult, float]]]:
    """Takes a run's first rounds, and returns the layer, and each round's result and seconds.

    A run that resumes takes them again with the same noise, and keeps the layer that it had.
    """
    assert setup.network
    rounds, results, started = run.plan.choosing_rounds, [], time.monotonic()
    first = initial_state(job, setup.first_params(run.plan.stages[0]))
    with progress_bar("Choosing the layer", rounds, "round") as bar:
        for result in itertools.islice(run_rounds(job, first), rounds):
            # Only the reports are written, and the rounds' states would fill the memory.
            results.append((result._replace(state=lambda: first), time.monotonic() - started))
            started = time.monotonic()
            bar.update()
    winner = int(np.asarray(result.state().params[choice.WINNER])[0])
    voted = setup.network.at(choice.candidates(setup.network.depth)[winner]).layer
    return hosts.broadcast(run.record.get("layer", voted)), results


def train_rounds(
    setup: Setup, job: Job, state: State, journals: Journals, cadence: Cadence
) -> dict[int, Params]:
    """Takes the rounds from `state` to the end, and returns each journal's last parameters.

    A member that has no journal, has diverged or has run out of patience is still computed, and
    ignored: dropping it would change the arrays' shapes, and with them the others' last bits.
    """
    done = saved_round = int(state.round[0])
    stopped = {m: of_member(state.params, m) for m, journal in journals.items() if journal.ended}
    live = {member: journal for member, journal in journals.items() if not journal.ended}
    if cadence.stops_after(done, not live):
        return stopped
    with (
        progress_bar("Training", cadence.rounds, "round", done) as bar,
        held_signals() as signals,  # Ctrl-C ends the loop, and takes effect once all is saved.
        contextlib.closing(run_rounds(job, state, cadence.pauses_after)) as results,
    ):
        result, started = None, time.monotonic()
        for result in signals.until_caught(results):
            done, seconds = done + 1, (time.monotonic() - started) / len(job.members)
            scores, saves = cadence.scores_after(done), cadence.saves_after(done)
            started = time.monotonic()
            for member, journal in list(live.items()):
                _write_round(setup, journal, member, result, seconds, scores)
                if journal.ended:
                    stopped[member] = of_member(result.state().params, member)
                    del live[member]
            if cadence.stops_after(done, not live):
                break
            if saves:
                with cadence.saving():
                    _save(live, result.state())
                saved_round = done
            if live:
                bar.set_postfix_str(live[min(live)].latest_score, refresh=False)
            bar.update()
            if saves or scores:  # Neither counts as training time.
                started = time.monotonic()
        if result and live:
            state = result.state()
        if signals.caught:
            if done > saved_round:
                _save(live, state)
            log.warning("Saved round %d. Run the same command to carry on.", done)
    return stopped | {member: of_member(state.params, member) for member in live}


def finish(setup: Setup, run: Run, journal: Journal, params: Params) -> None:
    """Writes the model file, the report and, last, the summary, which marks the run as finished."""
    folder = journal.folder
    tensors = params | tuning.held(setup.whole.model.frozen)  # With any whitening or prompt.
    description = summary.model_description(setup, run.guarantee)
    export.save_model(folder.path / export.NAME, tensors, description)
    content = summary.summarise(setup, run.config, run.guarantee, journal, params)
    write_run_page(folder.path, content)
    folder.finish(content)


def _write_round(
    setup: Setup, journal: Journal, member: int, result: RoundResult, seconds: float, scores: bool
) -> None:
    """Writes one member's row of metrics, with its validation scores if it `scores`."""
    journal.add(result._replace(report=of_member(result.report, member)), seconds)
    if journal.diverged:
        return
    if scores:
        params = of_member(result.state().params, member)
        scored = evaluation.evaluate(setup.forward, params, setup.splits["val"], by_example=False)
        journal.add_scores(scored.metrics, params)
    journal.write()
    if scores and journal.out_of_patience:
        log.info("Stopping after round %d: patience has run out.", len(journal.rows))
        _save({member: journal}, result.state())


def _save(journals: Journals, state: State) -> None:
    for member, journal in journals.items():
        journal.save(of_member(state, slice(member, member + 1)))
