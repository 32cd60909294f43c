"""Names for what a report shows, and the guarantees that those names leave out."""

import itertools
import math
import re
import string
from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import NamedTuple

from fedjax_dp.aliases import Value
from fedjax_dp.guarantee import rounded_up
from fedjax_dp.reporting.results import SeedGroup, grouped, varying

MODEL_KEYS = ("model.backbone", "model.tune")
BUDGET_KEYS = ("privacy.epsilon", "privacy.noise_multiplier")

_ALGORITHMS = {"scaffold": "SCAFFOLD", "mime_lite": "MimeLite"}
_ALGORITHMS |= {"whitened": "Whitened", "closed_form": "Closed form"}
_TUNING = {  # In a label, and in a sentence.
    "head": ("Head", "a head"),
    "film": ("FiLM", "FiLM"),
    "all": ("All", "all weights"),
    "lora": ("LoRA", "LoRA"),
    "ffa_lora": ("FFA-LoRA", "FFA-LoRA"),
}
_UPLOAD_KEYS = (*MODEL_KEYS, "data", "algorithm", "model.lora_rank", "model.trainable")
_PATHS = ("data", "model.weights", "model.start", "head.public_data")
_SLACK = 0.99  # Calibration stops a little short of the epsilon that was asked for.


class Budget(NamedTuple):
    """Heads a table's column or a figure's panel. Budgets sort from the most private."""

    epsilon: float
    text: str


class Line(NamedTuple):
    """Holds one method's groups in order. `mark` points to their guarantee, if lines differ."""

    name: str
    mark: str
    groups: list[SeedGroup]

    @property
    def cells(self) -> list[tuple[Budget, SeedGroup]]:
        return [(budget(group), group) for group in self.groups]


def display_text(value: Value) -> str:
    """Shows a value on one line. Text with control characters is shown as its repr."""
    if value is None:
        return ""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def percent(share: float | None) -> str:
    """Formats a share to a tenth of a point, unless that would round it to zero."""
    if share is None:
        return ""
    return f"{100 * share:.1g}%" if 0 < share < 0.001 else f"{share:.1%}"


def score_name(groups: Sequence[SeedGroup], split: str = "") -> str:
    text = " or ".join(sorted({group.score_name(split) for group in groups}))
    return f"{text[:1].upper()}{text[1:]} (%)"


def budget(group: SeedGroup) -> Budget:
    """Gives a group's epsilon with any start's, rounded up: to the one asked for, if near."""
    claim, asked = group.guarantee.overall, group.settings["privacy.epsilon"]
    if not claim.private:
        clipped = group.settings["privacy.noise_multiplier"] == 0
        return Budget(math.inf, "no noise" if clipped else "no privacy")
    near = isinstance(asked, float) and _SLACK * asked <= claim.epsilon <= asked
    epsilon = rounded_up(float(asked or 0) if near else claim.epsilon, 3)
    return Budget(epsilon, f"ε = {epsilon:g}")


def terms(group: SeedGroup) -> str:
    """Gives all of a guarantee but its epsilon, or "" if there is none."""
    claim, start = group.guarantee.overall, ""
    if not claim.private:
        return ""
    if group.guarantee.composed:
        start = ", without its start's" if claim.executed else ", with its start's included"
    return (
        f"δ = {claim.delta:.3g}{start} (guarantee: {claim.label}; adjacency: "
        f"{claim.adjacency.replace('_', ' ')} one user; trust: {claim.trust})"
    )


class Labels:
    """Names the groups of one comparison by what tells them apart, or by `only` these keys."""

    def __init__(self, groups: Sequence[SeedGroup], only: Collection[str] = ()) -> None:
        self.groups, cases = groups, [group.case for group in groups]
        keys = (key for key in varying(cases) if key not in BUDGET_KEYS)
        self.keys = [key for key in keys if key in only or not only]
        values = {key: {case.get(key) for case in cases} for key in self.keys}
        self._in_full = {k for k, vs in values.items() if len({_short(k, v) for v in vs}) < len(vs)}
        kinds = dict.fromkeys(filter(None, map(terms, groups)))
        self._marks = {kind: _mark(i) for i, kind in enumerate(kinds) if len(kinds) > 1}

    def algorithm(self, group: SeedGroup) -> str:
        settings = group.settings
        if settings["algorithm"] != "fedopt":
            name = self._value("algorithm", settings["algorithm"])
            return _ALGORITHMS.get(str(settings["algorithm"]), name)
        name = f"Fed{str(settings['server.optimizer']).capitalize()}"
        if settings["server.optimizer"] == "sgd":
            name = "FedAvgM" if settings["server.momentum"] else "FedAvg"
        return f"{name} + FedProx" if settings["client.proximal"] else name

    def name(self, alike: Sequence[SeedGroup], keys: Sequence[str], prose: bool = False) -> str:
        """Names groups of one method, with their values of `keys`.

        As a label that is "FedAdam, FiLM, rounds=20", and in `prose` it is "FedAdam with FiLM on
        resnet18 (rounds=20)".
        """
        values = alike[0].settings | alike[0].case
        method = "/".join(dict.fromkeys(map(self.algorithm, alike)))  # The optimiser is tuned.
        label, phrase = _TUNING.get(str(values["model.tune"]), ("Custom", "chosen weights"))
        shown = [key for key in keys if key not in ("algorithm", "model.tune")]
        shown = [key for key in shown if values.get(key) not in (None, "")]
        if prose:
            backbone = values["model.backbone"]
            inputs = "the given features" if backbone == "none" else display_text(backbone)
            details = ", ".join(f"{key}={display_text(values[key])}" for key in shown)
            return f"{method} with {phrase} on {inputs} ({details})".removesuffix(" ()")
        parts = [method, label] if "model.tune" in keys or label != "Head" else [method]
        for key in shown:
            text, short = self._value(key, values[key]), re.sub(r"^(model|privacy|data)\.", "", key)
            parts.append(text if key in ("data", "model.backbone") else f"{short}={text}")
        return ", ".join(parts)

    def by_values(self, keys: Sequence[str]) -> list[list[SeedGroup]]:
        return grouped(self.groups, lambda group: tuple(map(group.case.get, keys)))

    def varying(self, besides: Collection[str]) -> list[str]:
        """Lists the keys that tell the groups apart, with those of their budgets."""
        return [key for key in varying([g.case for g in self.groups]) if key not in besides]

    def mark(self, group: SeedGroup) -> str:
        """Gives the letter of a group's guarantee, as " (a)", or "" if there is only one."""
        return self._marks.get(terms(group), "")

    def guarantees(self, shown: Sequence[SeedGroup]) -> list[str]:
        """States each guarantee among the `shown` groups once, in a sentence."""
        kinds = set(map(terms, shown)) - {""}
        if not self._marks:
            return [f"Each ε is at {kind}." for kind in kinds]
        marked = (f"{mark} ε is at {kind}." for kind, mark in self._marks.items() if kind in kinds)
        return [sentence.strip() for sentence in marked]

    def lines(self) -> list[Line]:
        """Joins the groups that differ only in epsilon. One without privacy can be on several."""

        def values(group: SeedGroup) -> dict[str, Value]:
            case = group.case
            return {key: case.get(key) for key in self.keys}

        joined = grouped(filter(terms, self.groups), lambda g: (*values(g).values(), terms(g)))
        for group in itertools.filterfalse(terms, self.groups):
            read = {(key, value) for key, value in values(group).items() if value is not None}
            matches = [alike for alike in joined if read <= values(alike[0]).items()]
            for alike in matches:
                alike.append(group)
            if not matches:
                joined.append([group])
        return [line for alike in joined for line in self._lines(alike)]

    def _lines(self, alike: list[SeedGroup]) -> list[Line]:
        """Makes one line, or one for each group if two of them round to the same budget."""
        if len(set(map(budget, alike))) < len(alike):
            return [
                Line(self.name([g], [*self.keys, *BUDGET_KEYS]), self.mark(g), [g]) for g in alike
            ]
        return [Line(self.name(alike, self.keys), self.mark(alike[0]), sorted(alike, key=budget))]

    def _value(self, key: str, value: Value) -> str:
        return display_text(value if key in self._in_full else _short(key, value))


def by_upload(groups: Sequence[SeedGroup]) -> list[tuple[str, list[SeedGroup]]]:
    """Joins and names the groups that agree in all that decides what a user sends."""
    labels = Labels(groups, only=_UPLOAD_KEYS)
    return [(labels.name(alike, labels.keys), alike) for alike in labels.by_values(labels.keys)]


def _short(key: str, value: Value) -> Value:
    """Leaves out where code and files are kept."""
    if key == "model.backbone" and value == "none":
        return "given features"
    if key in ("algorithm", "model.backbone"):
        return PurePath(str(value).rpartition(":")[2]).name
    return PurePath(str(value)).name if key in _PATHS and value else value


def _mark(index: int) -> str:
    repeats, letter = divmod(index, len(string.ascii_lowercase))
    return f" ({string.ascii_lowercase[letter] * (1 + repeats)})"
