"""A comparison's tables, as CSV, Markdown, LaTeX or plain text. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from fedjax_dp.aliases import Json, Value
from fedjax_dp.guarantee import Guarantee
from fedjax_dp.reporting.labels import (
    MODEL_KEYS,
    Labels,
    budget,
    by_upload,
    display_text,
    score_name,
    terms,
)
from fedjax_dp.reporting.results import Estimate, SeedGroup, grouped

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
    "δ": r"$\delta$",
} | {character: "\\" + character for character in "&%$#_{}"}
_WITHOUT_BOOKTABS = "".join(rf"\providecommand\{r}rule{{\hline}}" for r in ("top", "mid", "bottom"))
_INTERVAL = "as the mean over seeds ± half its 95% interval"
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
        caption = re.sub(r"(?<=delta\$ = )([\d.]+)e-0?(\d+)", r"$\1 \\times 10^{-\2}$", caption)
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
        return f"{_tabulate(self.display_lines(), 'plain')}\n{self.caption}"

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


def overview(records: Sequence[Json]) -> Table:
    """Shortens the rows of results.csv into a table for a person to read."""
    keys = list(records[0])[: list(records[0]).index("selected")]
    names = [key.removesuffix("_ci95") for key in records[0] if key.endswith("_ci95")]

    def row(record: Json) -> list[Value]:
        estimates = (Estimate(record[f"{name}_mean"], record[f"{name}_ci95"]) for name in names)
        scores = ("" if score.mean is None else score.percent() for score in estimates)
        seeds = f"{record['seeds']}, {record['diverged']} diverged".removesuffix(", 0 diverged")
        folder = Path(record["runs"][0]).name if record["selected"] else ""
        privacy = Guarantee.from_row(record).brief if record["guarantee"] else ""
        if label := record["executed_guarantee"]:
            executed = {"epsilon": record["executed_epsilon"], "guarantee": label}
            privacy += f"; as executed, {Guarantee.from_row(record | executed).brief}"
        if record.get("composed_guarantee"):
            privacy += f"; with its start, {Guarantee.from_row(record, 'composed_').brief}"
        star = "*" if record["best"] else ""
        return [star, *scores, seeds, privacy, *map(record.get, keys), folder]

    metrics = " or ".join(sorted({r["metric"] for r in records if r["seeds"]})) or "score"
    caption = f"The {metrics} in %, {_INTERVAL}."
    if any(record["best"] for record in records):
        caption += " * marks the best on validation data, a choice that its epsilon leaves out."
    scores = (name.replace("_", " ") for name in names)
    header = ["", *scores, "seeds", "privacy", *keys, "run folder"]
    return Table(header, [row(record) for record in records], caption)


def paper_tables(groups: Sequence[SeedGroup]) -> dict[str, tuple[str, Table]]:
    """Maps file names to a heading and a table, for the tables that the reported groups fill."""
    tables = {
        "by_epsilon": ("Method by epsilon", _by_epsilon(groups)),
        "by_model": ("By backbone and tuning mode", _by_model(groups)),
        "multi_label": ("Multi-label metrics", _multi_label(groups)),
        "overlap": ("Distribution overlap", _overlap(groups)),
        "communication": ("Communication", _communication(groups)),
    }
    return {name: (heading, table) for name, (heading, table) in tables.items() if table.rows}


def _by_epsilon(groups: Sequence[SeedGroup]) -> Table:
    """Tabulates a row for each method, and a column for each epsilon."""
    labels, budgets = Labels(groups), sorted(set(map(budget, groups)))
    rows, cells = [], []
    for row, line in enumerate(labels.lines()):
        by_budget = dict(line.cells)
        rows.append([line.name + line.mark, *(_cell(by_budget.get(column)) for column in budgets)])
        cells += [(row, 1 + budgets.index(column), group) for column, group in by_budget.items()]
    seeds = sorted({len(group.finished) for group in groups}) or [0]
    count = f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else seeds[0]
    mean = f"as the mean over {count} seeds ± half its 95% interval"
    sentences = [f"{score_name(groups)}, {mean if seeds[-1] > 1 else 'with one seed'}."]
    contests = grouped(cells, lambda cell: (cell[1], _comparable(cell[2])))
    if bold := {place for rivals in contests for place in _highest(rivals)}:
        among = (
            ", among rows with the same data and guarantee" if len(contests) > len(budgets) else ""
        )
        sentences.append(f"The highest in each column is in bold{among}.")
    claims = (group.guarantee.overall for group in groups)
    doubts = (claim.meaning for claim in claims if claim.label not in ("formal", "none"))
    sentences += [*labels.guarantees(groups), *dict.fromkeys(doubts)]
    return Table(["Method", *(column.text for column in budgets)], rows, " ".join(sentences), bold)


def _comparable(group: SeedGroup) -> tuple[object, ...]:
    """Returns what two scores must share, besides epsilon, for one to beat the other."""
    data = (value for key, value in group.case.items() if key.startswith("data"))
    return *data, group.score_name(), terms(group)


def _highest(cells: Sequence[tuple[int, int, SeedGroup]]) -> list[tuple[int, int]]:
    """Finds the places of the highest mean as it is printed, unless it has no rival."""
    means = [round(100 * score.mean, 1) for *_, group in cells if (score := group.score())]
    if len({id(group) for *_, group in cells}) < 2:
        return []
    return [cell[:2] for cell, mean in zip(cells, means, strict=True) if mean == max(means)]


def _cell(group: SeedGroup | None) -> str | None:
    if not group or not (score := group.score()):
        return None
    return f"{score.percent()} ({group.diverged} diverged)" if group.diverged else score.percent()


def _model(group: SeedGroup) -> str:
    """Gives the backbone and the tuning mode. Features have no backbone."""
    return " ".join(str(group.case[key]) for key in MODEL_KEYS).removeprefix("none ")


def _row_heads(labels: Labels, alike: Sequence[SeedGroup], keys: Sequence[str]) -> list[Value]:
    """Gives the values of `keys`, then every epsilon: one noise multiplier can lead to several."""
    values = alike[0].case | {"algorithm": labels.algorithm(alike[0])}
    epsilons = dict.fromkeys(group.guarantee.brief + labels.mark(group) for group in alike)
    return [*map(values.get, keys), "; ".join(epsilons)]


def _by_model(groups: Sequence[SeedGroup]) -> Table:
    labels, models = Labels(groups), list(dict.fromkeys(map(_model, groups)))
    keys, rows = labels.varying(MODEL_KEYS), []
    for alike in labels.by_values(keys):
        scores = {_model(group): _cell(group) for group in alike}
        rows.append([*_row_heads(labels, alike, keys), *map(scores.get, models)])
    caption = " ".join([f"{score_name(groups)}, {_INTERVAL}.", *labels.guarantees(groups)])
    return Table([*keys, "privacy", *models], rows, caption)


def _multi_label(groups: Sequence[SeedGroup]) -> Table:
    groups = [group for group in groups if group.metric == "macro_ap"]
    labels, rows = Labels(groups), []
    keys = labels.varying(MODEL_KEYS)
    for group in groups:
        scores = (group.score(metric=metric) for metric in _MULTI_LABEL_COLUMNS.values())
        names = [_model(group), *_row_heads(labels, [group], keys)]
        rows.append([*names, *(score.percent() if score else None for score in scores)])
    caption = (
        "Scores in %. C is the mean over labels and O is overall. P, R and AP are "
        "precision, recall and average precision at 200 thresholds."
    )
    caption = " ".join([caption, *labels.guarantees(groups)])
    return Table(["model", *keys, "privacy", *_MULTI_LABEL_COLUMNS], rows, caption)


def _overlap(groups: Sequence[SeedGroup]) -> Table:
    labels = Labels([group for group in groups if not group.guarantee.private])
    keys, rows = ["model.backbone", *labels.varying(MODEL_KEYS)], []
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


def _communication(groups: Sequence[SeedGroup]) -> Table:
    """Tabulates what a user sends, for each model and for whatever else changes that."""
    columns, rows = ("parameters", "upload_bytes", "total_upload_bytes"), []
    for name, alike in by_upload(groups):
        sent = [group.summary["communication"] for group in alike]
        rows.append([name, *(max(sizes[key] for sizes in sent) or None for key in columns)])
    caption = "The most that a user sends in one round, and expects to send in a whole run."
    return Table(["model", "parameters", "bytes", "in all"], rows, caption)
