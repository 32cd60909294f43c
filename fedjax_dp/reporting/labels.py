"""Names for what a report shows."""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from fedjax_dp.aliases import Json, Value
from fedjax_dp.guarantee import Guarantee, rounded_up
from fedjax_dp.reporting.results import SeedGroup, grouped, varying

MODEL_KEYS = ("model.backbone", "model.layer", "model.tune")
BUDGET_KEYS = ("privacy.epsilon", "privacy.noise_multiplier")
CHOICE = "the best on validation data at each epsilon"

_ALGORITHMS = {"scaffold": "SCAFFOLD", "mime_lite": "MimeLite"}
_ALGORITHMS |= {"whitened": "Whitened", "closed_form": "Closed form"}
_TUNING = {"head": "Head", "film": "FiLM", "all": "All", "lora": "LoRA", "ffa_lora": "FFA-LoRA"}
_PATHS = ("data", "model.weights", "model.start", "head.public_data")
_SLACK = 0.99  # Calibration stops a little short of the epsilon that was asked for.


class Budget(NamedTuple):
    """Heads a table's column or a figure's panel. Budgets sort from the most private."""

    epsilon: float
    text: str


class Line(NamedTuple):
    """Holds one method's groups by budget or cohort. `mark` has any terms of their own."""

    name: str
    mark: str
    cells: dict[Any, SeedGroup]

    def sent(self, key: str) -> int:
        """Gives the most that a user of any of its groups sends, by a key of `traffic`."""
        return max(traffic(group.summary)[key] for group in self.cells.values())


def traffic(summary: Json) -> Json:
    """Returns a summary's "communication", with the bytes of "a_round" of its last stage."""
    sent = summary["communication"]
    return sent | {"a_round": sent.get("stages", [sent])[-1]["upload_bytes"]}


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


class Labels:
    """Names the groups of one comparison by what tells them apart.

    `stated` is the guarantee whose terms the page states. Other terms are marked.
    """

    def __init__(self, groups: Sequence[SeedGroup], stated: Guarantee) -> None:
        self.groups, self.stated, cases = groups, stated, [group.case for group in groups]
        self.keys = self.varying(besides=BUDGET_KEYS)
        values = {key: {case.get(key) for case in cases} for key in self.keys}
        self._in_full = {k for k, vs in values.items() if len({_short(k, v) for v in vs}) < len(vs)}

    def algorithm(self, group: SeedGroup) -> str:
        settings = group.settings
        if settings["algorithm"] != "fedopt":
            name = self._value("algorithm", settings["algorithm"])
            return _ALGORITHMS.get(str(settings["algorithm"]), name)
        name = f"Fed{str(settings['server.optimizer']).capitalize()}"
        if settings["server.optimizer"] == "sgd":
            name = "FedAvgM" if settings["server.momentum"] else "FedAvg"
        return f"{name} + FedProx" if settings["client.proximal"] else name

    def name(self, alike: Sequence[SeedGroup], keys: Sequence[str] | None = None) -> str:
        """Names groups of one method with their values of `keys`: "FedAdam, FiLM, rounds=20"."""
        values, keys = alike[0].settings | alike[0].case, self.keys if keys is None else keys
        if not alike[0].runs[0].config["model.layer"]:  # The algorithm's own is not worth naming.
            values["model.layer"] = None
        parts = ["/".join(dict.fromkeys(map(self.algorithm, alike)))]  # The optimiser is tuned.
        if "model.tune" in keys or values["model.tune"] != "head":
            parts.append(_TUNING.get(str(values["model.tune"]), "Custom"))
        for key in keys:
            if key not in ("algorithm", "model.tune") and values.get(key) not in (None, ""):
                text = self._value(key, values[key])
                short = re.sub(r"^(model|privacy|data)\.", "", key)
                parts.append(text if key in ("data", "model.backbone") else f"{short}={text}")
        return ", ".join(parts)

    def by_values(self, keys: Sequence[str]) -> list[list[SeedGroup]]:
        return grouped(self.groups, lambda group: tuple(map(group.case.get, keys)))

    def varying(self, besides: Collection[str]) -> list[str]:
        """Lists the keys that tell the groups apart, with those of their budgets."""
        return [key for key in varying([g.case for g in self.groups]) if key not in besides]

    def mark(self, group: SeedGroup) -> str:
        claim = group.guarantee
        if not claim.composed:
            return claim.mark(self.stated)
        start = "without" if claim.executed else "with"
        return f"{claim.overall.mark(self.stated)} (ε {start} its start's)"

    def lines(self) -> list[Line]:
        """Joins the groups that differ only in epsilon. One without privacy can be on several."""
        private = [group for group in self.groups if group.guarantee.overall.private]
        joined = grouped(private, lambda group: (*map(group.case.get, self.keys), self.mark(group)))
        for group in (group for group in self.groups if group not in private):
            read = {(key, group.case[key]) for key in self.keys if group.case.get(key) is not None}
            matches = [alike for alike in joined if read <= alike[0].case.items()]
            for alike in matches:
                alike.append(group)
            if not matches:
                joined.append([group])
        return [line for alike in joined for line in self._lines(alike)]

    def _lines(self, alike: list[SeedGroup]) -> list[Line]:
        """Makes one line, or one for each group if two of them round to the same budget."""
        cells = {budget(group): group for group in sorted(alike, key=budget)}
        if len(cells) == len(alike):
            return [Line(self.name(alike), self.mark(alike[0]), cells)]
        keys = [*self.keys, *BUDGET_KEYS]
        return [Line(self.name([g], keys), self.mark(g), {budget(g): g}) for g in alike]

    def _value(self, key: str, value: Value) -> str:
        return display_text(value if key in self._in_full else _short(key, value))


def _short(key: str, value: Value) -> Value:
    """Leaves out where code and files are kept."""
    if key == "model.backbone" and value == "none":
        return "given features"
    if key in ("algorithm", "model.backbone"):
        return PurePath(str(value).rpartition(":")[2]).name
    return PurePath(str(value)).name if key in _PATHS and value else value
