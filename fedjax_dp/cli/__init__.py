"""The `fedjax-dp` command: it parses arguments, calls a public function and prints the result."""

import contextlib
import gc
import io
import os
import sys
import warnings
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import fedjax_dp
from fedjax_dp.cli import printing
from fedjax_dp.config.schema import SETTINGS
from fedjax_dp.errors import InputError
from fedjax_dp.files import to_json, user_path

_PREFIX = "--config."


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 1 if an audit finds a violation, 2 for bad input and else 0."""
    gc.set_threshold(50_000)  # Importing and tracing make many objects, and nearly all stay alive.
    # On a full disk, JAX would warn once for each program. The run needs no cache.
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        rest, overrides = _take_overrides(sys.argv[1:] if argv is None else argv)
        arguments = vars(_parser().parse_args(rest))
        if "config" in arguments:
            arguments["config"] = fedjax_dp.load_config(arguments["config"], overrides)
        elif overrides:
            raise InputError(f"This command takes no {_PREFIX}KEY flags. See its --help.")
        return _run(**arguments)
    except (InputError, OSError) as error:  # The latter: a full disk, or no permission.
        print(f"fedjax-dp: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _run(function: str, json: bool, dry_run: bool = False, **arguments: Any) -> int:
    """Calls the public function of that name, or its dry run, and prints what it returns."""
    if dry_run:
        function = "dry_run" if function == "train" else "grid"
    if function == "predict" and not json:  # The text shows only the labels' own probabilities.
        arguments["top"] = arguments["top"] or 1
    result = _call(function, arguments)
    if json:
        print(to_json(result, indent=2))
    else:
        getattr(printing, function)(result)
        if function in ("train", "sweep"):
            print(f"{'run' if function == 'train' else 'sweep'} folder: {arguments['workdir']}")
        elif function == "forecast":
            print(f"figure: {Path(arguments['workdir']) / 'forecast.svg'}")
        elif function == "statement":
            print(f"page: {Path(arguments['out']) / 'statement.html'}")
    return int(function == "audit" and result["violation"])


def _call(function: str, arguments: dict[str, Any]) -> Any:
    match function:
        case "train":
            if not arguments["workdir"]:
                raise InputError("train needs --workdir=DIR, or --dry_run.")
            with _native_output_to_stderr():
                return fedjax_dp.train(**arguments)
        case "dry_run":
            return fedjax_dp.dry_run(arguments["config"])
        case "grid":
            from fedjax_dp.sweeps.grid import checked_axes  # Here, so that --help loads no JAX.

            user_path(arguments["workdir"])  # A launcher checks here, before its wait in a queue.
            return checked_axes(arguments["config"], arguments["grid"])
        case "report":
            return fedjax_dp.report(*arguments["folders"], out=arguments["out"])
    return getattr(fedjax_dp, function)(**arguments)


@contextlib.contextmanager
def _native_output_to_stderr() -> Iterator[None]:
    """Keeps stdout for the result. Gloo, which connects processes on a CPU, writes to it."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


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


def _parser() -> ArgumentParser:
    purpose = "Simulate user-level differentially private federated fine-tuning."
    parser = ArgumentParser(prog="fedjax-dp", description=purpose)
    parser.add_argument("--version", action="version", version=fedjax_dp.__version__)
    parsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, text: str, keys: str | None = None, function: str = "") -> ArgumentParser:
        """Adds a command. If it takes a config, `keys` is the prefix of the keys that it uses."""
        command = parsers.add_parser(
            name, help=text, description=text, formatter_class=RawDescriptionHelpFormatter
        )
        command.set_defaults(function=function or name)
        if keys is not None:
            command.epilog = _key_help(keys)
            command.add_argument(
                "--config", required=True, help="a name such as quickstart, FILE.py or config.json"
            )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        return command

    train = add("train", "Train, or carry on an interrupted run.", keys="")
    train.add_argument("--workdir", help="the run folder")
    train.add_argument(
        "--dry_run", action="store_true", help="print the plan, time and memory; save nothing"
    )
    sweep = add("sweep", "Train a grid of runs, or carry on, and compare them.", keys="")
    sweep.add_argument("--workdir", required=True, help="the sweep folder")
    sweep.add_argument(
        "--grid", nargs="+", action="extend", default=[], metavar="KEY=V1,V2", help="what to vary"
    )
    no_wait = "exit when other processes have the last members"
    sweep.add_argument("--no_wait", action="store_false", dest="wait", help=no_wait)
    sweep.add_argument("--dry_run", action="store_true", help="check the grid; load no data")
    forecast = add("forecast", "Forecast the scores of larger populations.", keys="")
    forecast.add_argument("--workdir", required=True, help="the folder for its runs and figure")
    forecast.add_argument("--populations", required=True, metavar="N1,N2", help="numbers of users")
    forecast.add_argument("--epsilons", default="", metavar="E1,E2", help="by default the config's")
    forecast.add_argument("--target", help="the score to reach, as a fraction")
    forecast.add_argument("--seeds", default=3, help="the runs for each score; 3 by default")
    report = add("report", "Compare runs and sweeps in one page.")
    report.add_argument("folders", nargs="+", metavar="DIR", help="run folders and sweep folders")
    report.add_argument("--out", help="where to write; by default the one DIR, or else ./report")
    audit = add("audit", "Test a config's guarantee with canaries and neighbours.", keys="")
    audit.add_argument("--workdir", required=True, help="the folder for audit.json")
    statement = add("statement", "Write a page on a model's privacy that is safe to hand over.")
    statement.add_argument("run", help="a run folder, its model file, or a random search's folder")
    spent = "other runs, sweeps and searches on the same users, and audits"
    statement.add_argument(
        "--spent", nargs="+", action="extend", default=[], metavar="DIR", help=spent
    )
    statement.add_argument("--out", required=True, help="the folder to write to")
    add("data", "Convert and describe a config's data.", "data.", "describe_data")
    predict = add("predict", "Label new images with a trained model.")
    evaluate = add("evaluate", "Score a trained model on labelled data.")
    export = add("export", "Write a model for ONNX Runtime or PyTorch, or its recipe for Flower.")
    export.add_argument("--format", required=True, choices=("onnx", "torch", "flower"))
    export.add_argument("--out", required=True, help="the folder to write to")
    no_guarantee = "export a model that is not fit for release, as one that claims no privacy"
    export.add_argument("--no_guarantee", action="store_true", help=no_guarantee)
    int8 = "ONNX with 8-bit weights, at about a quarter of the size"
    export.add_argument("--int8", action="store_true", help=int8)
    for command in (predict, evaluate, export):
        command.add_argument("model", help="a run folder or its model.safetensors")
        command.add_argument("--weights", default="", help="the pretrained weights, if they moved")
        command.add_argument("--backbone", help="FILE.py:FUNCTION, for a backbone of your own")
    predict.add_argument("inputs", nargs="+", help="image files, folders of them, or a .npy array")
    predict.add_argument("--top", metavar="K", help="keep only the K likeliest classes")
    evaluate.add_argument("data", help="anything that data.path takes")
    evaluate.add_argument("--split", default="", help="by default the test split, or the only one")
    columns = ("input_column", "label_column", "client_column", "silo_column", "split_column")
    values = ("label_separators", "split_values", "label_values")
    for name in (*columns, *values, "layout", "encoding"):
        evaluate.add_argument(f"--{name}", help=f"in place of the model's data.{name}")
    for command in (predict, evaluate):
        window = "in place of the model's data.window, for images of more than 8 bits"
        command.add_argument("--window", metavar="LOW,HIGH", help=window)
    privacy = add("privacy", "Find the noise for an epsilon, or the reverse.", None, "plan_privacy")
    privacy.add_argument("--population", required=True, help="the declared number of users")
    for name in ("cohort_size", "rounds"):
        privacy.add_argument(f"--{name}", required=True, help=SETTINGS[name].meaning)
    budget = privacy.add_mutually_exclusive_group(required=True)
    terms = ("delta", "sampling", "noise_cohort_size", "calibration", "noise")
    for name in ("epsilon", "noise_multiplier", *terms):
        group = budget if name in ("epsilon", "noise_multiplier") else privacy
        setting = SETTINGS[f"privacy.{name}"]
        text = f"{setting.meaning} ({setting.rule.text()})"
        group.add_argument(f"--{name}", default=SUPPRESS, help=text)
    paper_delta = SETTINGS["privacy.paper_delta"].meaning
    privacy.add_argument("--paper_delta", action="store_true", help=paper_delta)
    privacy.add_argument(
        "--target_noise", help="find the cohort or population with this noise on the mean update"
    )
    privacy.add_argument(
        "--releases", metavar="K", help="plan K such runs on the same users; --epsilon is the total"
    )
    return parser


def _key_help(prefix: str) -> str:
    lines = [f"settings, each as {_PREFIX}KEY=VALUE:"]
    for key, setting in SETTINGS.items():
        if key.startswith(prefix):
            lines += [f"  {key} ({setting.rule.text()})", f"      {setting.meaning}"]
    return "\n".join(lines)
