"""A comparison's tables, as CSV, Markdown, LaTeX or plain text. Users' text stays text in each."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from tabulate import tabulate

from fedjax_dp.aliases import Json, Value
from fedjax_dp.guarantee import TERMS, Guarantee
from fedjax_dp.reporting.labels import CHOICE, MODEL_KEYS, Labels, budget, display_text, score_name
from fedjax_dp.reporting.results import SCORE_NAMES, Estimate, SeedGroup
from fedjax_dp.storage.runs import DERIVED

WIDTH = 120  # Of a terminal.

# tabulate's own rules leave "|", "[" and "*" alone, and do not reach the caption.
_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # At the start of a row, these two would be read as part of the line break.
    "*": "{*}",
    "±": r"$\pm$",
    "ε": r"$\varepsilon$",
} | {character: "\\" + character for character in "&%$#_{}"}
_WITHOUT_BOOKTABS = "".join(rf"\providecommand\{r}rule{{\hline}}" for r in ("top", "mid", "bottom"))
_INTERVAL = "as the mean over seeds ± half its 95% interval"
_EPSILONS = {"": "", "executed_": "as executed ", "composed_": "with its start "}
_SENT = ("a_round", "upload_bytes", "parameters", "total_upload_bytes")
_MULTI_LABEL_COLUMNS = {
    f"{scope}-{short}": f"{average}_{name}"
    for short, name in (("P", "precision"), ("R", "recall"), ("F1", "f1"), ("AP", "ap_200"))
    for scope, average in (("C", "macro"), ("O", "micro"))
}


class Table(NamedTuple):
    """Holds a table. `bold` has the row and the column of each cell to stress, counted from 0."""

    header: Sequence[str]
    rows: Sequence[Sequence[Value]]
    caption: str = ""
    bold: Set[tuple[int, int]] = frozenset()

    def csv(self) -> str:
        def inert(cell: Value) -> Value:
            """Quotes text that starts like a formula, which a spreadsheet would run."""
            formula = isinstance(cell, str) and re.match(r"\s*[=+@-](?![\d.]+$)", cell)
            return f"'{cell}" if formula else cell

        out = io.StringIO()
        csv.writer(out).writerows(map(inert, line) for line in [self.header, *self.rows])
        return out.getvalue()

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)

        return f"{escape(self.caption)}\n\n{_tabulate(self._cells(escape, '**%s**'), 'github')}\n"

    def latex(self, label: str = "") -> str:
        """Sets the table with the rules of booktabs, or plain ones if that is not loaded."""

        def escape(text: str) -> str:
            return text.translate(str.maketrans(_LATEX_ESCAPES))

        caption = escape(self.caption)
        caption = re.sub(r"(?<=delta )([\d.]+)e-0?(\d+)", r"$\1 \\times 10^{-\2}$", caption)
        columns = list(zip(*self.display_lines(), strict=True))
        numeric = (all(cell[0].isdigit() for cell in column[1:] if cell) for column in columns)
        alignment = "".join("r" if is_number else "l" for is_number in numeric)
        header, *rows = (" & ".join(line) + r" \\" for line in self._cells(escape, r"\textbf{%s}"))
        lines = [r"\begin{table}", r"\centering", _WITHOUT_BOOKTABS, rf"\caption{{{caption}}}"]
        if label:
            lines.append(rf"\label{{tab:{label}}}")
        lines += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        return "\n".join(lines) + "\n"

    def text(self) -> str:
        """Sets the table for a terminal, and wraps its widest cells until it fits."""
        lines = self.display_lines()
        for width in range(WIDTH, 0, -4):
            text = _tabulate([[textwrap.fill(c, width) for c in line] for line in lines], "plain")
            if max(map(len, text.splitlines())) <= WIDTH:
                break
        return f"{text}\n{textwrap.fill(self.caption, WIDTH)}"

    def display_lines(self) -> list[list[str]]:
        """Returns the header and then the rows, with every cell as text that is not escaped."""
        return [[display_text(cell) for cell in line] for line in [self.header, *self.rows]]

    def _cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        return [
            [(bold if (i, j) in self.bold else "%s") % escape(cell) for j, cell in enumerate(line)]
            for i, line in enumerate(self.display_lines(), -1)
        ]


def _tabulate(lines: list[list[str]], style: str) -> str:
    return tabulate(lines, "firstrow", style, disable_numparse=True, preserve_whitespace=True)


def overview(records: Sequence[Json], stated: Guarantee) -> Table:
    """Shortens the rows of results.csv into a table for a person to read."""
    keys = list(records[0])[: list(records[0]).index("selected")]
    names = [key.removesuffix("_ci95") for key in records[0] if key.endswith("_ci95")]
    metrics = sorted({SCORE_NAMES[record["metric"]] for record in records if record["seeds"]})

    def row(record: Json) -> list[Value]:
        estimates = (Estimate(record[f"{name}_mean"], record[f"{name}_ci95"]) for name in names)
        scores = ("" if score.mean is None else score.percent() for score in estimates)
        seeds = f"{record['seeds']}, {record['diverged']} diverged".removesuffix(", 0 diverged")
        shown = {key: record[key] for key in keys if record[key] not in (None, DERIVED)}
        if record["seeds"]:
            shown.pop("privacy.epsilon", None)
            shown |= {"score": record["metric"]} if len(metrics) > 1 else {}
        settings = " ".join(f"{key}={display_text(value)}" for key, value in shown.items())
        return ["*" if record["best"] else "", *scores, seeds, _epsilons(record, stated), settings]

    caption = f"The {' or '.join(metrics) or 'score'} in %, {_INTERVAL}."
    if any(record["best"] for record in records):
        caption += f" * marks {CHOICE}. Its epsilon leaves that choice out."
    header = ["", *(name.replace("_", " ") for name in names), "seeds", "epsilon", "settings"]
    return Table(header, [row(record) for record in records], caption)


def _epsilons(record: Json, stated: Guarantee) -> str:
    parts = []
    for prefix, words in _EPSILONS.items():
        if record.get(f"{prefix}guarantee"):
            own = {term: record.get(prefix + term, record[term]) for term in TERMS}
            parts.append(words + Guarantee.from_row(own).brief(stated).removeprefix("epsilon "))
    return "; ".join(parts)


def paper_tables(labels: Labels) -> dict[str, tuple[str, Table]]:
    """Maps file names to a heading and a table, which has no rows if the groups give it none."""
    return {
        "by_epsilon": ("Method by epsilon", _by_epsilon(labels)),
        "by_model": ("By backbone and tuning mode", _by_model(labels)),
        "multi_label": ("Multi-label metrics", _multi_label(labels)),
        "overlap": ("Distribution overlap", _overlap(labels)),
        "communication": ("Communication", _communication(labels)),
    }


def _by_epsilon(labels: Labels) -> Table:
    """Tabulates a row for each method, and a column for each epsilon."""
    budgets, rows, bold = sorted(set(map(budget, labels.groups))), [], set()
    for row, line in enumerate(labels.lines()):
        rows.append([line.name + line.mark, *(_cell(line.cells.get(b)) for b in budgets)])
        bold |= {(row, 1 + budgets.index(b)) for b, group in line.cells.items() if group.best}
    caption = _caption(labels) + (f" Bold marks {CHOICE}." if bold else "")
    return Table(["Method", *(column.text for column in budgets)], rows, caption, bold)


def _caption(labels: Labels) -> str:
    seeds = sorted({len(group.finished) for group in labels.groups}) or [0]
    count = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
    mean = _INTERVAL.replace("seeds", f"{count} seeds")
    return f"{score_name(labels.groups)}, {mean if seeds[-1] > 1 else 'with one seed'}."


def _cell(group: SeedGroup | None, metric: str = "") -> str | None:
    if not group or not (score := group.score(metric=metric)):
        return None
    return f"{score.percent()} ({group.diverged} diverged)" if group.diverged else score.percent()


def _model(labels: Labels, group: SeedGroup) -> str:
    """Gives the backbone, the layer if that varies, and the tuning mode."""
    backbone, layer, tune = map(group.case.get, MODEL_KEYS)
    read = f"layer {layer} " if layer and "model.layer" in labels.keys else ""
    return f"{backbone} {read}{tune}".removeprefix("none ")


def _row_heads(labels: Labels, alike: Sequence[SeedGroup], keys: Sequence[str]) -> list[Value]:
    """Gives the values of `keys`, then every epsilon: one noise multiplier can lead to several."""
    values = alike[0].case | {"algorithm": labels.algorithm(alike[0])}
    epsilons = dict.fromkeys(budget(group).text + labels.mark(group) for group in alike)
    return [*map(values.get, keys), "; ".join(epsilons)]


def _by_model(labels: Labels) -> Table:
    models = list(dict.fromkeys(_model(labels, group) for group in labels.groups))
    keys, rows = labels.varying(MODEL_KEYS), []
    for alike in labels.by_values(keys):
        scores = {_model(labels, group): _cell(group) for group in alike}
        rows.append([*_row_heads(labels, alike, keys), *map(scores.get, models)])
    return Table([*keys, "privacy", *models], rows, _caption(labels))


def _multi_label(labels: Labels) -> Table:
    keys, rows = labels.varying(MODEL_KEYS), []
    for group in labels.groups:
        if group.metric == "macro_ap":
            scores = (_cell(group, metric) for metric in _MULTI_LABEL_COLUMNS.values())
            rows.append([_model(labels, group), *_row_heads(labels, [group], keys), *scores])
    caption = (
        "Scores in %. C is the mean over labels and O is overall. P, R and AP are "
        "precision, recall and average precision at 200 thresholds."
    )
    return Table(["model", *keys, "privacy", *_MULTI_LABEL_COLUMNS], rows, caption)


def _overlap(labels: Labels) -> Table:
    labels = Labels([g for g in labels.groups if not g.guarantee.private], labels.stated)
    keys, rows = list(dict.fromkeys(["model.backbone", *labels.varying(["model.tune"])])), []
    for alike in labels.by_values(keys):
        scores = {g.case["model.tune"]: score.mean for g in alike if (score := g.score())}
        if "head" in scores and scores.get("all"):
            gap = 100 * (scores["all"] - scores["head"]) / scores["all"]
            overlap = "high" if gap < 5 else "medium" if gap < 10 else "low"
            rows.append([*map(alike[0].case.get, keys), round(gap, 1), overlap])
    caption = (
        "100 x (All - Head) / All without privacy, as in Shysheya et al. (2023). The lower the "
        "score, the more the data resembles what the backbone was pretrained on."
    )
    return Table([*keys, "score", "overlap"], rows, caption)


def _communication(labels: Labels) -> Table:
    rows = [[line.name, *(line.sent(key) or None for key in _SENT)] for line in labels.lines()]
    header = ["model", "bytes a round", "most bytes at once", "most parameters", "bytes in all"]
    return Table(header, rows, "What a user sends, and expects to send in a whole run.")
