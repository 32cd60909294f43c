"""Prints results as text. Each function here takes the result of the public one of its name."""

import datetime
import math
import textwrap

from fedjax_dp.aliases import Json
from fedjax_dp.data.reading import sentences
from fedjax_dp.guarantee import Guarantee

_WIDTH = 120


def train(summary: Json) -> None:
    for split in ("val", "test"):
        if split in summary:
            _paragraph(f"{split}: {_scores(summary[split])}")
            _print_breakdown(summary["breakdown"].get(split))
    if tuned := summary.get("personalized"):
        change = f"from {tuned['before']:.4g} to {tuned['after']:.4g}"
        print(f"personalised: the mean score of {tuned['users']:,} users goes {change}")
    claim = Guarantee.from_json(summary["privacy"])
    if summary["kept_round"] < claim.rounds:
        print(f"kept: round {summary['kept_round']:,} of {claim.rounds:,}")
    _print_guarantee(claim)
    if claim.private:
        print(f"  fit for release: {'yes' if claim.fit_for_release else 'no'}")
    if len(claim.stages) > 1:
        _paragraph("  shares: " + ", ".join(f"{s['name']} {s['share']:.0%}" for s in claim.stages))
    if layer := summary.get("method", {}).get("layer"):
        print(f"layer: {layer}")
    sent = summary["communication"]
    a_round, total = sent.get("stages", [sent])[-1]["upload_bytes"], sent["total_upload_bytes"]
    print(f"sent by a user: {a_round:,} B in a round of training, and {total:,} B in all")
    print(f"throughput: {summary['throughput']['clients_per_second']:,.1f} users per second")


def dry_run(estimate: Json) -> None:
    _print_guarantee(claim := Guarantee.from_json(estimate["privacy"]))
    for stage in claim.stages:
        cohorts = f"{stage['sampling']} cohorts of {stage['cohort_size']:,}"
        print(f"  {stage['name']}: {stage['rounds']:,} rounds, {cohorts}")
    print(f"estimated from {estimate['rounds_timed']} rounds, without evaluation:")
    for part, seconds in estimate["seconds"].items():
        print(f"  {part.replace('_', ' ')}: {datetime.timedelta(seconds=round(seconds))}")
    print(f"  peak memory: {estimate['peak_memory_bytes'] / 1e9:.2f} GB")


def grid(axes: Json) -> None:
    for key, values in axes.items():
        print(f"{key}: {', '.join(map(str, values))}")


def forecast(result: Json) -> None:
    from fedjax_dp.sweeps.forecast import answer, table  # Here, so that --help loads no JAX.

    print(table(result).text(), end="\n\n")
    for sentence in answer(result):
        _paragraph(sentence)


def report(records: list[Json]) -> None:
    from fedjax_dp.reporting.pages import as_text  # Here, so that --help loads no SciPy.

    if records:
        print(as_text(records))


sweep = report


def audit(result: Json) -> None:
    _paragraph(f"claimed: {Guarantee.from_json(result['privacy']).one_line}")
    _paragraph(
        f"found: epsilon is at least {result['epsilon_lower_bound']:.2f}, with "
        f"{result['confidence']:.0%} confidence ({result['canaries']:,} canaries, "
        f"{result['controls']:,} controls; it could show {result['highest_detectable']:.2f})"
    )
    passed = "The canaries found no violation, but the sensitivity was NOT measured."
    if result["neighbours"]:
        passed = "No violation was found."
        worst = max(result["neighbours"], key=lambda m: (math.isnan(m["ratio"]), m["ratio"]))
        _paragraph(
            f"sensitivity: one user moved a round's sum by at most {worst['ratio']:.4f} x the "
            f"clip bound ({len(result['neighbours'])} trials; the most to {worst['change']})"
        )
    print("THE CLAIM IS VIOLATED." if result["violation"] else passed)


def statement(content: Json) -> None:
    for reason in content["unfit"]:
        _paragraph(f"NOT FIT FOR RELEASE: {reason}")
    run, total = (Guarantee.from_row(content[key]) for key in ("run", "total"))
    print(f"this run: {run.brief(run)}")
    _paragraph(f"total: {total.brief(run)}. {content['total']['covers']}")
    if run.private:
        _paragraph(run.legend)
    _paragraph(f"audit: {content['audit']['verdict']}")
    for line in content["caveats"]:
        _paragraph(f"caveat: {line}")


def describe_data(data: Json) -> None:
    print("\n  ".join(sentences(data["reading"])))
    kind = "multi-label" if data["multi_label"] else "one label each"
    print(f"{data['input']}, {data['num_classes']:,} classes, {kind}")
    for split in (name for name in ("train", "val", "test") if name in data):
        part = data[split]
        owners = f"{part['clients']:,} users" if part["clients"] else "no user ids"
        print(f"{split}: {part['examples']:,} examples, {owners}")
        if sizes := part.get("examples_per_client"):
            print("  examples per user: " + ", ".join(f"{k} {v:.6g}" for k, v in sizes.items()))
        counts = sorted(zip(part["class_counts"], data["class_names"], strict=True))
        print(
            f"  examples per class: min {counts[0][0]:,} ({counts[0][1]!r}), "
            f"median {counts[len(counts) // 2][0]:,}, max {counts[-1][0]:,} ({counts[-1][1]!r})"
        )


def predict(results: list[Json]) -> None:
    for result in results:
        cells = [str(result["input"])]
        for label in result["labels" if "labels" in result else "probabilities"]:
            cells += [label, f"{result['probabilities'][label]:.4f}"]
        print("\t".join(cell if cell.isprintable() else repr(cell) for cell in cells))


def evaluate(scores: Json) -> None:
    scored, breakdown = scores.pop("scored"), scores.pop("breakdown")
    _paragraph(f"{scores.pop('split')}, {scores.pop('examples'):,} examples: {_scores(scores)}")
    print(f"  scored: {scored}")
    _print_breakdown(breakdown)


def export(exported: Json) -> None:
    print("\n".join(exported["files"]))


def plan_privacy(answer: Json) -> None:
    claim = Guarantee.from_json(answer)
    if releases := answer.get("releases"):
        print(f"total of {releases:,} runs: {Guarantee.from_row(answer['total']).brief(claim)}")
        print("  That holds only for runs with this privacy.declared_population, this sampling,")
        print("  these rounds and this delta, that share no seed or secret (as a sweep's members")
        print("  do). For `whitened` heads, plan with --sampling=full.")
        print("Each run has:")
    _print_guarantee(claim)
    if claim.label == "formal" and not claim.public_population and not releases:
        print(f"  That is for privacy.declared_population={claim.population}. Without it, a run")
        print("  also pays for a noisy count of its users, as `train --dry_run` shows.")
    if noise := claim.noise_on_mean:
        print(f"noise on each coordinate of a round's mean update: {noise:.3g} x the clip bound")
        print("  Adaptive clipping adds up to 16%.")
    if needed := answer.get("needed"):
        cohort, population = needed["cohort_size"], needed["population"]
        print(f"to bring it to {needed['noise_on_mean']:g} at this epsilon:")
        print("  with this population: " + (f"cohorts of {cohort:,}" if cohort else "not possible"))
        cohort = needed["cohort_size_at_that_population"]
        larger = f"{population:,} users, in cohorts of {cohort:,}" if population else "not possible"
        print(f"  at this sampling rate: {larger}")


def _scores(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if value is not None)


def _print_breakdown(breakdown: Json | None) -> None:
    if not breakdown:
        return
    classes = breakdown["classes"].items()
    worst = sorted((about["score"], name) for name, about in classes if about["examples"])[:3]
    parts = ["worst classes " + ", ".join(f"{name!r} {score:.3g}" for score, name in worst)]
    if users := breakdown.get("users"):
        levels = ", ".join(f"{key} {users[key]:.3g}" for key in ("worst", "p10", "median", "p90"))
        parts.append(f"of {users['count']:,} users {levels}")
    _paragraph(f"  outside the guarantee: {'; '.join(parts)}")
    if roc := breakdown.get("roc"):
        name = min(reversed(roc), key=lambda name: breakdown["classes"][name]["examples"])
        found = " and ".join(f"{roc[name][f'sensitivity_at_{s}']:.3g} at {s}%" for s in (90, 95))
        _paragraph(f"  sensitivity to {name!r}: {found} specificity")


def _print_guarantee(claim: Guarantee) -> None:
    _paragraph(f"privacy: {claim.with_noise(claim)}")
    if claim.executed:
        print(f"  as executed: {claim.executed.with_noise(claim)}")
    for text in (claim.legend, " ".join(claim.scope_sentences()), *claim.caveats):
        if text:
            _paragraph(f"  {text}")


def _paragraph(text: str) -> None:
    print(textwrap.fill(text, _WIDTH, subsequent_indent="    ", break_on_hyphens=False))
