"""Time and peak memory of every command, at a usual size and at ten times that.

    python benchmarks/commands.py [ROW ...] [--scales 1 10]

Settings are the defaults, the data is synthetic, and the caches are empty unless a row says
"again". Each figure is from a process of its own, which has imported the package beforehand. The
row `startup` measures those imports. It needs Linux, and the `blt` and `export` extras.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measuring import flags, peak_megabytes
from PIL import Image

import fedjax_dp
from fedjax_dp import cli

LIBRARIES = """
import dp_accounting, flax.linen, h5py, jax, jinja2, matplotlib.figure, ml_collections, optax
import orbax.checkpoint, pyarrow.parquet
"""
PRELOADED = ["fedjax_dp.sweeps.forecast", "fedjax_dp.tools.audit", "orbax.checkpoint"]
Call = Callable[[], object]


class Row(NamedTuple):
    """`prepare(size)` writes the inputs into the working folder, and returns what is timed."""

    text: str
    size: int
    prepare: Callable[[int], Call]
    again: bool = False


# The inputs. Rows share them, and the runs that are trained on them.


@functools.cache
def features(
    users: int = 1000,
    width: int = 64,
    classes: int = 10,
    tested: int = 2000,
    silos: int = 0,
    multi_label: bool = False,
) -> str:
    """Writes an .npz of Gaussian classes, whose users have 10 examples on average."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((classes, width), np.float32)
    arrays: dict[str, Any] = {}
    for split, rows in (("train", 10 * users), ("test", tested)):
        y = rng.permutation(rows) % classes
        arrays[f"{split}_x"] = centres[y] + 3 * rng.standard_normal((rows, width), np.float32)
        arrays[f"{split}_y"] = y
        if multi_label:
            arrays[f"{split}_y"] = rng.random((rows, classes), np.float32) < 3 / classes
    arrays["train_client"] = rng.integers(users, size=10 * users)
    if silos:
        arrays["train_site"] = arrays["train_client"] % silos
        arrays["test_site"] = rng.integers(silos, size=tested)
    np.savez(path := f"{users}_{width}_{classes}_{tested}_{silos}_{multi_label}.npz", **arrays)
    return path


@functools.cache
def image_files(count: int, table: bool = False) -> str:
    """Writes 8 px images as USER/CLASS/file. A `table` names them by their stems."""
    root = Path(f"images_{count}_{table}")
    for i in range(count):
        path = root / f"u{i // 20}/c{i % 4}/IM{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (i % 256, i // 256 % 256, i // 256**2)).save(path)
    if table:
        rows = (f"IM{i},c{i % 4},u{i // 20}\n" for i in range(count))
        (root / "all.csv").write_text("scan,label,user\n" + "".join(rows))
    return str(root)


def config(data: str, changes: dict[str, Any] | None = None) -> list[str]:
    return flags({"data.path": data, "model.backbone": "none"} | (changes or {}))


def new_folder() -> str:
    return tempfile.mkdtemp(dir=".")


@functools.cache
def trained(data: str) -> str:
    measure(command("train", *config(data, {"rounds": 5}), "--workdir", folder := new_folder()))
    return folder


def sweep(members: int) -> Call:
    rates = ",".join(f"{rate:.3g}" for rate in np.geomspace(0.003, 0.3, members // 2))
    grid = "--grid", "privacy.epsilon=2,8", f"server.learning_rate={rates}"
    settings = config(features(), {"data.val_clients": 100})
    return command("sweep", *settings, *grid, f"--workdir=sweep_{members}")


def swept(members: int) -> Path:
    if not (folder := Path(f"sweep_{members}")).exists():
        measure(sweep(members))
    return folder


# What is timed.


def command(*arguments: object) -> Call:
    return functools.partial(_main, list(map(str, arguments)))


def _main(arguments: list[str]) -> None:
    if status := cli.main(arguments):
        raise RuntimeError(f"fedjax-dp {' '.join(arguments)} ended with status {status}.")


def on_data(name: str, data: str, *more: str, **changes: Any) -> Call:
    return command(name, *config(data, changes), *more, "--workdir", new_folder())


def predict(classes: int, *more: str) -> Call:
    np.save("inputs.npy", np.random.default_rng(0).standard_normal((10_000, 64), np.float32))
    return command("predict", trained(features(2000, classes=classes)), "inputs.npy", *more)


def evaluate(tested: int) -> Call:
    model = trained(features(classes=163, multi_label=True))
    return command("evaluate", model, features(classes=163, tested=tested, multi_label=True))


def export(classes: int) -> Call:
    model = trained(features(2000, classes=classes))
    return command("export", model, "--format=onnx", "--out", new_folder())


def statement(members: int) -> Call:
    first = next(swept(members).glob("*/run.json")).parent
    return command("statement", first, "--spent", swept(members), "--out", new_folder())


def privacy(rounds: int, *more: str) -> Call:
    sizes = "--population=10000", "--cohort_size=100", f"--rounds={rounds}"
    return command("privacy", *sizes, "--epsilon=8", *more)


def _simulate(data: str) -> None:
    import optax

    def loss(params: Any, examples: Any, key: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(examples[0] @ params, examples[1])

    arrays = np.load(data)
    examples = arrays["train_x"], arrays["train_y"]
    simulation = fedjax_dp.dp_fedavg(loss, examples, arrays["train_client"])
    state = simulation.init(np.zeros((64, 10), np.float32))
    for _ in range(100):
        state, _ = simulation.round(state)
    simulation.guarantee(state)


ROWS = {
    "folders": Row("`data`, {:,} files", 2000, lambda n: command("data", *config(image_files(n)))),
    "table": Row(
        "`data`, {:,} files and a table",
        2000,
        lambda n: command("data", *config(image_files(n, table=True))),
    ),
    "cached": Row(
        "`data` again, {:,} files and a table",
        2000,
        lambda n: command("data", *config(image_files(n, table=True))),
        again=True,
    ),
    "users": Row("`train`, {:,} users", 5000, lambda n: on_data("train", features(n))),
    "rounds": Row("`train`, {:,} rounds", 500, lambda n: on_data("train", features(), rounds=n)),
    "silos": Row(
        "`train`, {:,} silos of 100 test rows",
        1000,
        lambda n: on_data(
            "train", features(2 * n, 4, tested=100 * n, silos=n), "--config.data.silo_column=site"
        ),
    ),
    "whitened": Row(
        "`train`, `whitened` on {:,} features",
        200,
        lambda n: on_data("train", features(width=n), algorithm="whitened"),
    ),
    "dp_fedavg": Row(
        "`dp_fedavg`, {:,} users", 5000, lambda n: functools.partial(_simulate, features(n))
    ),
    "dry_run": Row(
        "`train --dry_run`, {:,} users",
        1000,
        lambda n: on_data("train", features(n), "--dry_run"),
    ),
    "sweep": Row("`sweep`, {:,} members", 4, sweep),
    "report": Row(
        "`report`, {:,} runs", 4, lambda n: command("report", swept(n), "--out", new_folder())
    ),
    "statement": Row("`statement`, {:,} runs", 4, statement),
    "forecast": Row(
        "`forecast`, {:,} users",
        1000,
        lambda n: on_data("forecast", features(n), f"--populations={2 * n},{5 * n}"),
    ),
    "audit": Row("`audit`, {:,} users", 1000, lambda n: on_data("audit", features(n))),
    "predict": Row("`predict`, 10,000 rows of {:,} classes", 163, predict),
    "top": Row(
        "`predict --json --top=5`, {:,} classes", 163, lambda n: predict(n, "--json", "--top=5")
    ),
    "evaluate": Row("`evaluate`, {:,} rows of 163 labels", 10_000, evaluate),
    "export": Row("`export`, {:,} classes", 163, export),
    "privacy": Row("`privacy`, {:,} rounds", 500, privacy),
    "releases": Row("`privacy`, {:,} releases", 12, lambda n: privacy(100, f"--releases={n}")),
    "blt": Row(
        "`privacy`, {:,} rounds of BLT",
        500,
        lambda n: privacy(n, "--sampling=min_separation", "--noise=blt"),
    ),
}


# Measuring.


def measure(call: Call, cache: str = "") -> tuple[float, float, float]:
    """Returns the seconds, CPU seconds and peak megabytes of a call in a new process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_timed, call, str(Path(cache or new_folder()).resolve())).result()


def _timed(call: Call, cache: str) -> tuple[float, float, float]:
    os.environ["FEDJAX_DP_CACHE"] = cache
    with Path("output.txt").open("w") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        call()
    except RuntimeError as error:
        raise RuntimeError(f"{error}\n{Path('output.txt').read_text()}") from None
    return time.perf_counter() - wall, time.process_time() - cpu, peak_megabytes()


def startup() -> str:
    """Compares a tiny run with warm caches to importing its libraries, by the median of three."""

    def cpu_seconds(*arguments: str) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])

    os.environ["FEDJAX_DP_CACHE"] = str(Path(new_folder()).resolve())
    settings = config(features(60, 8, 3, 60), {"rounds": 20, "cohort_size": 20})
    train = "-m", "fedjax_dp", "train", *settings, "--workdir"
    cpu_seconds(*train, new_folder())
    pairs = [(cpu_seconds(*train, new_folder()), cpu_seconds("-c", LIBRARIES)) for _ in range(3)]
    run, importing = map(statistics.median, zip(*pairs, strict=True))
    return (
        f"A tiny run takes {run:.1f} CPU seconds, and importing its libraries {importing:.1f}: "
        f"{run / importing:.2f} times as much."
    )


def main() -> None:
    names = [*ROWS, "startup"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(names)}; default: all but blt")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    options = parser.parse_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"unknown rows: {', '.join(unknown)}")
    chosen = options.rows or set(names) - {"blt"}  # That alone takes a minute.
    scales = " / ".join(f"{scale}x" for scale in options.scales)
    print(f"| Command, at 1x | Seconds, {scales} | CPU seconds | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for row in (ROWS[name] for name in ROWS if name in chosen):
            figures = []
            for scale in options.scales:
                call, cache = row.prepare(scale * row.size), new_folder()
                if row.again:
                    measure(call, cache)
                figures.append(measure(call, cache))
            columns = zip(zip(*figures, strict=True), (".1f", ".1f", ",.0f"), strict=True)
            cells = (" / ".join(format(x, style) for x in column) for column, style in columns)
            print(f"| {row.text.format(row.size)} | {' | '.join(cells)} |", flush=True)
        if "startup" in chosen:
            print(f"\n{startup()}")


if __name__ == "__main__":
    main()
