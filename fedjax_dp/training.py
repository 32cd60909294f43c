"""Drives the round loop for one run folder: metrics, checkpoints, resuming and stopping."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from fedjax_dp.checkpoints import Checkpoints
from fedjax_dp.engine import hosts, loop
from fedjax_dp.engine.rounds import Report, State
from fedjax_dp.errors import DivergedError, log
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.progress import progress_bar
from fedjax_dp.rundir import RunDir

_CHECKPOINT_SECONDS = 30.0
_FAILED_ROUNDS = 3  # In a row, each with no finite update at all, before a run is given up.


class Cadence(NamedTuple):
    eval_every: int
    checkpoint_every: int


class Outcome(NamedTuple):
    params: Any
    rows: list[dict[str, Any]]
    throughput: dict[str, float]


def run_to_end(
    run: loop.Run,
    params: Any,
    folder: RunDir,
    validate: Callable[[Any], dict[str, float]] | None,
    cadence: Cadence,
) -> Outcome:
    """Trains the run's one member from `params`, or from the folder's newest checkpoint."""
    plan = run.members[0].plan
    with contextlib.ExitStack() as stack:
        checkpoints = stack.enter_context(
            contextlib.closing(Checkpoints(folder.path / "checkpoints"))
        )
        state, timing = _restore(run, params, checkpoints)
        rows = folder.keep_metrics(hosts.share(int(state.round[0])))
        state = hosts.share_arrays(state)
        bar = stack.enter_context(progress_bar("Training", plan.rounds, "round", len(rows)))
        signals = stack.enter_context(_deferred_signals())
        saved = started = time.monotonic()
        for state, report, compiled in stack.enter_context(  # noqa: B020
            contextlib.closing(loop.run_rounds(run, state))
        ):
            timing[int(compiled)] += (1, report.tally.users[0], time.monotonic() - started)
            done = len(rows) + 1
            rows.append(_row(plan, done, report))
            _check_health(rows, bool(report.finite[0]), plan)
            if validate and (done == plan.rounds or _due(done, cadence.eval_every)):
                rows[-1]["unprotected"]["val"] = validate(_member(state.params))
            overdue = (
                not cadence.checkpoint_every and time.monotonic() - saved > _CHECKPOINT_SECONDS
            )
            save = bool(signals) or overdue or done == plan.rounds
            save = save or _due(done, cadence.checkpoint_every)
            folder.add_metrics(rows[-1], sync=save)
            if save:
                checkpoints.save(done, {"state": state, "timing": timing})
                saved = time.monotonic()
                if signals:
                    log.warning("Saved round %d. Run the same command to carry on.", done)
                    break
            _show(bar, rows[-1])
            started = time.monotonic()
    return Outcome(_member(state.params), rows, _throughput(timing))


def follow(run: loop.Run, params: Any) -> None:
    """The other processes' part of `run_to_end`: the leader's state, and then the rounds."""
    stage = run.members[0].plan.stage_index(max(0, hosts.share(None) - 1))
    for _ in loop.run_rounds(run, hosts.share_arrays(loop.initial_state(run, params, stage))):
        pass


def _due(done: int, every: int) -> bool:
    return every > 0 and done % every == 0


def _member(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], tree)


def _restore(run: loop.Run, params: Any, checkpoints: Checkpoints) -> tuple[State, np.ndarray]:
    """The state, and (rounds, users, seconds) of the rounds without and with a compilation."""
    timing = np.zeros((2, 3))
    for done in checkpoints.saved_rounds():
        like = loop.initial_state(run, params, run.members[0].plan.stage_index(done - 1))
        if found := checkpoints.restore(done, {"state": like, "timing": timing}):
            checkpoints.discard_after(done)
            log.info("Resuming after round %d.", done)
            return found["state"], np.array(found["timing"])
    return loop.initial_state(run, params), timing


def _row(plan: Plan, done: int, report: Report) -> dict[str, Any]:
    """Everything under "unprotected" was computed from users' data without noise."""
    tally, clip = jax.tree.map(lambda leaf: float(leaf[0]), (report.tally, report.clip))
    kept = (tally.users - tally.dropped) or float("nan")
    unprotected = {
        "cohort_size": int(tally.users),
        "dropped": int(tally.dropped),
        "train_loss": tally.loss / kept,
        "update_norm": tally.norm / kept,
        "clipped_share": tally.clipped / kept if plan.clips else None,
    }
    return {
        "round": done,
        "stage": plan.stages[plan.stage_index(done - 1)].name,
        "epsilon": plan.epsilon_after(done),
        "delta": plan.delta,
        "guarantee": plan.guarantee,
        "adjacency": plan.adjacency,
        "clip": clip if plan.clips else None,
        "unprotected": unprotected,
    }


def _check_health(rows: list[dict[str, Any]], finite: bool, plan: Plan) -> None:
    window = min(_FAILED_ROUNDS, plan.rounds)
    recent = [row["unprotected"] for row in rows[-window:]]
    users, dropped = (sum(row[key] for row in recent) for key in ("cohort_size", "dropped"))
    if not finite:
        cause = "the model has NaN or infinite values"
    elif len(recent) == window and dropped == users >= window:
        cause = "every user's update is NaN or infinite"
    else:
        return
    raise DivergedError(
        f"Training diverged in round {len(rows)}: {cause}. Lower client.learning_rate or "
        "server.learning_rate, or set client.clip_norm, and use a new --workdir."
    )


def _show(bar: Any, row: dict[str, Any]) -> None:
    if scores := row["unprotected"].get("val"):
        name = "accuracy" if "accuracy" in scores else "macro_ap"
        bar.set_postfix_str(f"val {name} {scores[name]:.3f}", refresh=False)
    bar.update()


def _throughput(timing: np.ndarray) -> dict[str, float]:
    rounds, users, seconds = (timing[0] if timing[0, 0] else timing[1]).tolist()
    return {
        "clients_per_second": users / seconds,
        "seconds_per_round": seconds / rounds,
        "training_seconds": float(timing[:, 2].sum()),
    }


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Holds back a first Ctrl-C or SIGTERM until the block ends. A second one acts at once."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main}
    usual = {n: handler for n, handler in usual.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def hold(number: int, _: Any) -> None:
        caught.append(number)
        restore()

    for number in usual:
        signal.signal(number, hold)
    try:
        yield caught
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
        raise KeyboardInterrupt  # The program's own handler returned, but the run is unfinished.
