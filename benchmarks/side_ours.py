"""fedjax_dp's side of `speed.py`. It times the real `train` or `dp_fedavg`, with a secret seed."""

import functools
import json
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import safetensors.numpy
from measuring import report
from workloads import ALL_EXTRACTIONS, CHECK_RATE, WORKLOADS, Workload, settings

import fedjax_dp
from fedjax_dp import plugins
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import hardware
from fedjax_dp.engine.shuffling import shuffled
from fedjax_dp.models.backbone import flatten
from fedjax_dp.privacy import randomness
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run import build, resume
from fedjax_dp.run.journal import Journal
from fedjax_dp.run.model.network import load_network
from fedjax_dp.run.model.workloads import extractor
from fedjax_dp.run.settings import checked_config
from fedjax_dp.run.train import train_together
from fedjax_dp.storage import rundir

# One round without noise, whose cohort and order of examples can be told to pfl.
EXACT = {
    "seed": 0,
    "rounds": 1,
    "privacy.noise_multiplier": 0,
    "server.optimizer": "sgd",
    "server.learning_rate": CHECK_RATE,
}


def round_timer(
    work: Workload, data: Path, backbone: fedjax_dp.Backbone | None = None
) -> Callable[[], float]:
    """Returns a function that trains for one repetition, and gives the seconds of a round.

    Each repetition is a whole run, so that no round is computed ahead between them. It is timed
    from the end of its first round, which compiles, and which the engine never runs ahead of.

    Args:
        work: what to time.
        data: the file from `write_data`.
        backbone: takes the place of a pretrained one, which would have to be downloaded.
    """
    rounds = work.rounds * work.our_factor
    given = settings(work, data) | {"rounds": 1 + rounds, "checkpoint_every": 10**6}
    ends: list[float] = []

    def note_end(row: object) -> None:
        ends.append(time.perf_counter())

    run: Callable[[], object]
    if work.as_function:
        run = functools.partial(simulate, *simulation_of(given), 1 + rounds, note_end)
    else:
        config = checked_config(given, backbone)
        machine = hardware.start(config.engine, config.trains_on_images)
        setup = build.set_up(config, build.load_data(config), machine, backbone)
        run = functools.partial(train_again, setup, note_end)

    def seconds_a_round() -> float:
        ends.clear()
        run()
        return (ends[-1] - ends[0]) / rounds

    return seconds_a_round


def train_again(setup: build.Setup, callback: Callable[[Any], None]) -> None:
    with tempfile.TemporaryDirectory() as scratch, rundir.open_run(Path(scratch, "run")) as folder:
        run = resume.planned(setup, setup.config, folder, resume.seed_of(setup.config, folder))
        train_together(setup, [run], functools.partial(Journal, callback=callback))


def simulation_of(given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Sets up `dp_fedavg` for the work of these settings, and also returns its parameters."""
    data = dict(np.load(given["data.path"]))

    def loss(params: Any, examples: Any, key: jax.Array) -> jax.Array:
        images, labels = examples
        features = backbone.module.apply({"params": params["backbone"]}, (images - mean) / std)
        logits = features @ params["head"]["kernel"] + params["head"]["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    simulation = fedjax_dp.dp_fedavg(
        loss,
        (data["train_x"], data["train_y"]),
        data["train_client"],
        rounds=given["rounds"],
        cohort_size=given["cohort_size"],
        sampling=given["privacy.sampling"],
        noise_multiplier=given["privacy.noise_multiplier"],
        clip=given["privacy.clip"],
        clip_quantile=given["privacy.clip_quantile"],
        client_optimizer=optax.sgd(given["client.learning_rate"]),
        server_optimizer=optax.sgd(given["server.learning_rate"]),
        epochs=given["client.epochs"],
        batch_size=given["client.batch_size"],
        seed=given.get("seed"),
    )
    # Only now may JAX start, since `dp_fedavg` has divided the CPU among devices.
    backbone = plugins.load_object(given["model.backbone"])("", given["model.image_size"])
    mean, std = 255 * np.array([backbone.mean, backbone.std], np.float32)
    features = jax.eval_shape(backbone.module.apply, backbone.variables, data["train_x"][:1])
    shape = features.shape[1], data["train_y"].max() + 1
    head = {"kernel": np.zeros(shape, np.float32), "bias": np.zeros(shape[1], np.float32)}
    return simulation, {"backbone": backbone.variables["params"], "head": head}


def simulate(
    simulation: Any, params: Any, rounds: int, callback: Callable[[Any], None] = lambda row: None
) -> dict[str, Any]:
    state = simulation.init(params)
    for _ in range(rounds):
        state, metrics = simulation.round(state)
        callback(metrics)
    return flatten(state.params)


def write_check(work: Workload, folder: Path) -> None:
    """Takes the exact round, and writes its result and all that pfl needs to take the same."""
    given = settings(work, folder / "data.npz") | EXACT
    config = checked_config(given)
    if work.as_function:
        simulation, params = simulation_of(given)
        trained = simulate(simulation, params, 1)
        shared = first_round(work, simulation._plan, simulation._users)
    else:
        fedjax_dp.train(given, folder / "check")
        trained = safetensors.numpy.load_file(folder / "check/model.safetensors")
        data = build.load_data(config)
        shared = first_round(work, build.make_plan(config, data), data.dataset.splits["train"])
    np.savez(folder / "ours.npz", **trained)
    if network := load_network(config.model, config.augment, hardware.find()):
        backbone = network.backbone
        np.savez(folder / "weights.npz", **flatten(backbone.variables))
        shared |= {"trainable": network.trainable, "mean": backbone.mean, "std": backbone.std}
    (folder / "shared.json").write_text(json.dumps(shared))


def first_round(work: Workload, plan: Plan, users: ClientData) -> dict[str, Any]:
    """Returns the cohort and its orders of examples, numbered as they stand in the file."""
    starts, cohort = np.cumsum([0, *work.sizes]), plan.cohort(0, 0)
    in_file = np.searchsorted(starts, users.rows[users.offsets[:-1]], side="right") - 1
    orders, round_key = {}, randomness.as_key(randomness.key_data(0, "users", 0))
    order_of = jax.jit(shuffled, static_argnums=3)
    for user in cohort:
        rows = users.rows[users.offsets[user] : users.offsets[user + 1]] - starts[in_file[user]]
        if len(rows) > work.batch_size:
            key = jax.random.fold_in(round_key, users.ids[user].astype(np.uint32))
            epochs = (order_of(key, epoch, len(rows), len(rows)) for epoch in range(work.epochs))
            orders[int(in_file[user])] = [rows[np.asarray(order)].tolist() for order in epochs]
    return {"cohort": in_file[cohort].tolist(), "orders": orders}


def time_training(work: Workload, folder: Path) -> None:
    compiling: list[float] = []

    def listen(event: str, duration_secs: float, **kwargs: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            compiling.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    command = settings(work, folder / "data.npz") | {"rounds": work.command_rounds}
    if work.as_function:
        np.savez(folder / "command.npz", **simulate(*simulation_of(command), work.command_rounds))
    else:
        fedjax_dp.train(command, folder / "command")
    report(compile_seconds=sum(compiling))
    write_check(work, folder)
    seconds_a_round = round_timer(work, folder / "data.npz")
    report()
    while True:
        report(seconds=seconds_a_round())


def time_extraction(work: Workload, folder: Path) -> None:
    """Times what fills the feature cache."""
    config = checked_config(settings(work, folder / "data.npz") | {"model.resize": "whole"})
    machine = hardware.start(config.engine, config.trains_on_images)
    network = load_network(config.model, config.augment, machine)
    assert network
    forward, images = extractor(network, machine), np.load(folder / "data.npz")["train_x"]

    def extract() -> np.ndarray:
        return np.concatenate(list(forward({}, images, np.arange(len(images)))))

    np.save(folder / "ours.npy", extract())
    report()
    while True:
        report(seconds=timeit.timeit(extract, number=1))


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    if name in ALL_EXTRACTIONS:
        time_extraction(ALL_EXTRACTIONS[name], folder)
    else:
        time_training(WORKLOADS[name], folder)
