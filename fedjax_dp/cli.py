"""The `fedjax-dp` command: argument parsing and printing, nothing else."""

import argparse
import contextlib
import datetime
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import fedjax_dp
from fedjax_dp.errors import InputError
from fedjax_dp.files import to_json
from fedjax_dp.guarantee import one_line
from fedjax_dp.settings import SETTINGS

_PREFIX = "--config."


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        rest, overrides = _take_overrides(sys.argv[1:] if argv is None else argv)
        arguments = vars(_parser().parse_args(rest))
        command = arguments.pop("run")
        if "config" in arguments:
            arguments["config"] = fedjax_dp.load_config(arguments["config"], overrides)
        elif overrides:
            raise InputError(f"This command takes no {_PREFIX}KEY flags. See its --help.")
        return command(**arguments) or 0
    except (InputError, OSError) as error:  # The latter: a full disk, or no permission.
        print(f"fedjax-dp: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _take_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.KEY=VALUE` and `--config.KEY VALUE`. A bare flag means true."""
    pending, rest, overrides = list(argv), [], {}
    while pending:
        word = pending.pop(0)
        if not word.startswith(_PREFIX):
            rest.append(word)
            continue
        key, equals, value = word.removeprefix(_PREFIX).partition("=")
        if not equals:
            value = pending.pop(0) if pending and not pending[0].startswith("--") else "true"
        overrides[key] = value
    return rest, overrides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fedjax-dp",
        description="Simulate user-level differentially private federated fine-tuning.",
    )
    parser.add_argument("--version", action="version", version=fedjax_dp.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: Any, text: str, keys: str | None = None) -> argparse.ArgumentParser:
        """`keys` is the prefix of the config keys that the command uses, if it takes a config."""
        command = commands.add_parser(
            name,
            help=text,
            description=text,
            epilog=None if keys is None else _key_help(keys),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=run)
        if keys is not None:
            command.add_argument(
                "--config", required=True, help="a name such as quickstart, FILE.py or config.json"
            )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        return command

    train = add("train", _train, "Train, or carry on an interrupted run.", keys="")
    train.add_argument("--workdir", help="the run folder")
    train.add_argument(
        "--dry_run", action="store_true", help="print the plan, time and memory; save nothing"
    )
    sweep = add("sweep", _sweep, "Train a grid of runs, or carry on, and compare them.", keys="")
    sweep.add_argument("--workdir", required=True, help="the sweep folder")
    sweep.add_argument(
        "--grid", nargs="+", action="extend", default=[], metavar="KEY=V1,V2", help="what to vary"
    )
    sweep.add_argument(
        "--no_wait", action="store_true", help="exit when other processes have the last members"
    )
    sweep.add_argument("--dry_run", action="store_true", help="check the grid; load no data")
    report = add("report", _report, "Compare runs and sweeps in one page.")
    report.add_argument("folders", nargs="+", metavar="DIR", help="run folders and sweep folders")
    report.add_argument("--out", help="where to write; by default the one DIR, or else ./report")
    audit = add("audit", _audit, "Test a config's guarantee with canaries and neighbours.", keys="")
    audit.add_argument("--workdir", required=True, help="the folder for audit.json")
    add("data", _data, "Convert and describe a config's data.", keys="data.")
    predict = add("predict", _predict, "Label new images with a trained model.")
    evaluate = add("evaluate", _evaluate, "Score a trained model on labelled data.")
    for command in (predict, evaluate):
        command.add_argument("model", help="a run folder or its model.safetensors")
        command.add_argument("--weights", default="", help="the pretrained weights, if they moved")
        command.add_argument("--backbone", help="FILE.py:FUNCTION, for a backbone of your own")
    predict.add_argument("inputs", nargs="+", help="image files, folders of them, or a .npy array")
    evaluate.add_argument("data", help="anything that data.path takes")
    evaluate.add_argument("--split", default="", help="by default the test split, or the only one")
    for name in ("input_column", "label_column", "client_column", "label_separators"):
        setting = SETTINGS[f"data.{name}"]
        evaluate.add_argument(f"--{name}", default=setting.default, help=setting.meaning)
    privacy = add("privacy", _privacy, "Find the noise for an epsilon, or the reverse.")
    privacy.add_argument("--population", required=True, help="the number of training users")
    for name in ("cohort_size", "rounds"):
        privacy.add_argument(f"--{name}", required=True, help=SETTINGS[name].meaning)
    budget = privacy.add_mutually_exclusive_group(required=True)
    terms = ("delta", "sampling", "noise_cohort_size", "calibration", "noise")
    for name in ("epsilon", "noise_multiplier", *terms):
        group = budget if name in ("epsilon", "noise_multiplier") else privacy
        setting = SETTINGS[f"privacy.{name}"]
        text = f"{setting.meaning} ({setting.rule.text})"
        group.add_argument(f"--{name}", default=argparse.SUPPRESS, help=text)
    privacy.add_argument(
        "--target_noise", help="find the cohort or population with this noise on the mean update"
    )
    return parser


def _key_help(prefix: str) -> str:
    lines = [f"settings, each as {_PREFIX}KEY=VALUE:"]
    for key, setting in SETTINGS.items():
        if key.startswith(prefix):
            lines += [f"  {key} ({setting.rule.text})", f"      {setting.meaning}"]
    return "\n".join(lines)


def _train(config: Any, workdir: str | None, dry_run: bool, json: bool) -> None:
    if dry_run:
        _dry_run(config, json)
        return
    if not workdir:
        raise InputError("train needs --workdir=DIR, or --dry_run.")
    with _native_output_to_stderr():
        summary = fedjax_dp.train(config, workdir)
    if json:
        print(to_json(summary, indent=2))
        return
    for split in ("val", "test"):
        if split in summary:
            print(f"{split}: {_scores(summary[split])}")
    _print_guarantee(summary["privacy"])
    if len(stages := summary["privacy"]["stages"]) > 1:
        print("  shares: " + ", ".join(f"{s['name']} {s['share']:.0%}" for s in stages))
    sent = summary["communication"]
    print(f"most sent in a round: {sent['parameters']:,} parameters, {sent['upload_bytes']:,} B")
    print(f"sent by a user in all: {sent['total_upload_bytes']:,} B")
    print(f"throughput: {summary['throughput']['clients_per_second']:,.1f} users per second")
    print(f"run folder: {workdir}")


@contextlib.contextmanager
def _native_output_to_stderr() -> Iterator[None]:
    """Gloo, which connects processes on a CPU, announces itself on stdout."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _dry_run(config: Any, json: bool) -> None:
    found = fedjax_dp.dry_run(config)
    if json:
        print(to_json(found, indent=2))
        return
    _print_guarantee(found["privacy"])
    for stage in found["privacy"]["stages"]:
        cohorts = f"{stage['sampling']} cohorts of {stage['cohort_size']:,}"
        print(f"  {stage['name']}: {stage['rounds']:,} rounds, {cohorts}")
    print(f"estimated from {found['rounds_timed']} rounds, without evaluation:")
    for part, seconds in found["seconds"].items():
        print(f"  {part.replace('_', ' ')}: {datetime.timedelta(seconds=round(seconds))}")
    print(f"  peak memory: {found['peak_memory_bytes'] / 1e9:.2f} GB")


def _sweep(
    config: Any, workdir: str, grid: list[str], no_wait: bool, dry_run: bool, json: bool
) -> None:
    if dry_run:
        from fedjax_dp.sweeps.grid import (
            checked_axes,  # Here, so that --help loads no ml_collections.
        )

        axes = checked_axes(config, grid)
        lines = (f"{key}: {', '.join(map(str, values))}" for key, values in axes.items())
        print(to_json(axes, indent=2) if json else "\n".join(lines))
        return
    _print_results(fedjax_dp.sweep(config, workdir, grid, wait=not no_wait), json)
    if not json:
        print(f"sweep folder: {workdir}")


def _report(folders: list[str], out: str | None, json: bool) -> None:
    _print_results(fedjax_dp.report(*folders, out=out), json)


def _print_results(records: list[dict[str, Any]], json: bool) -> None:
    from fedjax_dp.reporting.study import overview  # Here, so that --help loads no SciPy.

    if json:
        print(to_json(records, indent=2))
    elif records:
        print(overview(records).text())


def _audit(config: Any, workdir: str, json: bool) -> int:
    found = fedjax_dp.audit(config, workdir)
    if json:
        print(to_json(found, indent=2))
    else:
        print(f"claimed: {one_line(found['privacy'])}")
        print(
            f"found: epsilon is at least {found['epsilon_lower_bound']:.2f}, with "
            f"{found['confidence']:.0%} confidence ({found['canaries']:,} canaries, "
            f"{found['controls']:,} controls; it could show {found['highest_detectable']:.2f})"
        )
        if found["neighbours"]:
            worst = max(found["neighbours"], key=lambda move: move["ratio"])
            print(
                f"sensitivity: one user moved a round's sum by at most {worst['ratio']:.4f} x the "
                f"clip bound ({len(found['neighbours'])} trials; the most to {worst['change']})"
            )
        else:
            print("sensitivity: not measured")
        print("THE CLAIM IS VIOLATED." if found["violation"] else "No violation was found.")
    return int(found["violation"])


def _data(config: Any, json: bool) -> None:
    found = fedjax_dp.describe_data(config)
    if json:
        print(to_json(found, indent=2))
        return
    kind = "multi-label" if found["multi_label"] else "one label each"
    print(f"{found['input']}, {found['num_classes']:,} classes, {kind}")
    for split in (name for name in ("train", "val", "test") if name in found):
        part = found[split]
        owners = f"{part['clients']:,} users" if part["clients"] else "no user ids"
        print(f"{split}: {part['examples']:,} examples, {owners}")
        if sizes := part.get("examples_per_client"):
            print("  examples per user: " + ", ".join(f"{k} {v:.6g}" for k, v in sizes.items()))
        counts = sorted(zip(part["class_counts"], found["class_names"], strict=True))
        print(
            f"  examples per class: min {counts[0][0]:,} ({counts[0][1]!r}), "
            f"median {counts[len(counts) // 2][0]:,}, max {counts[-1][0]:,} ({counts[-1][1]!r})"
        )


def _predict(json: bool, **arguments: Any) -> None:
    results = fedjax_dp.predict(**arguments)
    if json:
        print(to_json(results, indent=2))
        return
    for result in results:
        cells = [str(result["input"])]
        for label in result["labels"] if "labels" in result else [result["label"]]:
            cells += [label, f"{result['probabilities'][label]:.4f}"]
        print("\t".join(cell if cell.isprintable() else repr(cell) for cell in cells))


def _evaluate(json: bool, **arguments: Any) -> None:
    scores = fedjax_dp.evaluate(**arguments)
    if json:
        print(to_json(scores, indent=2))
    else:
        print(f"{scores.pop('split')}, {scores.pop('examples'):,} examples: {_scores(scores)}")


def _privacy(json: bool, **question: Any) -> None:
    answer = fedjax_dp.plan_privacy(**question)
    if json:
        print(to_json(answer, indent=2))
        return
    _print_guarantee(answer)
    if noise := answer["noise_on_mean"]:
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


def _print_guarantee(privacy: dict[str, Any]) -> None:
    print(f"privacy: {one_line(privacy)}\n  {privacy['statement']}")
    if "executed" in privacy:
        print(f"  as executed: {one_line(privacy['executed'])}")
