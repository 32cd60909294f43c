"""Synthetic data, and shortcuts that several test files use."""

import contextlib
import dataclasses
import http.server
import io
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from scipy import special

import fedjax_dp
from fedjax_dp.config.schema import ClientConfig, DataConfig, PrivacyConfig, ServerConfig
from fedjax_dp.data.dataset import Dataset, federate
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import packing
from fedjax_dp.engine import round as rounds
from fedjax_dp.engine.computation import Hyper
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.hardware import find
from fedjax_dp.engine.packing import Limits
from fedjax_dp.ingest.loading import load_store
from fedjax_dp.methods import fedopt
from fedjax_dp.privacy.calibration import make_plan
from fedjax_dp.privacy.plan import configured_stage
from fedjax_dp.run import build, settings
from fedjax_dp.run.model import workloads
from fedjax_dp.storage import rundir

ROOT = Path(__file__).parent.parent
XLA_FLAGS = os.environ["TEST_XLA_FLAGS"]  # For another process, with one device.
FUZZ_CASES = int(os.environ.get("FUZZ_CASES", 30))  # For each format.
# The stored runs' backbone draws its weights, whose last bits are those of a CPU.
with_stored_weights = pytest.mark.usefixtures("cpu_only")


def feature_arrays(users=60, width=8, classes=3, seed=0):
    """Gaussian blobs, four rows per user."""
    rng = np.random.default_rng(seed)
    centres = 2 * rng.normal(size=(classes, width))
    arrays = {"train_client": rng.permutation(4 * users) % users}
    for split, rows in (("train", 4 * users), ("test", 90)):
        y = np.arange(rows) % classes
        x = centres[y] + rng.normal(size=(rows, width))
        arrays |= {f"{split}_x": x.astype(np.float32), f"{split}_y": y}
    return arrays


def image_arrays(users=8, side=8, seed=0):
    """Noisy red, green and blue squares, two per user."""
    rng = np.random.default_rng(seed)
    arrays = {"train_client": np.arange(2 * users) // 2}
    for split, rows in (("train", 2 * users), ("test", 6)):
        y = np.arange(rows) % 3
        x = rng.integers(0, 90, (rows, side, side, 3)) + 150 * np.eye(3)[y, None, None]
        arrays |= {f"{split}_x": x.astype(np.uint8), f"{split}_y": y}
    return arrays


def named(arrays, names):
    """With names in place of the labels' numbers."""
    return {k: np.array(names)[v] if k.endswith("_y") else v for k, v in arrays.items()}


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def softmax_error(logits, y):
    """The gradient of each example's cross-entropy in its logits."""
    return special.softmax(logits, axis=1) - np.eye(logits.shape[1])[y]


def save_npz(path, arrays):
    np.savez(path, **arrays)
    return str(path)


def encoded(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def store_at(path, data=None, **settings):
    """`settings` are those of `data`, with "label" for "label_column" and so on."""
    keys = {role: f"{role}_column" for role in ("input", "label", "client", "split")}
    keys["separators"] = "label_separators"
    config = DataConfig(path=str(path), **{keys.get(k, k): v for k, v in settings.items()})
    return load_store(config, data)


def store_of(data, **settings):
    return store_at("", data, **settings)


def content(store):
    """Equal for two stores exactly when training on them is the same."""
    digests = {name: split.digest for name, split in store.splits.items()}
    return digests, store.labels.names, store.labels.multi_label


def dataset_at(path, **columns):
    return federate(store_at(path, **columns), DataConfig(partition="iid", num_clients=1))


def client_data(sizes, width=5, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    rows = int(np.sum(sizes))
    x = rng.normal(size=(rows, width)).astype(np.float32)
    y = rng.integers(classes, size=rows).astype(np.int32)
    return ClientData(x, y, rng.permutation(rows), np.cumsum([0, *sizes]), np.arange(len(sizes)))


def hardware(devices=1):
    return find(count=devices)


def head_workload(data, classes=3, whitens=False):
    return workloads.on_features(dataset_of(data, classes), data.x.shape[1], whitens)


def dataset_of(data, classes=3):
    return Dataset({"train": data}, list(map(str, range(classes))), data.y.ndim == 2, {})


def set_up(config):
    loaded = settings.checked_config(config)
    return build.set_up(loaded, build.load_data(loaded), hardware())


def job_of(setup, *changes):
    """With a member for each of `changes` to the config, or else one."""
    plan = build.make_plan(setup.config, setup.data, setup)
    members = [build.member_of(setup.config.changed(each), plan, "") for each in changes or [{}]]
    return build.make_job(setup, members, 0)


def plan_of(config):
    loaded = settings.checked_config(config)
    return build.make_plan(loaded, build.load_data(loaded))


def head_hyper(learning_rate=0.3, batch_size=4, **client):
    """For FedAvg."""
    client = ClientConfig(learning_rate, batch_size=batch_size, **client)
    return Hyper(client, ServerConfig("sgd", learning_rate=1.0))


def head_computation(data, hyper):
    return fedopt.computation(hyper.client, head_workload(data))


def stage_plan(population, rounds, cohort_size, share=1.0, name="a", **privacy):
    privacy = PrivacyConfig(**{"clip": 1.0, "clip_quantile": 0.0} | privacy)
    stage = configured_stage(name, rounds, cohort_size, population, privacy)
    return dataclasses.replace(stage, share=share)


def plan_for(data, rounds=1, cohort_size=None, z=None, **privacy):
    """Without privacy unless `z` is given, and with everyone unless `cohort_size` is."""
    budget = {"epsilon": np.inf, "delta": 1e-6, "noise_multiplier": z}
    stage = stage_plan(
        data.num_clients, rounds, cohort_size or data.num_clients, **budget, **privacy
    )
    return make_plan([stage], PrivacyConfig(**budget))


def stage_for(
    computation, data, plan, devices=1, lanes=4, cap=512, vector_length=0, kind=VmappedUsers
):
    executor = kind(computation, {}, hardware(devices), Limits(lanes, 64 * lanes), cap)
    layout = executor.lay_out(data, plan.stages[0].sampler.cohort_size)
    return rounds.Placement(executor, data, layout, vector_length)


def blocks_of(cohort, sizes, layout, devices):
    packed = packing.pack(cohort, sizes, layout, devices)
    return [(users, shape.slots) for shape, blocks in packed for users in blocks]


def only_vmapped(monkeypatch):
    """Has runs use the plain executor."""

    def make(config, computation, workload, hardware):
        limits, cap = workloads.training_limits(workload, hardware), config.client.max_examples
        return VmappedUsers(computation, workload.model.frozen, hardware, limits, cap)

    monkeypatch.setattr(build, "make_executor", make)


def member(plan, hyper=None, fingerprint=""):
    return rounds.Member(plan, [hyper or Hyper()] * len(plan.stages), fingerprint)


def run_steps(stages, members, params, seed=0):
    job = rounds.Job(stages, members, seed)
    results = rounds.run_rounds(job, rounds.initial_state(job, params), lambda done: True)
    return [each._replace(state=jax.device_get(each.state())) for each in results]


def flat(tree, member=None):
    leaves = jax.tree.leaves(tree)
    return np.concatenate([np.ravel(x if member is None else x[member]) for x in leaves])


def tensors(workdir):
    return safetensors.numpy.load_file(Path(workdir) / "model.safetensors")


def metrics(workdir):
    return [json.loads(line) for line in (Path(workdir) / "metrics.jsonl").read_text().splitlines()]


def results(workdir):
    """The files that two runs must share, byte for byte, to count as the same."""
    return [(Path(workdir) / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")]


def crash():
    raise KeyboardInterrupt


def interrupted(config, workdir, monkeypatch, after, how=crash):
    """Trains until `how()` is called as the row of round `after` is written."""
    add_metrics = rundir.RunDir.add_metrics

    def add_then_stop(self, row):
        add_metrics(self, row)
        if row["round"] == after:
            how()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rundir.RunDir, "add_metrics", add_then_stop)
        fedjax_dp.train(config, workdir)


def flags(config, name="custom"):
    return [f"--config={name}", *(f"--config.{key}={value}" for key, value in config.items())]


def launch(*arguments, **environment):
    """`fedjax-dp` in a fresh process with one device."""
    return subprocess.Popen(
        [sys.executable, "-m", "fedjax_dp", *map(str, arguments)],
        env=os.environ | {"XLA_FLAGS": XLA_FLAGS, "PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """Waits for a launched process, and returns its stdout and stderr."""
    out, err = process.communicate(timeout=900)
    assert process.returncode == status, err
    return out, err


def wait_for_rows(workdir, rows, process):
    path = workdir / "metrics.jsonl"
    while not path.exists() or path.read_bytes().count(b"\n") < rows:
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)


@contextlib.contextmanager
def serving(respond):
    """A loopback HTTP server. `respond(request)` returns (status, headers, body)."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def doc_example(name, folder):
    """Saves the docs' code block that starts with the comment `# name`."""
    text = (ROOT / "docs/extending.md").read_text()
    (folder / name).write_text(text.split(f"```python\n# {name}\n")[1].split("```")[0])
    return folder / name


def damaged(content, seed=0):
    """Copies that are cut, or have bytes changed, zeroed, left out or repeated."""
    rng = np.random.default_rng(seed)
    for kind in range(FUZZ_CASES):
        edge = int(rng.integers(min(len(content), 600)))  # Most structure lies at the two ends.
        start = rng.choice([edge, len(content) - 1 - edge, rng.integers(len(content))])
        end = min(len(content), start + int(rng.choice([1, 1, 4, 40])))
        part = [None, rng.bytes(end - start), bytes(end - start), b"", 2 * content[start:end]]
        part = [*part, b"\xff" * (end - start)][kind % 6]
        yield content[:start] + (b"" if part is None else part + content[end:])


def with_wrong_values(tree, seed=0):
    """Copies of a JSON value, each with one part replaced."""
    rng = np.random.default_rng(seed)
    wrong = [None, True, -1, 0.5, 10**30, "", "../x", [], [[]], [1, None], {}, {"a": 1}]

    def changed(node):
        if not isinstance(node, dict | list) or not node or rng.random() < 0.15:
            return wrong[rng.integers(len(wrong))]
        key = [*(node if isinstance(node, dict) else range(len(node)))][rng.integers(len(node))]
        copy = node.copy()
        copy[key] = changed(node[key])
        return copy

    return [changed(tree) for _ in range(FUZZ_CASES)]
