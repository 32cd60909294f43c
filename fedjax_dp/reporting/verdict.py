"""What a report begins with: one sentence on what did best, and a few lines that qualify it."""

import shlex
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from fedjax_dp.guarantee import Guarantee, rounded_up
from fedjax_dp.plugins import IN_MEMORY
from fedjax_dp.reporting import results
from fedjax_dp.reporting.labels import BUDGET_KEYS, Labels, display_text, percent
from fedjax_dp.reporting.results import SeedGroup, grouped
from fedjax_dp.storage.runs import SavedRun, non_default

_BUDGET = [f"privacy.{key}" for key in ("epsilon", "delta", "paper_delta", "population", "trust")]
_SAID_ELSEWHERE = ("data", *BUDGET_KEYS, "privacy.population", "score")


class Verdict(NamedTuple):
    """Holds the opening `text` on one data set's best `group`, and `details` by their headings."""

    group: SeedGroup
    text: str
    details: dict[str, str]
    command: str


def verdicts(groups: Sequence[SeedGroup], stated: Guarantee) -> list[Verdict]:
    """Gives a verdict for each data set and score, and marks the groups that are `best`."""
    scored = (group for group in groups if group.score())
    fields = grouped(scored, lambda g: (g.case["data"], g.case["data.label_column"], g.metric))
    return [_verdict(Labels(field, stated), names_data=len(fields) > 1) for field in fields]


def _verdict(labels: Labels, names_data: bool) -> Verdict:
    contests = {_winner(rivals): rivals for rivals in grouped(labels.groups, _contest)}
    plain = [group for group in contests if not group.guarantee.private]
    group = results.best([group for group in contests if group not in plain] or plain)
    claim, rivals = group.guarantee, contests[group]
    text = _sentence(group, rivals, labels)
    if names_data:
        text = f"On {display_text(group.case['data'])}: {text}"
    details = {"Model": _name(group, labels)}
    if group.metric in ("auroc", "balanced_accuracy"):
        accuracy = _percent(group.score(metric="accuracy"))
        details["Accuracy"] = accuracy + _baseline(group, "accuracy")
    if personalized := group.personalized("test") or group.personalized("val"):
        details["After personalisation"] = _percent(personalized)
    details["Users"] = _users(claim, labels.stated)
    if claim.search:
        details["Release"] = "release/model.safetensors alone. Its epsilon then includes the choice"
    if others := _finalists([other for other in rivals if other is not group]):
        second = results.best(others)
        if second is not group.tried:
            details["Runner-up"] = _name(second, labels) + second.guarantee.mark(claim)
            details["Lead"] = _lead(group, second)
    if claim.private and plain:
        other = results.best([g for g in plain if _data(g) == _data(group)] or plain)
        details["Without privacy"] = f"{_percent(other.score())}, by {_name(other, labels)}"
    # Trained again on its own, the best of a random search would not have the search's epsilon.
    command = _command(group.finished[0]) if group.best and not claim.search else ""
    return Verdict(group, text, details, command)


def _data(group: SeedGroup) -> tuple[object, ...]:
    return tuple(value for key, value in group.case.items() if key.startswith("data."))


def _contest(group: SeedGroup) -> tuple[object, ...]:
    """Returns what rivals share: their users and their budget."""
    claim = group.guarantee
    derived = group.case["privacy.epsilon"] is None and claim.epsilon
    with_start = claim.composed and (rounded_up(claim.composed.epsilon, 3), claim.composed.label)
    return _data(group), *map(group.case.get, _BUDGET), derived, claim.label, with_start


def _finalists(rivals: list[SeedGroup]) -> list[SeedGroup]:
    """Keeps each method's selected settings, unless there are none or some lack validation."""
    selected = [group for group in rivals if group.selected]
    if selected and all(group.ranked_score("val") is not None for group in selected):
        return selected
    return rivals


def _winner(rivals: list[SeedGroup]) -> SeedGroup:
    finalists = _finalists(rivals)
    winner = results.best(finalists)
    validated = all(g.selected and g.ranked_score("val") is not None for g in finalists)
    winner.best = validated and sum(not group.is_refit for group in rivals) > 1
    return winner


def _name(group: SeedGroup, labels: Labels) -> str:
    """Names a group in full: its model, and all settings in which the groups differ."""
    search = group.guarantee.search
    keys = ["model.backbone", "model.tune", *results.varying([g.settings for g in labels.groups])]
    keys += (search and search.settings) or ()
    hidden = (*_SAID_ELSEWHERE, "data.val_clients") if group.is_refit else _SAID_ELSEWHERE
    name = labels.name([group], [key for key in dict.fromkeys(keys) if key not in hidden])
    layers = dict.fromkeys(run.summary.get("method", {}).get("layer") for run in group.finished)
    used = " or ".join(str(layer) for layer in layers if layer)
    return f"{name} (layer used: {used})" if used and f"layer={used}" not in name else name


def _sentence(group: SeedGroup, rivals: Sequence[SeedGroup], labels: Labels) -> str:
    claim, privacy = group.guarantee, "without privacy"
    if claim.private:
        doubt = "" if claim.label == "formal" else f"the {claim.label} "
        privacy = f"at {doubt}{claim.brief(labels.stated)}"
    if claim.composed:
        privacy += f" (with its start, {claim.composed.brief(labels.stated)})"
    result = f"{_percent(group.score())} {group.score_name()} {privacy}"
    result += _baseline(group, group.metric)
    count, method = sum(not rival.is_refit for rival in rivals), labels.algorithm(group)
    if claim.search:
        return f"The best of the random search is {method}, with {result}."
    if group.best:
        return f"The best of {count:,} choices on validation data is {method}, with {result}."
    if count < 2:
        return f"{method} reaches {result}."
    lacking = "users to personalise" if group.personal and group.score("val") else "data"
    return (
        f"Without validation {lacking} nothing is chosen, and the highest of {count:,} scores is "
        f"too hopeful: {result}."
    )


def _percent(score: results.Estimate | None) -> str:
    return f"{score.percent()}%" if score else ""


def _baseline(group: SeedGroup, metric: str) -> str:
    """Says what a model that ignores its input would score, as the end of a sentence."""
    breakdown = group.summary["breakdown"].get(group.split)
    if not breakdown:  # The oldest summaries have none.
        classes = len(group.finished[0].description["class_names"])
        return "" if metric == "macro_ap" else f", where chance is {percent(1 / classes)} or more"
    sizes = (about["examples"] for about in breakdown["classes"].values())
    shares = [size / breakdown["examples"] for size in sizes if size] or [0]
    if metric == "macro_ap":  # Under a random ranking, a label's AP is its share of the examples.
        return f", where chance is {percent(statistics.fmean(shares))}"
    score = {"accuracy": max(shares), "balanced_accuracy": 1 / len(shares), "auroc": 0.5}[metric]
    return f", where always naming the commonest class gives {percent(score)}"


def _users(claim: Guarantee, stated: Guarantee) -> str:
    if executed := claim.executed:
        trained = f"on {executed.population:,}, has {executed.brief(stated)}"
        return f"{claim.population:,} are simulated. The run as executed, {trained}"
    return f"{claim.population:,} in training{', by a noisy count' if claim.count_epsilon else ''}"


def _lead(best: SeedGroup, second: SeedGroup) -> str:
    """Gives the mean of the differences seed by seed, with its 95% interval (Student's t)."""

    def by_seed(group: SeedGroup) -> dict[int | str, float]:
        scores = {run.draws: group.only([run]).ranked_score(split) for run in group.finished}
        return {draws: score for draws, score in scores.items() if score is not None}

    split = "val" if None in (best.ranked_score("test"), second.ranked_score("test")) else "test"
    ours, theirs = by_seed(best), by_seed(second)
    pairs = [(ours[draws], theirs[draws]) for draws in ours if draws in theirs]
    if not pairs and all(isinstance(draws, str) for draws in ours | theirs):
        pairs = list(zip(ours.values(), theirs.values(), strict=False))  # Independent secrets.
    if not (lead := results.estimate(100 * (a - b) for a, b in pairs)):
        return "Unknown, since they have no seed in common"
    after = " after personalisation" if best.personal else ""
    text = f"{lead.mean:+.2f} points of {best.score_name(split)}{after}"
    if lead.ci95 is None:
        return f"{text}, but one seed cannot tell whether that is chance"
    low, high = lead.mean - lead.ci95, lead.mean + lead.ci95
    text += f" (95% interval {low:+.2f} to {high:+.2f}, paired over {len(pairs)} seeds)"
    return f"{text}, which may be chance" if low <= 0 <= high else text


def _command(run: SavedRun) -> str:
    """Gives the command that trains a run's settings again, or "" if some came from Python.

    It leaves out the seed, with which a reader of the report could remove the run's noise.
    """
    in_memory = run.config["model.backbone"] == "custom" or run.config["algorithm"] == IN_MEMORY
    if in_memory or not run.settings["data"]:
        return ""
    flags = [
        f"--config.{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in non_default(run.config).items()
        if not key.startswith("sweep.")
    ]
    # The config `custom` has every default.
    command = shlex.join(["fedjax-dp", "train", "--config=custom", *flags, "--workdir=runs/best"])
    return command if command.isprintable() else ""
