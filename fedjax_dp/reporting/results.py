"""Averages runs over their seeds, and selects the best settings on validation data.

Runs that differ only in their seed form a `SeedGroup`. Groups that differ only in tuned settings,
such as learning rates, compete in one *case*, in which at most one is selected.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import special

from fedjax_dp import files
from fedjax_dp.aliases import Json, Value
from fedjax_dp.config.schema import is_tuned
from fedjax_dp.guarantee import TERMS, Guarantee
from fedjax_dp.privacy import composition
from fedjax_dp.storage.runs import SavedRun

T = TypeVar("T")
SPLIT_NAMES = {"test": "test", "val": "validation"}
SCORE_NAMES = {"balanced_accuracy": "balanced accuracy", "auroc": "AUROC", "macro_ap": "macro AP"}
SCORE_NAMES |= {"accuracy": "accuracy"}
_LOPSIDED = 0.8  # Where one class has more of the rows, accuracy says little.


def choosing_score(setting: str, metrics: Json) -> str:
    """Names the one of a split's `metrics` that chooses, given the setting `score`."""
    if "macro_ap" in metrics:
        return "macro_ap"
    if setting == "auto" and metrics.get("commonest_share", 0) > _LOPSIDED:
        setting = "auroc"
    return "accuracy" if metrics.get(setting) is None else setting


def shared_score(runs: Sequence[SavedRun]) -> str:
    """Names the score to compare these runs by: one that they all have."""
    split = "val" if any("val" in run.summary for run in runs) else "test"
    scored = [run for run in runs if split in run.summary]
    names = {choosing_score(run.config["score"], run.summary[split]) for run in scored}
    return names.pop() if len(names) == 1 else "accuracy"


class Estimate(NamedTuple):
    """Holds a mean, and half the width of its 95% interval (Student's t) unless it has one seed."""

    mean: float
    ci95: float | None

    def percent(self) -> str:
        mean = f"{100 * self.mean:.1f}"
        return mean if self.ci95 is None else f"{mean} ± {100 * self.ci95:.1f}"


@dataclasses.dataclass(eq=False)
class SeedGroup:
    """Holds runs that differ only in their seed.

    Attributes:
        metric: the score by which it is ranked and reported.
        personal: whether it is ranked after personalisation, in which its rivals differ.
        selected: whether it is the best of its case.
        best: whether it beat others with the same users and budget on validation data.
        tried: for a refit, the group whose validation scores chose its settings.
    """

    runs: list[SavedRun]
    metric: str = ""
    personal: bool = False
    selected: bool = False
    best: bool = False
    tried: "SeedGroup | None" = None

    @functools.cached_property
    def settings(self) -> dict[str, Value]:
        return {key: value for key, value in self.runs[0].settings.items() if key != "seed"}

    @functools.cached_property
    def case(self) -> dict[str, Value]:
        """Returns the settings that are not tuned. A refit is in the case it was chosen from."""
        case = {key: value for key, value in self.settings.items() if not is_tuned(key)}
        held_out = self.runs[0].tuned_without or case["data.val_clients"]
        return case | {"data.val_clients": held_out, "score": self.metric or case["score"]}

    @property
    def finished(self) -> list[SavedRun]:
        return [run for run in self.runs if run.summary]

    @property
    def diverged(self) -> int:
        return sum(bool(run.diverged) for run in self.runs)

    @property
    def summary(self) -> Json:
        """Returns one seed's summary, for what all share, such as the sizes."""
        return self.finished[0].summary if self.finished else {}

    @property
    def guarantee(self) -> Guarantee:
        """Returns the weakest of the seeds' guarantees, which differ with their noisy counts."""
        return max((run.guarantee for run in self.finished), key=lambda claim: claim.epsilon)

    @property
    def is_refit(self) -> bool:
        return bool(self.runs[0].tuned_without)

    @property
    def split(self) -> str:
        """Names the split that is reported: the test data, or else the validation data."""
        return "test" if self.score("test") else "val"

    def score_name(self, split: str = "") -> str:
        return f"{SPLIT_NAMES[split or self.split]} {SCORE_NAMES[self.metric]}"

    def score(self, split: str = "", metric: str = "") -> Estimate | None:
        """Averages a metric over the seeds, by default the reported one on the reported split."""
        splits = (run.summary.get(split or self.split, {}) for run in self.finished)
        return estimate(metrics.get(metric or self.metric) for metrics in splits)

    def personalized(self, split: str) -> Estimate | None:
        """Averages the score of the split's users, after each has fine-tuned the model."""
        parts = [run.summary.get("personalized", {}) for run in self.finished]
        parts += [part.get("val", {}) for part in parts]
        parts = [part for part in parts if part.get("split") == split]
        if self.metric in ("accuracy", "macro_ap"):
            return estimate(part["after"] for part in parts)
        return estimate(part["pooled"][self.metric] for part in parts)

    def ranked_score(self, split: str) -> float | None:
        """Returns the mean score to rank by. A refit has the validation score that chose it."""
        group = self.tried if self.tried and split == "val" else self
        score = group.personalized(split) if self.personal else group.score(split)
        return score.mean if score else None

    def only(self, runs: list[SavedRun]) -> "SeedGroup":
        return dataclasses.replace(self, runs=runs, tried=None)

    def progress(self) -> list[tuple[int, float, float]]:
        """Lists the rounds that all seeds scored, with the mean bytes so far and score."""
        by_round: dict[int, list[tuple[int, float]]] = {}
        for run in self.finished:
            traffic, sent = run.summary["communication"], 0
            sizes = {stage["name"]: stage["upload_bytes"] for stage in traffic.get("stages", ())}
            for row in run.metrics():
                measured, size = row["unprotected"], sizes.get(row.get("stage"))
                sent += (measured["cohort_size"] or 0) * (size or traffic["upload_bytes"])
                if (score := measured.get("val", {}).get(self.metric)) is not None:
                    by_round.setdefault(row["round"], []).append((sent, score))
        means = ((done, np.mean(seeds, axis=0), len(seeds)) for done, seeds in by_round.items())
        return [(done, mean[0], mean[1]) for done, mean, n in means if n == len(self.finished)]


def estimate(scores: Iterable[float | None]) -> Estimate | None:
    values = [score for score in scores if score is not None]
    if len(values) < 2:
        return Estimate(values[0], None) if values else None
    t = float(special.stdtrit(len(values) - 1, 0.975))
    return Estimate(statistics.fmean(values), t * statistics.stdev(values) / math.sqrt(len(values)))


def summarise(runs: Iterable[SavedRun]) -> list[SeedGroup]:
    """Groups the runs by all but their seed, and selects the best group of each case."""

    def without_seed(run: SavedRun) -> Hashable:
        contents = files.digest(run.record["contents"])
        return *SeedGroup([run]).settings.items(), run.tuned_without, contents

    unscored = [SeedGroup(_one_for_each_seed(alike)) for alike in grouped(runs, without_seed)]
    personal, groups = varies_personalization([group.settings for group in unscored]), []
    for case in by_case(unscored):
        metric = shared_score([run for group in case for run in group.runs])
        for group in case:
            tunes = personal and bool(group.settings["personalize.epochs"])
            groups.append(SeedGroup(group.runs, metric, tunes))
    cases = by_case(groups)
    for case in cases:
        tried = _selected([group for group in case if not group.is_refit])
        if refit := _selected([group for group in case if group.is_refit]):
            refit.selected, refit.tried = True, tried
        elif tried and not any(group.is_refit for group in case):
            tried.selected = True
    return [group for case in cases for group in case]


def varies_personalization(settings: Sequence[dict[str, Value]]) -> bool:
    return any(key.startswith("personalize.") for key in varying(settings))


def _one_for_each_seed(runs: list[SavedRun]) -> list[SavedRun]:
    """Drops copies of a run, which would narrow the interval, and prefers a finished one."""
    by_seed = grouped(runs, lambda run: run.draws)
    return [max(copies, key=lambda run: bool(run.summary)) for copies in by_seed]


def best(rivals: Sequence[SeedGroup]) -> SeedGroup:
    """Picks the first of the highest on validation data or, if any lacks that, on test data."""
    scores = [group.ranked_score("val") for group in rivals]
    if None in scores:
        scores = [group.ranked_score("test") or group.ranked_score("val") for group in rivals]
    return rivals[max(range(len(rivals)), key=lambda i: scores[i] or 0.0)]


def _selected(groups: list[SeedGroup]) -> SeedGroup | None:
    """Picks the only group, or the best on validation data. Test scores take no part."""
    if len(groups) < 2:
        return next((group for group in groups if group.finished), None)
    # A refit gives its choice more seeds, which must not undo that choice.
    shared = set.intersection(*({run.draws for run in group.runs} for group in groups))
    paired = [g.only([run for run in g.runs if run.draws in shared] or g.runs) for g in groups]
    scored = [group for group in paired if all("val" in run.summary for run in group.runs)]
    return groups[paired.index(best(scored))] if scored else None


def by_case(groups: Iterable[SeedGroup]) -> list[list[SeedGroup]]:
    return grouped(groups, lambda group: tuple(group.case.items()))


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Gathers the items that have the same key, in the order in which each key first appears."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def varying(settings: Sequence[dict[str, Value]]) -> list[str]:
    """Lists the keys with more than one value, apart from None, which means "no effect here"."""
    keys = dict.fromkeys(key for values in settings for key in values)
    return [key for key in keys if len({values.get(key) for values in settings} - {None}) > 1]


def records(groups: Sequence[SeedGroup]) -> list[Json]:
    """Returns a row of results.csv for each group: the settings that vary, then its results."""
    keys = varying([group.settings for group in groups])
    finished = [run for group in groups for run in group.finished]
    private = [run for run in finished if run.guarantee.as_executed.private]
    if any(run.guarantee.search for run in finished):  # A search's other runs are secret.
        together = _columns(None, "all_runs_") | _columns(None, "private_runs_")
    else:
        together = _columns(_together(finished), "all_runs_")
        together |= _columns(_together(private), "private_runs_")
    any_start = any(run.guarantee.composed for run in finished)
    personal = [s for s in ("val", "test") if any(group.personalized(s) for group in groups)]

    def record(group: SeedGroup) -> Json:
        row: Json = {key: group.settings.get(key) for key in keys}
        row |= {"selected": group.selected, "metric": group.metric}
        scores = {split: group.score(split) for split in ("val", "test")}
        scores |= {f"personalized_{split}": group.personalized(split) for split in personal}
        for name, score in scores.items():
            row[f"{name}_mean"], row[f"{name}_ci95"] = score or (None, None)
        row |= {"seeds": len(group.finished), "diverged": group.diverged}
        claim = group.guarantee if group.finished else None
        row |= _columns(claim) | {"noise_multiplier": claim and claim.noise_multiplier}
        row |= _columns(claim and claim.executed, "executed_", ("epsilon", "guarantee"))
        if any_start:
            row |= _columns(claim and claim.composed, "composed_")
        row["fit_for_release"] = claim and all(r.guarantee.fit_for_release for r in group.finished)
        return row | together | {"runs": [str(run.path) for run in group.runs], "best": group.best}

    return [record(group) for group in groups]


def _columns(claim: Guarantee | None, prefix: str = "", terms: Sequence[str] = TERMS) -> Json:
    return {prefix + term: claim and claim.to_row()[term] for term in terms}


def _together(runs: Sequence[SavedRun]) -> Guarantee | None:
    """Computes what releasing all these runs and their starts would cost, each counted once."""
    if not runs:
        return None
    spent = [composition.Run(run.guarantee, run.model, run.settings["seed"]) for run in runs]
    claims, seeds = composition.with_starts(spent)
    return composition.composed(claims, seeds) if len(claims) > 1 else claims[0].as_executed
