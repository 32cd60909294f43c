"""The few sentences that a report begins with: what did best, at what cost, and beside what."""

import shlex
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from fedjax_dp.aliases import Json
from fedjax_dp.guarantee import Guarantee, rounded_up
from fedjax_dp.plugins import IN_MEMORY
from fedjax_dp.reporting import results
from fedjax_dp.reporting.labels import (
    BUDGET_KEYS,
    MODEL_KEYS,
    Labels,
    budget,
    display_text,
    percent,
    terms,
)
from fedjax_dp.reporting.results import SeedGroup, grouped
from fedjax_dp.reporting.tables import Table
from fedjax_dp.storage.runs import SavedRun, non_default

BEFORE_COMMAND = "To train it:"

_BUDGET = [f"privacy.{key}" for key in ("epsilon", "delta", "paper_delta", "population", "trust")]
_IN_THE_TEXT = ("data", *MODEL_KEYS, *BUDGET_KEYS, "privacy.population")


class Choice(NamedTuple):
    """Holds the best of `candidates` rival groups, and whether validation data decided it.

    `lead` compares it with the runner-up, in a sentence.
    """

    group: SeedGroup
    name: str
    candidates: int
    validated: bool
    lead: str


class Verdict(NamedTuple):
    """Holds a report's opening `text` on one data set's best `group`, out of its `choices`."""

    group: SeedGroup
    text: str
    choices: list[Choice]
    command: str

    @property
    def with_command(self) -> str:
        return f"{self.text} {BEFORE_COMMAND} {self.command}" if self.command else self.text


def verdicts(groups: Sequence[SeedGroup]) -> list[Verdict]:
    """Gives a verdict for each data set, since their scores cannot be compared."""
    scored = (group for group in groups if group.score())
    data_sets = grouped(scored, lambda g: (g.settings["data"], g.settings["data.label_column"]))
    return [_verdict(field, names_data=len(data_sets) > 1) for field in data_sets]


def winners(verdicts: Sequence[Verdict]) -> list[SeedGroup]:
    """Lists the groups that beat others with the same users and budget on validation data."""
    return [c.group for v in verdicts for c in v.choices if c.validated and c.candidates > 1]


def by_budget(verdicts: Sequence[Verdict]) -> Table | None:
    """Tabulates the best choice at each epsilon, if there was a choice at several."""
    shown = [choice for verdict in verdicts for choice in verdict.choices if choice.validated]
    if len(shown) < 2 or not winners(verdicts):
        return None
    data, rows = ["data"] if len(verdicts) > 1 else [], []
    for group, name, *_ in shown:
        claim, score = group.guarantee, _score_text(group) + _after_personalizing(group)
        cells = claim.brief, score, f"{claim.population:,}", name
        rows.append([*map(group.settings.get, data), *cells])
    header = [*data, "privacy", "score", "users", "choice"]
    return Table(header, rows, "The best on validation data at each epsilon.")


def cost_of_all(records: Sequence[Json]) -> str:
    """Says what releasing all the runs in these rows of results.csv costs, if there are several."""
    count = sum(record["seeds"] for record in records)
    if count < 2 or not records[0]["private_runs_guarantee"]:
        return ""
    everything, private = (
        Guarantee.from_row(records[0], p) for p in ("all_runs_", "private_runs_")
    )
    simulated = any(record["guarantee"] == "simulated" for record in records)
    runs = "finished runs, as they were executed," if simulated else "finished runs"
    start = f"Releasing all {count:,} {runs} would"
    if not everything.private:
        return (
            f"{start} give no privacy, since some have none. The private ones together would cost "
            f"{private.terms}."
        )
    return f"{start} cost {everything.terms}."


def _verdict(field: Sequence[SeedGroup], names_data: bool) -> Verdict:
    choices = _choices(field)

    def best_of(among: Sequence[Choice]) -> Choice:
        groups = [choice.group for choice in among]
        return among[groups.index(results.best(groups, field))]

    plain = [choice for choice in choices if not choice.group.guarantee.private]
    best = best_of([choice for choice in choices if choice.group.guarantee.private] or plain)
    same_users = [c for c in plain if _data_values(c.group) == _data_values(best.group)]
    baseline = _baseline_sentence(best, best_of(same_users or plain) if plain else None)
    sentences = [
        _result_sentence(best),
        _privacy_sentence(best.group.guarantee),
        best.lead,
        baseline,
    ]
    if names_data:
        sentences.insert(0, f"On {display_text(best.group.settings['data'])}:")
    # Trained again on its own, the best of a random search would not have the search's epsilon.
    won = best.validated and best.candidates > 1 and not best.group.guarantee.search
    command = _command(best.group.finished[0]) if won else ""
    return Verdict(best.group, " ".join(filter(None, sentences)), choices, command)


def _data_values(group: SeedGroup) -> tuple[object, ...]:
    return tuple(value for key, value in group.case.items() if key.startswith("data."))


def _choices(groups: Sequence[SeedGroup]) -> list[Choice]:
    """Picks the best group for each budget and set of users."""

    def contest(group: SeedGroup) -> tuple[object, ...]:
        claim = group.guarantee
        derived = group.case["privacy.epsilon"] is None and claim.epsilon
        both = claim.composed
        with_start = both and (rounded_up(both.epsilon, 3), both.label)
        return _data_values(group), *map(group.case.get, _BUDGET), derived, claim.label, with_start

    def name(group: SeedGroup) -> str:
        search = group.guarantee.search
        keys = dict.fromkeys([*varying, *((search and search.settings) or ())])
        hidden = (*_IN_THE_TEXT, "data.val_clients") if group.is_refit else _IN_THE_TEXT
        return labels.name([group], [key for key in keys if key not in hidden], prose=True)

    varying, labels = results.varying([group.settings for group in groups]), Labels(groups)
    choices = []
    for rivals in grouped(groups, contest):
        selected = [group for group in rivals if group.selected]
        scores = [results.validation_score(group, rivals) for group in selected]
        validated = bool(selected) and None not in scores
        finalists = selected if validated else rivals
        best = results.best(finalists, rivals)
        # The runner-up is the next method or, if there is only one, its next settings.
        others = [group for group in finalists if group is not best]
        if not others and not best.is_refit:
            others = [group for group in rivals if group is not best]
        lead = ""
        if others:
            second = results.best(others, rivals)
            lead = _lead_sentence(best, second, name(second), rivals)
        candidates = sum(not group.is_refit for group in rivals)
        choices.append(Choice(best, name(best), max(1, candidates), validated, lead))
    return choices


def _lead_sentence(
    best: SeedGroup, second: SeedGroup, name: str, rivals: Sequence[SeedGroup]
) -> str:
    """Gives the mean of the differences seed by seed, with its 95% interval (Student's t)."""

    def by_seed(group: SeedGroup) -> dict[int | str, float]:
        scores = {run.draws: SeedGroup([run]).ranked_score(split, rivals) for run in group.finished}
        return {draws: score for draws, score in scores.items() if score is not None}

    on_test = None not in (best.ranked_score("test", rivals), second.ranked_score("test", rivals))
    split = "test" if on_test else "val"
    ours, theirs = by_seed(best), by_seed(second)
    pairs = [(ours[draws], theirs[draws]) for draws in ours if draws in theirs]
    if not pairs and all(isinstance(draws, str) for draws in ours | theirs):
        pairs = list(zip(ours.values(), theirs.values(), strict=False))  # Independent secrets.
    if (budget(best), terms(best)) != (budget(second), terms(second)):
        name += f", with {second.guarantee.overall.terms}"
    start = f"The runner-up is {name}"
    if not (lead := results.estimate([100 * (a - b) for a, b in pairs])):
        return f"{start}, but they have no seed in common to compare by."
    after = " after personalisation" if best.personalizes(rivals) else ""
    start += f". The difference in {best.score_name(split)}{after} is {lead.mean:+.2f} points"
    if lead.ci95 is None:
        return f"{start}, but one seed cannot tell whether that is chance."
    low, high = lead.mean - lead.ci95, lead.mean + lead.ci95
    start += f" (95% interval {low:+.2f} to {high:+.2f}, paired over {len(pairs)} seeds)"
    return f"{start}, which may be chance." if low <= 0 <= high else f"{start}."


def _score_text(group: SeedGroup) -> str:
    score = group.score()
    return f"{score.percent()}%" if score else ""


def _after_personalizing(group: SeedGroup) -> str:
    score = group.personalized("test") or group.personalized("val")
    return f" ({score.percent()}% after personalisation)" if score else ""


def _result_sentence(best: Choice) -> str:
    group = best.group
    score = f"{_score_text(group)} {group.score_name()}"
    if len(group.finished) > 1:
        score += f" over {len(group.finished)} seeds"
    score += _after_personalizing(group)
    if group.guarantee.search:
        return f"The best of the random search is {best.name}, which reaches {score}."
    if best.candidates == 1:
        return f"Trained by {best.name}, the model reaches {score}."
    if best.validated:
        start = f"The best of {best.candidates:,} choices on validation data"
        return f"{start} is {best.name}, which reaches {score}."
    personalized = group.score("val") and _after_personalizing(group)
    lacking = "users to personalise" if personalized else "data"
    return (
        f"Without validation {lacking} nothing is chosen, and the highest of {best.candidates:,} "
        f"scores is too hopeful: {score}, by {best.name}."
    )


def _privacy_sentence(claim: Guarantee) -> str:
    users = "1 training user" if claim.population == 1 else f"{claim.population:,} training users"
    if claim.count_epsilon and not claim.executed:
        users += " by a noisy count"
    if not claim.private:
        return f"That is for {users}, without privacy."
    text = f"That is {'simulated ' if claim.executed else ''}for {users}, with {claim.terms}"
    if claim.composed:
        text += f"; with its start, {claim.composed.terms}"
    if executed := claim.executed:
        trained = f"{executed.population:,} users"
        return f"{text}; the run as executed, on {trained}, has {executed.terms}."
    if claim.search:
        return f"{text}, which includes the choice if you release release/model.safetensors alone."
    return f"{text}."


def _baseline_sentence(best: Choice, plain: Choice | None) -> str:
    parts = []
    if chance := _chance(best.group):
        parts.append(f"chance is {chance}")
    if best.group.guarantee.private and plain:
        method = "" if plain.name == best.name else f", by {plain.name}"
        parts.append(f"the best without privacy is {_score_text(plain.group)}{method}")
    elif best.group.guarantee.private:
        parts.append("this report has no run without privacy")
    text = ", and ".join(parts)
    return text and f"{text[0].upper()}{text[1:]}."


def _chance(group: SeedGroup) -> str:
    """Gives the score of a uniform guess and, if it is higher, that of the commonest class."""
    breakdown = group.summary["breakdown"].get(group.split, {})
    counts = [about["examples"] for about in breakdown.get("classes", {}).values()]
    if group.metric != "accuracy":  # Under a random ranking, a label's AP is its share of examples.
        shares = [count / breakdown["examples"] for count in counts if count]
        return percent(statistics.fmean(shares)) if shares else ""
    uniform = 1 / len(counts or group.finished[0].description["class_names"])
    if counts and (commonest := max(counts) / sum(counts)) > uniform + 0.02:
        return f"{percent(uniform)} ({percent(commonest)} by always naming the commonest class)"
    return percent(uniform)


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
