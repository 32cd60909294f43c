"""Averages runs over their seeds, and selects the best settings on validation data.

Runs that differ only in their seed form a `SeedGroup`. Groups that differ only in tuned settings,
such as learning rates, compete in one *case*, in which at most one is selected.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from scipy import special

from fedjax_dp import files
from fedjax_dp.aliases import Json, Value
from fedjax_dp.config.schema import is_tuned, keys_of
from fedjax_dp.guarantee import TERMS, Guarantee
from fedjax_dp.privacy import composition
from fedjax_dp.storage.runs import SavedRun

T = TypeVar("T")
SPLIT_NAMES = {"test": "test", "val": "validation"}
_PERSONAL = keys_of("personalize.")


class Estimate(NamedTuple):
    """Holds a mean, and half the width of its 95% interval (Student's t) unless it has one seed."""

    mean: float
    ci95: float | None

    def percent(self) -> str:
        mean = f"{100 * self.mean:.1f}"
        return mean if self.ci95 is None else f"{mean} ± {100 * self.ci95:.1f}"


class SeedGroup(NamedTuple):
    """Holds runs that differ only in their seed. `selected` marks the best group of its case."""

    runs: list[SavedRun]
    selected: bool = False

    @property
    def settings(self) -> dict[str, Value]:
        return {key: value for key, value in self.runs[0].settings.items() if key != "seed"}

    @property
    def case(self) -> dict[str, Value]:
        """Returns the settings that are not tuned. A refit is in the case it was chosen from."""
        case = {key: value for key, value in self.settings.items() if not is_tuned(key)}
        return case | {"data.val_clients": self.runs[0].tuned_without or case["data.val_clients"]}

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
        return "test" if "test" in self.summary else "val"

    @property
    def metric(self) -> str:
        return "macro_ap" if "macro_ap" in self.summary.get(self.split, {}) else "accuracy"

    def score_name(self, split: str = "") -> str:
        return f"{SPLIT_NAMES[split or self.split]} {self.metric.replace('_ap', ' AP')}"

    def score(self, split: str = "", metric: str = "") -> Estimate | None:
        """Averages a metric over the seeds, by default the reported one on the reported split."""
        split, metric = split or self.split, metric or self.metric
        return estimate([r.summary[split][metric] for r in self.finished if split in r.summary])

    def personalized(self, split: str) -> Estimate | None:
        """Averages the score of the split's users, after each has fine-tuned the model."""
        parts = [run.summary.get("personalized", {}) for run in self.finished]
        parts += [part.get("val", {}) for part in parts]
        return estimate([part["after"] for part in parts if part.get("split") == split])

    def personalizes(self, field: Iterable["SeedGroup"]) -> bool:
        """Says whether users fine-tune its model, and the `field` of rivals differs in how."""
        settings = self.runs[0].settings
        differ = (g.runs[0].settings[key] != settings[key] for g in field for key in _PERSONAL)
        return bool(settings["personalize.epochs"]) and any(differ)

    def ranked_score(self, split: str, field: Iterable["SeedGroup"]) -> float | None:
        """Returns the mean score to rank by: after personalisation, if `field` differs in that."""
        score = self.personalized(split) if self.personalizes(field) else self.score(split)
        return score.mean if score else None

    def progress(self) -> list[tuple[int, float, float]]:
        """Lists each round that all seeds scored, with the means of `_progress` over the seeds."""
        seeds = [_progress(run, self.metric) for run in self.finished]
        rounds = sorted(set.intersection(*map(set, seeds)))
        means = (map(statistics.fmean, zip(*(s[r] for s in seeds), strict=True)) for r in rounds)
        return [(done, sent, score) for done, (sent, score) in zip(rounds, means, strict=True)]


def _progress(run: SavedRun, metric: str) -> dict[int, tuple[int, float]]:
    """Maps each scored round to the bytes that all users have sent, and the validation score."""
    traffic, sent, scored = run.summary["communication"], 0, {}
    sizes = {stage["name"]: stage["upload_bytes"] for stage in traffic.get("stages", ())}
    for row in run.metrics():
        measured = row["unprotected"]
        sent += measured["cohort_size"] * sizes.get(row.get("stage"), traffic["upload_bytes"])
        if "val" in measured:
            scored[row["round"]] = sent, measured["val"][metric]
    return scored


def estimate(values: Sequence[float]) -> Estimate | None:
    if len(values) < 2:
        return Estimate(values[0], None) if values else None
    t = float(special.stdtrit(len(values) - 1, 0.975))
    return Estimate(statistics.fmean(values), t * statistics.stdev(values) / math.sqrt(len(values)))


def summarise(runs: Iterable[SavedRun]) -> list[SeedGroup]:
    """Groups the runs by all but their seed, and selects the best group of each case."""

    def without_seed(run: SavedRun) -> Hashable:
        contents = files.digest(run.record["contents"])
        return *SeedGroup([run]).settings.items(), run.tuned_without, contents

    groups = [SeedGroup(_one_for_each_seed(alike)) for alike in grouped(runs, without_seed)]
    chosen = [(case, _selected(case)) for case in by_case(groups)]
    return [group._replace(selected=group is winner) for case, winner in chosen for group in case]


def _one_for_each_seed(runs: list[SavedRun]) -> list[SavedRun]:
    """Drops copies of a run, which would narrow the interval, and prefers a finished one."""
    by_seed = grouped(runs, lambda run: run.draws)
    return [max(copies, key=lambda run: bool(run.summary)) for copies in by_seed]


def best(rivals: Sequence[SeedGroup], field: Sequence[SeedGroup] = ()) -> SeedGroup:
    """Picks the highest rival on validation data, or the first of those that tie.

    Args:
        rivals: finished groups. If any lacks a validation score, the reported scores decide.
        field: all that they are compared with, for `validation_score`. By default the rivals.
    """
    field = field or rivals
    scores = [validation_score(group, field) for group in rivals]
    if None in scores:
        scores = [g.ranked_score("test", field) or g.ranked_score("val", field) for g in rivals]
    return rivals[max(range(len(rivals)), key=lambda i: scores[i] or 0.0)]


def best_run(runs: Iterable[SavedRun]) -> SavedRun:
    """Picks a random search's winner. Its theorem needs one fixed order, so seeds break ties."""
    ordered = sorted(runs, key=lambda run: (run.settings["seed"] or 0, run.path), reverse=True)
    return best([SeedGroup([run]) for run in ordered]).runs[0]


def validation_score(group: SeedGroup, field: Sequence[SeedGroup]) -> float | None:
    """Returns a group's validation score. A refit has the one that it was chosen with."""
    tried = [group]
    if group.is_refit:
        tried = [other for other in field if not other.is_refit and other.case == group.case]
    scores = (other.ranked_score("val", field) for other in tried)
    return max((score for score in scores if score is not None), default=None)


def _selected(case: list[SeedGroup]) -> SeedGroup | None:
    """Picks a refit, the only group, or the best on validation data. Test scores take no part."""
    groups = [group for group in case if group.is_refit] or case
    if len(groups) == 1:
        return groups[0] if groups[0].finished else None
    # A refit gives its choice more seeds, which must not undo that choice.
    shared = set.intersection(*({run.draws for run in group.runs} for group in groups))
    paired = [SeedGroup([run for run in g.runs if run.draws in shared] or g.runs) for g in groups]
    scored = [group for group in paired if all("val" in run.summary for run in group.runs)]
    return groups[paired.index(best(scored))] if scored else None


def validated(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Lists the selected groups with validation scores. For a refit, that is the one it follows."""
    chosen = []
    for case in by_case(groups):
        scored = [group for group in case if group.score("val")]
        if scored and any(group.selected for group in case):
            chosen.append(next((group for group in scored if group.selected), _selected(scored)))
    return [group for group in chosen if group]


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
        return row | together | {"runs": [str(run.path) for run in group.runs]}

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
