"""A comparison's figures as SVG and PDF, drawn with Matplotlib but without its pyplot state."""

import collections
import contextlib
import io
import math
import re
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from fontTools import subset
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.transforms import Bbox

from fedjax_dp.aliases import Json
from fedjax_dp.reporting.labels import CHOICE, Labels, Line, budget, score_name
from fedjax_dp.reporting.results import Estimate, SeedGroup, grouped

# In inches, as are the heights below. It fits a paper's column or a phone without shrinking much.
_WIDTH = 4.5
_CHARACTERS = 58  # About so many fit that width.
_TEXT_LINE = 0.18
_MAX_BARS, _MAX_PANELS = 100, 4
_COLOURS = [f"C{i}" for i in (0, 1, 2, 3, 4, 5, 6, 8, 9)]  # Matplotlib's own, without its grey.
_MARKERS = "osD^vP<X>"  # They tell the lines apart in print.
_GREY = "0.6"
_UNSHAPED = re.compile("[\n -~\xa0-\xff\u03b1-\u03c9\u2212]+")  # Latin-1, small Greek and minus.


class Drawing(NamedTuple):
    """Holds a figure as the page shows it, with `notes` beside it, and as files that have them."""

    heading: str
    bare: str
    notes: str
    svg: str
    pdf: bytes


class _Bar(NamedTuple):
    label: str
    length: float
    text: str
    colour: str = _COLOURS[0]


def comparisons(labels: Labels, terms: str) -> dict[str, Drawing | None]:
    """Draws the figures that the groups allow, by their files' names. The files state `terms`."""
    tried = (group.tried or group for group in labels.groups)
    followed = Labels([group for group in tried if group.score("val")], labels.stated)
    # Each function draws on the figure, and returns its notes, or None if it is not worth showing.
    drawers: dict[str, tuple[str, Callable[[Figure], str | None]]] = {
        "by_epsilon": ("Against epsilon", lambda f: _by_epsilon(f, labels)),
        "by_model": ("Side by side", lambda f: _by_model(f, labels)),
        "by_round": ("Against rounds", lambda f: _progress(f, followed, by_bytes=False)),
        "by_upload": ("Against uploaded bytes", lambda f: _progress(f, followed, by_bytes=True)),
        "by_cohort": ("Against cohort size", lambda f: _by_cohort(f, labels)),
        "communication": ("Communication cost", lambda f: _communication(f, labels)),
    }
    shown, drawings = {}, dict.fromkeys(drawers)
    with style():
        for name, (heading, draw) in drawers.items():
            figure = Figure((_WIDTH, 2.7), layout="constrained")
            if labels.groups and (notes := draw(figure)) is not None:
                _add_legend(figure)
                bare = svg(figure)
                if name != "communication":  # It shows no epsilon.
                    beneath = textwrap.fill(f"{notes} {terms}".strip(), _CHARACTERS)
                    figure.text(0.015, 0, beneath, va="top", color="0.3")
                shown[name] = figure, (heading, bare, notes, svg(figure))
        for name, pdf in zip(shown, pdfs([figure for figure, _ in shown.values()]), strict=True):
            drawings[name] = Drawing(*shown[name][1], pdf)
    return drawings


def _add_legend(figure: Figure) -> None:
    """Puts the legend above, with room for each of its lines."""
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    if entries := {label: handle for of_axes in pairs for handle, label in of_axes}:
        columns = max(1, _CHARACTERS // (max(map(len, entries)) + 8))
        figure.legend(entries.values(), entries, loc="outside upper left", ncols=columns)
        rows = math.ceil(sum(1 + label.count("\n") for label in entries) / columns)
        figure.set(figheight=figure.get_figheight() + _TEXT_LINE * rows)


def _by_epsilon(figure: Figure, labels: Labels) -> str | None:
    """Draws score against epsilon, with each line's score without privacy dashed above it."""

    def points(line: Line) -> dict[float, SeedGroup]:
        return {b.epsilon: group for b, group in line.cells.items() if 0 < b.epsilon < math.inf}

    lines = labels.lines()
    if not any(len(points(line)) > 1 for line in lines):
        return None
    drawn, notes = _styled([line for line in lines if points(line)])
    axes = _plot_scores(figure, [(points(line), look) for line, look in drawn], "Epsilon")
    plain = [group for group in labels.groups if not group.guarantee.overall.private]
    own = [(g, look) for line, look in drawn for g in line.cells.values() if g in plain]
    for group, look in own:
        axes.axhline(_scores([group])[0, 0], color=look["color"], linestyle="--", linewidth=1)
    if own:
        axes.plot([], [], "--", color="0.3", linewidth=1, label="Without privacy")
    elif plain:
        best = _scores(plain)[0].max()
        axes.axhline(best, color="0.3", linestyle="--", label="The best without privacy")
    _keep_within_percent(axes)
    return notes


def _by_cohort(figure: Figure, labels: Labels) -> str | None:
    if "cohort_size" not in labels.keys:
        return None
    keys, lines = [key for key in labels.keys if key != "cohort_size"], []
    for alike in labels.by_values(labels.varying(besides=["cohort_size"])):
        cells = {s["cohort_size"]: group for group in alike for s in group.guarantee.stages[-1:]}
        if cells := dict(sorted(cells.items())):
            # One noise multiplier can lead to several epsilons.
            budgets = dict.fromkeys(budget(g).text + labels.mark(g) for g in cells.values())
            lines.append(Line(labels.name(alike, keys), f", {', '.join(budgets)}", cells))
    if not any(len(line.cells) > 1 for line in lines):
        return None
    drawn, notes = _styled(lines)
    shown = [(line.cells, look) for line, look in drawn]
    _keep_within_percent(_plot_scores(figure, shown, "Cohort size"))
    return notes


def _progress(figure: Figure, labels: Labels, by_bytes: bool) -> str | None:
    """Draws the validation scores during training, in a panel for each epsilon."""
    if len(labels.groups) < 2:
        return None
    drawn, notes = _styled(labels.lines())
    curves = [(b, g.progress(), look) for line, look in drawn for b, g in line.cells.items()]
    if not any(len(curve) > 1 for _, curve, _ in curves):
        return None
    panels = grouped(sorted(curves, key=lambda curve: curve[0]), lambda curve: curve[0])
    if len(panels) > _MAX_PANELS:
        notes += f"{_MAX_PANELS} of {len(panels):,} epsilons are shown. "
        panels = [panels[round(i)] for i in np.linspace(0, len(panels) - 1, _MAX_PANELS)]
    column = figure.subplots(len(panels), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, panel in zip(column, panels, strict=True):
        axes.set_title(panel[0][0].text)
        for _, curve, look in panel:
            rounds, sent, score = np.reshape(curve, (-1, 3)).T
            x = np.where(sent > 0, sent, np.nan) if by_bytes else rounds
            axes.plot(x, 100 * score, markevery=[-1] if curve else [], **look)
    if by_bytes:
        axes.set(xscale="log", xlabel="Uploaded so far by all users")
        low, high = axes.get_xlim()
        steps = (1,) if high > 100 * low else (1, 2, 5) if high > 5 * low else range(1, 10)
        ticks = [step * 10**power for power in range(19) for step in steps]
        plain_log_ticks(axes, [t for t in ticks if low <= t <= high] or [low], EngFormatter("B"))
    else:
        axes.set(xlabel="Round", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    column[(len(panels) - 1) // 2].set_ylabel(score_name(labels.groups, "val"))
    figure.set(figheight=max(2.7, 0.5 + 1.6 * len(panels)))
    return f"{notes}These are means over seeds, and are outside the guarantee."


def _by_model(figure: Figure, labels: Labels) -> str | None:
    """Draws a bar for each level of privacy, under each method's name."""

    def bar(text: str, group: SeedGroup) -> _Bar:
        score = group.score() or Estimate(0, None)
        colour = _COLOURS[0] if group.guarantee.overall.private else _GREY
        # An interval of few seeds can be wider than the scale, so it is written, not drawn.
        return _Bar(text, 100 * score.mean, score.percent() + (" *" if group.best else ""), colour)

    if not 1 < len(labels.groups) <= _MAX_BARS:  # The tables have them all.
        return None
    clusters = [
        (_wrapped(line.name, line.mark, 36), [bar(b.text, g) for b, g in line.cells.items()])
        for line in labels.lines()
    ]
    axes, longest = _plot_bars(figure, clusters), max(1.0, _scores(labels.groups)[0].max())
    axes.set(xlabel=score_name(labels.groups), xlim=(0, 1.5 * longest))
    axes.set_xticks([tick for tick in axes.get_xticks() if tick <= min(100, 1.5 * longest)])
    return f"* marks {CHOICE}." if any(group.best for group in labels.groups) else ""


def _communication(figure: Figure, labels: Labels) -> str:
    """Draws what a user sends under each method. What is sent once counts only in the total."""
    clusters, text = [], EngFormatter("B", places=1)
    for line in labels.lines()[:_MAX_BARS]:
        each, total = line.sent("a_round"), line.sent("total_upload_bytes")
        bars = [_Bar("a round", each, text(each)), _Bar("in all", total, text(total), _GREY)]
        clusters.append((_wrapped(line.name, width=40), bars))
    axes = _plot_bars(figure, clusters)
    axes.set(xlim=(0, 1.3 * axes.get_xlim()[1]), xticks=[], xlabel="Sent by a user")
    return ""


def _plot_bars(figure: Figure, clusters: Sequence[tuple[str, Sequence[_Bar]]]) -> Axes:
    """Draws each cluster's bars under its heading."""
    axes, ticks, place = figure.add_subplot(), {}, 0.0
    offset: Json = {"xytext": (4, 0), "textcoords": "offset points", "in_layout": False}
    for heading, bars in clusters:
        place += 0.8 * heading.count("\n")
        at = (0, place + 0.3)
        axes.annotate(heading, at, xycoords=axes.get_yaxis_transform(), weight="bold", **offset)
        for bar in bars:
            place += 1
            axes.barh(place, bar.length, 0.75, color=bar.colour)
            axes.annotate(bar.text, (bar.length, place), va="center", **offset)
            ticks[place] = bar.label
        place += 1.5
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_ylim(place - 0.7, -0.6)
    axes.grid(visible=False)
    figure.set(figheight=0.6 + 0.21 * place)
    return axes


def _styled(lines: Sequence[Line]) -> tuple[list[tuple[Line, Json]], str]:
    """Gives lines a colour, a marker and a label. Of too many it keeps the highest, with a note."""
    heights = [_scores(line.cells.values())[0].max() for line in lines]
    kept = [lines[i] for i in sorted(np.argsort(heights)[::-1][: len(_COLOURS)])]
    styled = [
        (line, {"color": colour, "marker": marker, "label": _wrapped(line.name, line.mark)})
        for line, colour, marker in zip(kept, _COLOURS, _MARKERS, strict=False)
    ]
    note = f"The highest {len(kept)} of {len(lines):,} lines are shown. "
    return styled, note if len(kept) < len(lines) else ""


def _plot_scores(
    figure: Figure, lines: Sequence[tuple[dict[float, SeedGroup], Json]], xlabel: str
) -> Axes:
    """Draws each line's scores with their intervals, over a logarithmic axis."""
    groups = [group for points, _ in lines for group in points.values()]
    axes = figure.add_subplot(xscale="log", xlabel=xlabel, ylabel=score_name(groups))
    for points, look in lines:
        axes.errorbar(list(points), *_scores(points.values()), capsize=3, **look)
    plain_log_ticks(axes, sorted({x for points, _ in lines for x in points}))
    return axes


def _keep_within_percent(axes: Axes) -> None:
    """Limits the y axis, since an interval from two seeds can reach past any possible score."""
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, -1), min(high, 101))


def plain_log_ticks(
    axes: Axes, places: Sequence[float], text: Callable[[float], str] = "{:,.10g}".format
) -> None:
    """Labels the x axis with plain numbers, since Matplotlib's log labels need TeX parsing."""
    low, high = np.log(axes.get_xlim())
    room = 0.8 * _CHARACTERS * axes.figure.bbox.width / axes.figure.dpi / _WIDTH / (high - low)
    kept = list(places[:1])
    for place in places[1:]:
        if room * math.log(place / kept[-1]) > len(text(place) + text(kept[-1])) / 2 + 1:
            kept.append(place)  # Any closer, and labels would overlap.
    axes.set_xticks(kept, list(map(text, kept)))
    axes.set_xticks([], minor=True)


def _wrapped(name: str, mark: str = "", width: int = _CHARACTERS - 12) -> str:
    """Wraps a name to at most three lines, and then adds a mark, which is never cut."""
    label = textwrap.fill(textwrap.fill(name, width, max_lines=3, placeholder=" ...") + mark, width)
    return f" {label}" if label.startswith("_") else label  # Or the legend would leave it out.


def _scores(groups: Iterable[SeedGroup]) -> np.ndarray:
    """Returns the means and the half-widths of their intervals in %, with shape [2, groups]."""
    scores = filter(None, (group.score() for group in groups))
    return 100 * np.array([(mean, np.nan if ci is None else ci) for mean, ci in scores]).T


@contextlib.contextmanager
def style() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rc("axes", grid=True, axisbelow=True, titlelocation="left", titlesize=10)
        matplotlib.rc("axes.spines", right=False, top=False)
        matplotlib.rc("font", size=9)
        matplotlib.rc("grid", color="#e8e8e8")
        matplotlib.rc("legend", frameon=False, columnspacing=1.2)
        matplotlib.rc("lines", markersize=5)
        matplotlib.rc("pdf", fonttype=42)  # Many publishers refuse the default, Type 3.
        matplotlib.rc("svg", fonttype="none", hashsalt="fedjax_dp")
        matplotlib.rc("text", parse_math=False)  # Labels hold users' text.
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        yield


def svg(figure: Figure) -> str:
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    return "<svg" + _saved(figure, "svg", metadata).decode().partition("<svg")[2]


def pdfs(figures: Sequence[Figure]) -> list[bytes]:
    """Saves figures that `svg` has laid out, without a date, so that each is the same each time."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        _use_small_fonts([text for figure in figures for text in figure.findobj(Text)], folder)
        return [_saved(figure, "pdf", {"CreationDate": None}) for figure in figures]


def _saved(figure: Figure, kind: str, metadata: Json) -> bytes:
    """Saves a figure with room for its notes, and keeps its layout from then on."""
    lines = sum(len(text.get_text().splitlines()) for text in figure.texts)
    box = Bbox.from_extents(0, -_TEXT_LINE * lines, *figure.get_size_inches()) if lines else None
    figure.savefig(out := io.BytesIO(), format=kind, metadata=metadata, bbox_inches=box)
    figure.set_layout_engine(None)
    return out.getvalue()


def _use_small_fonts(texts: Sequence[Text], folder: str) -> None:
    """Cuts each font down to these texts' letters, where they need none of its shaping rules.

    Matplotlib goes through a font's thousands of glyphs and rules for each PDF that embeds it.
    """
    by_font = collections.defaultdict(list)
    for text in texts:
        path = font_manager.findfont(text.get_fontproperties())
        if "DejaVu" in path and _UNSHAPED.fullmatch(text.get_text()):  # Another may lack letters.
            by_font[path].append(text)
    options = subset.Options(glyph_names=True, legacy_kern=True, name_IDs=["*"])
    options.drop_tables += ["GDEF", "GPOS", "GSUB", "MATH", "FFTM"]
    for index, (path, alike) in enumerate(by_font.items()):
        subsetter, small = subset.Subsetter(options), f"{folder}/{index}.ttf"
        subsetter.populate(text="".join(text.get_text() for text in alike))
        with subset.load_font(path, options) as font:
            subsetter.subset(font)
            font.save(small)
        for text in alike:
            text.get_fontproperties().set_file(small)
