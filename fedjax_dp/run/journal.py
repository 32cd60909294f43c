"""What one run writes while it trains: a row of metrics for each round, and checkpoints."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params, PyTree
from fedjax_dp.config.schema import Config
from fedjax_dp.engine import hosts
from fedjax_dp.engine.round import Report, RoundResult, State, Work
from fedjax_dp.errors import log
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.reporting.results import choosing_score
from fedjax_dp.storage.checkpoints import Checkpoints, saved_rounds
from fedjax_dp.storage.rundir import RunDir

if TYPE_CHECKING:
    from tensorboardX.event_file_writer import EventsWriter

Callback = Callable[[Json], object]
_FAILED_ROUNDS = 3  # In a row, each with no finite update at all, before a run is given up.
_OUR_EVENTS = ".fedjax_dp"  # Ends the name of our log for TensorBoard, so that no other is deleted.
_CHECKPOINT_SECONDS = 30.0
_SAVING_SHARE = 0.1  # Of the time, at most. Many users' states are slow to save.


@dataclasses.dataclass
class Cadence:
    """When to score, to save and to stop. The methods take the number of rounds that are done."""

    rounds: int
    eval_every: int
    checkpoint_every: int
    has_validation_data: bool
    has_patience: bool = False
    _saved_at: float = dataclasses.field(default_factory=time.monotonic)
    _seconds_to_save: float = 0.0

    @classmethod
    def of(cls, configs: Sequence[Config], rounds: int, has_validation_data: bool) -> "Cadence":
        every = configs[0].eval_every, configs[0].checkpoint_every
        return cls(rounds, *every, has_validation_data, any(config.patience for config in configs))

    def scores_after(self, done: int) -> bool:
        return self.has_validation_data and (_due(done, self.eval_every) or done == self.rounds)

    def saves_after(self, done: int) -> bool:
        if self.checkpoint_every or done == self.rounds:
            return _due(done, self.checkpoint_every) or done == self.rounds
        interval = max(_CHECKPOINT_SECONDS, self._seconds_to_save / _SAVING_SHARE)
        return time.monotonic() - self._saved_at > interval

    def pauses_after(self, done: int) -> bool:
        """Says whether the engine should wait here, rather than compute later rounds ahead."""
        return self.scores_after(done) or _due(done, self.checkpoint_every)

    def stops_after(self, done: int, all_ended: bool) -> bool:
        """Says whether to stop early. The leader's journals decide that for every process."""
        if self.has_patience and self.scores_after(done):
            return hosts.broadcast(all_ended)
        return all_ended and hosts.leads()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Notes when a checkpoint was saved, and how long that took."""
        began = time.monotonic()
        yield
        self._saved_at = time.monotonic()
        self._seconds_to_save = self._saved_at - began


def _due(done: int, every: int) -> bool:
    return every > 0 and done % every == 0


class _Pace(NamedTuple):
    """Sums over some rounds."""

    rounds: float = 0.0
    users: float = 0.0
    seconds: float = 0.0

    def add(self, users: float, seconds: float) -> "_Pace":
        return _Pace(self.rounds + 1, self.users + users, self.seconds + seconds)


class Journal:
    """Writes one run's metrics and checkpoints, and tracks its best model and any divergence."""

    def __init__(
        self, folder: RunDir, plan: Plan, config: Config, callback: Callback | None = None
    ) -> None:
        self.folder, self.plan, self._config, self._callback = folder, plan, config, callback
        self._score = ""  # The name of the score that chooses.
        self._scores: dict[int, float] = {}  # The validation scores that count, by round.
        self._best: Params = {}  # Under `keep=best`, the parameters of the best score so far.
        self.rows: list[Json] = []  # One for each round so far.
        self.diverged = False
        self.latest_score = ""  # In words, for the progress bar.
        self.server: PyTree = None  # The server's state at the newest checkpoint, [1, ...].
        self._checkpoints = Checkpoints(folder.path / "checkpoints")
        # This stage's steady rounds, and those that compiled, with the earlier stages' seconds.
        self._steady, self._compiling = _Pace(), _Pace()
        self._work = np.zeros(1 + len(Work._fields))  # This stage's rounds, and their `Work`.
        self._board: EventsWriter | None = None

    def saved_rounds(self) -> list[int]:
        """Lists the checkpoints that metrics.jsonl has the rows for, or all if there is none."""
        saved = saved_rounds(self.folder.path / "checkpoints")
        rows = len(self.folder.intact_metrics())
        usable = [rounds for rounds in saved if rounds <= rows]
        if usable and usable != saved:
            log.warning("metrics.jsonl is cut short; using the checkpoint of round %d.", usable[0])
        return usable or saved

    def restore(self, rounds: int, like: State) -> State | None:
        """Returns the state after `rounds` rounds, or None if that checkpoint is damaged."""
        saved = self._checkpoints.restore(rounds, self._checkpoint_tree(like))
        if saved is None:
            return None
        self._steady, self._compiling = (_Pace(*sums) for sums in saved["timing"].tolist())
        self._work, self._best = saved["work"], saved.get("best", {})
        self.server = saved["state"].server
        return saved["state"]

    def rewind(self, rounds: int) -> None:
        """Forgets whatever came after `rounds` rounds."""
        self._checkpoints.discard_after(rounds)
        self.rows = self.folder.truncate_metrics(rounds)
        for row in self.rows:
            if "val" in row["unprotected"]:
                self._track_score(row)
        if rounds == 0:
            self._steady, self._compiling, self._best = _Pace(), _Pace(), {}
        if self._config.tensorboard:
            self._open_tensorboard()

    def add(self, result: RoundResult, seconds: float) -> None:
        """Adds a row for a round, and marks the folder if the run has diverged."""
        if len(self.rows) == self.plan.first_round(self.plan.stage_index(len(self.rows))):
            self._steady, self._compiling = _Pace(), _Pace(seconds=self._seconds)  # A new stage.
            self._work = np.zeros_like(self._work)
        report = result.report
        if result.includes_compilation:
            self._compiling = self._compiling.add(float(report.tally.users), seconds)
        else:
            self._steady = self._steady.add(float(report.tally.users), seconds)
        self._work = add_work(self._work, result.work)
        self.rows.append(_row(self.plan, len(self.rows) + 1, report))
        if cause := _divergence(self.rows, bool(report.finite), self.plan):
            self.diverged = True
            self.folder.mark_diverged(
                f"Training diverged in round {len(self.rows)}: {cause}. Lower client.learning_rate "
                "or server.learning_rate, or set client.clip_norm, and use a new --workdir."
            )

    def add_scores(self, scores: dict[str, float], params: Params) -> None:
        """Adds the validation `scores` of `params` to the newest row."""
        self.rows[-1]["unprotected"]["val"] = scores
        self._track_score(self.rows[-1])
        self.latest_score = f"val {self._score} {scores[self._score]:.3f}"
        if self._config.keep == "best" and self.kept_round == len(self.rows):
            self._best = params

    def _track_score(self, row: Json) -> None:
        """Counts a row's score if the model has taken a step since the last score that counted."""
        metrics = row["unprotected"]["val"]
        # The first row decides, since a resumed run's earlier rows may have fewer scores.
        self._score = self._score or choosing_score(self._config.score, metrics)
        done, score = row["round"], metrics[self._score]
        since = range(next(reversed(self._scores), 0), done)
        if any(map(self.plan.takes_a_step, since)):
            self._scores[done] = score

    def write(self) -> None:
        """Writes the newest row."""
        self.folder.add_metrics(self.rows[-1])
        self._log_to_tensorboard(self.rows[-1])
        if self._callback:
            self._callback(json.loads(files.to_json(self.rows[-1])))  # A copy, as in the file.

    @property
    def kept_round(self) -> int:
        """Gives the round whose model is exported. Of equal scores, the first is the best."""
        if self._config.keep == "best":
            return max(self._scores, key=self._scores.__getitem__, default=0)
        return len(self.rows)

    def kept_params(self, last: Params) -> Params:
        return self._best or last

    @property
    def out_of_patience(self) -> bool:
        """Says whether the last stage has gone `patience` scores without a gain."""
        if not self._config.patience:
            return False
        first = self.plan.first_round(len(self.plan.stages) - 1)  # Earlier stages only prepare.
        scores = [score for done, score in self._scores.items() if done > first]
        return bool(scores) and len(scores) - 1 - int(np.argmax(scores)) >= self._config.patience

    @property
    def ended(self) -> bool:
        """Says whether the run takes no more rounds, although its plan may have some."""
        return self.diverged or self.out_of_patience

    def save(self, state: State) -> None:
        files.sync([self.folder.path / "metrics.jsonl"])  # A checkpoint needs its rows.
        self._checkpoints.save(len(self.rows), self._checkpoint_tree(state))
        self.server = state.server
        if self._board:
            self._board.flush()

    @property
    def throughput(self) -> dict[str, float]:
        pace = self._steady if self._steady.rounds else self._compiling
        return {
            "clients_per_second": pace.users / pace.seconds,
            "seconds_per_round": pace.seconds / pace.rounds,
            "training_seconds": self._seconds,
        }

    @property
    def schedule(self) -> Json:
        return schedule_summary(self._work)

    def close(self) -> None:
        self._checkpoints.close()
        if self._board:
            with files.writing(self.folder.path / "tensorboard"):
                self._board.close()

    @property
    def _seconds(self) -> float:
        return self._steady.seconds + self._compiling.seconds

    def _checkpoint_tree(self, state: State) -> PyTree:
        """Returns what a checkpoint holds."""
        timing = np.array([self._steady, self._compiling])
        tree: PyTree = {"state": state, "timing": timing, "work": self._work}
        if self._config.keep == "best":  # Before the first score, any tensors of its shapes do.
            tree["best"] = self._best or jax.tree.map(lambda leaf: leaf[0], state.params)
        return tree

    def _open_tensorboard(self) -> None:
        """Replaces the run's log for TensorBoard with one of the rows so far."""
        # An extra. Its SummaryWriter's thread would die on a full disk, and the run would hang.
        from tensorboardX.event_file_writer import EventsWriter

        board = files.private_dir(self.folder.path / "tensorboard")
        for stale in board.glob(f"events.*{_OUR_EVENTS}"):
            stale.unlink()
        self._board = EventsWriter(str(board / "events"), _OUR_EVENTS)
        for events in board.glob(f"events.*{_OUR_EVENTS}"):
            events.chmod(0o600)  # The folder may be a user's own, and open.
        for row in self.rows:
            self._log_to_tensorboard(row)

    def _log_to_tensorboard(self, row: Json) -> None:
        """Logs a row, with the guarantee and adjacency in epsilon's name: it never stands alone."""
        if not self._board:
            return
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=row["round"])
        epsilon = f"epsilon_{row['guarantee']}_{row['adjacency']}"
        values = {epsilon: row["epsilon"], "clip": row["clip"], "unprotected": row["unprotected"]}
        for path, value in jax.tree.leaves_with_path(values):
            if np.isfinite(float(value)):
                name = jax.tree_util.keystr(path, simple=True, separator="/")
                event.summary.value.add(tag=name, simple_value=float(value))
        self._board.write_event(event)


Journals = dict[int, Journal]  # By the member's index in the job.
MakeJournal = Callable[[RunDir, Plan, Config], Journal]


def add_work(totals: np.ndarray, work: Work) -> np.ndarray:
    """Adds a round's `work` to `totals`: the rounds, the sums of `Work`, and the most programs."""
    return np.append(totals[:-1] + np.array([1, *work[:-1]]), max(totals[-1], work.programs))


def schedule_summary(totals: np.ndarray) -> Json:
    rounds, real, slots, steps, critical_path, programs = totals.tolist()
    return {
        "programs": int(programs),
        "real_share": real / slots if slots else None,
        "steps_per_round": steps / rounds if rounds else None,
        "critical_path": critical_path / rounds if rounds else None,
    }


def _row(plan: Plan, done: int, report: Report) -> Json:
    """Makes a row of metrics.jsonl. All under "unprotected" is from users' data without noise."""
    tally, clip = jax.tree.map(float, (report.tally, report.clip))
    stage = plan.stages[plan.stage_index(done - 1)]
    unprotected = tally.diagnostics(stage.aggregator.clips)
    if plan.trust == "distributed":
        unprotected |= {"wrapped_share": tally.wrapped, "withheld": bool(tally.withheld)}
    return {
        "round": done,
        "stage": stage.name,
        "epsilon": plan.epsilon_after(done),
        "delta": plan.delta,
        "guarantee": plan.guarantee,
        "adjacency": plan.adjacency,
        "trust": plan.trust,
        "clip": clip if stage.aggregator.clips else None,
        "unprotected": unprotected,
    }


def _divergence(rows: list[Json], finite: bool, plan: Plan) -> str:
    """Says why the run should be given up, or returns ""."""
    if not finite:
        return "the model has NaN or infinite values"
    window = min(_FAILED_ROUNDS, plan.rounds)
    recent = [row["unprotected"] for row in rows[-window:]]
    users, dropped = (sum(row[key] or 0 for row in recent) for key in ("cohort_size", "dropped"))
    if len(recent) == window and dropped == users >= window:
        return "every user's update is NaN or infinite"
    return ""
