"""Checks a config's guarantee by experiment: its noise with canaries, its bound with neighbours.

A canary is a user who sends a spike far above the clip bound, on a coordinate that nobody else
uses. Half of them send it as an array and half as a `LowRank` product, since those are clipped by
different code. The other users send ordinary lengths on a spare coordinate, for the bound to adapt.
"""

import dataclasses
import math
import secrets

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params, PathLike, PyTree
from fedjax_dp.config.loading import ConfigSource
from fedjax_dp.config.schema import Config
from fedjax_dp.data.dataset import federate
from fedjax_dp.data.store import ClientData
from fedjax_dp.engine import hardware
from fedjax_dp.engine.computation import Computation, Hyper, User
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Limits
from fedjax_dp.engine.round import Job, Member, Placement, initial_state, run_rounds
from fedjax_dp.errors import InputError, log
from fedjax_dp.ingest.loading import load_store
from fedjax_dp.methods.own import Algorithm
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.privacy.accounting import epsilon_lower_bound
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.privacy.samplers import make_sampler
from fedjax_dp.privacy.trust import OneSilo
from fedjax_dp.privacy.vectors import LowRank
from fedjax_dp.progress import progress_bar
from fedjax_dp.run import build, claim, settings
from fedjax_dp.run.build import Data
from fedjax_dp.storage.migrate import FORMAT_VERSION, read_versioned
from fedjax_dp.storage.rundir import open_run
from fedjax_dp.tools.sensitivity import sensitivities

CONFIDENCE = 0.95
MAX_RATIO = 1.01
_CONTROLS = 2**14, 2**20  # Showing more than epsilon takes about 30 e^epsilon of them.
_LANES = 1024
_MOST_CANARIES = 512
_SPIKE = 1000  # Times the first bound.
_LONE_CANARIES = 128  # Of each kind, under local noise.
_Scores = tuple[np.ndarray, np.ndarray]  # Of the canaries, and of the controls.


def audit(
    config: ConfigSource,
    workdir: PathLike,
    *,
    backbone: Backbone | None = None,
    algorithm: Algorithm | None = None,
) -> Json:
    """Tests a config's guarantee by experiment.

    Canaries test its sampler, clipping and noise. Neighbouring data sets test the bound on what one
    user can move, with the config's own model and data.

    Args:
        config: anything that `load_config` takes or returns.
        workdir: the folder for audit.json.
        backbone: a network of your own, in place of `model.backbone`.
        algorithm: an algorithm of your own, in place of the setting.

    Returns:
        The content of audit.json. Its "violation" is true if either test fails.
    """
    loaded = settings.checked_config(config, backbone, algorithm)
    if loaded.engine.coordinator:
        raise InputError("An audit uses one process. Leave engine.coordinator empty.")
    store = load_store(loaded.data)
    holds_images = federate(store, loaded.data).holds_images
    if holds_images == (loaded.model.backbone == "none"):  # The canaries need no fitting model.
        loaded = loaded.changed({"model.backbone": "custom" if holds_images else "none"})
    machine = hardware.start(loaded.engine)
    loaded = settings.with_own_defaults(loaded)
    seed = secrets.randbits(256) if loaded.secret else loaded.seed or 0
    data = build.load_data(loaded, store, secret=seed)
    claim.check(loaded, data)
    as_run = build.make_plan(loaded, data).executed  # Without any larger run that it simulates.
    plan = dataclasses.replace(as_run, start_is_unprotected=False)
    if plan.guarantee == "none":
        raise InputError("This config claims no privacy, so there is nothing to audit.")
    claimed = plan.epsilon_of_rounds  # The canaries see neither a start nor the noisy count.
    with open_run(workdir) as folder, jax.default_device(machine.devices[0]):
        if (path := folder.path / "audit.json").exists():
            read_versioned(path, ("epsilon_lower_bound",))
        outputs = files.Outputs(folder.path, "audit", "--workdir", used_before=path.exists())
        outputs.check([path.name])
        sampled = 1.0 if plan.trust == "local" else _sampled_share(plan, seed)
        controls = np.clip(30 * math.exp(min(claimed, 20)) / max(sampled, 1e-3), *_CONTROLS)
        if plan.stages[0].aggregator.needs_length:
            controls = _CONTROLS[0]  # Each user then forms and rotates a vector as long as these.
        attack = _attack_messages if plan.trust == "local" else _attack_sums
        present, absent = attack(plan, int(controls), seed, machine)
        flawless = np.where(np.arange(len(present)) < sampled * len(present), np.inf, -np.inf)
        shown = epsilon_lower_bound(present, absent, plan.delta, CONFIDENCE)
        ceiling = epsilon_lower_bound(flawless, absent, plan.delta, CONFIDENCE)
        if ceiling <= claimed:
            log.warning("This audit cannot fail: the most it can show is epsilon %.3g.", ceiling)
        moves = _moves(loaded, data, machine, backbone)
        ratio = float(np.max([move["ratio"] for move in moves])) if moves else None  # Keeps a NaN.
        result = {
            "format_version": FORMAT_VERSION,
            "epsilon_lower_bound": shown,
            "confidence": CONFIDENCE,
            "highest_detectable": ceiling,
            "violation": shown > claimed or not (ratio or 0) <= MAX_RATIO,
            "sensitivity_ratio": ratio,
            "neighbours": moves,
            "canaries": len(present),
            "controls": len(absent),
            "privacy": claim.guarantee_of(loaded, as_run, data).to_json(),
            "audited_epsilon": claimed,
            "settings": loaded.defining(),
        }
        outputs.write({path.name: files.json_bytes(result)})
    return result


def _moves(config: Config, data: Data, machine: Hardware, backbone: Backbone | None) -> list[Json]:
    """Measures the neighbours, unless the model cannot be loaded. The canaries need no model."""
    try:
        model = build.load_model(config, data, machine, backbone)
    except InputError as error:
        log.warning("sensitivity_ratio is not measured: %s", error)
        return []
    return sensitivities(build.with_executors(model))


def _sampled_share(plan: Plan, seed: int) -> float:
    """Gives the share of canaries that take part. The others cannot be seen, whatever the fault."""
    seen = np.zeros(_canary_count(plan), bool)
    for t in range(plan.rounds):
        cohort = plan.cohort(seed, t)
        seen[cohort[cohort < len(seen)]] = True
        if seen.all():
            break
    return float(seen.mean())


def _attack_sums(plan: Plan, controls: int, seed: int, machine: Hardware) -> _Scores:
    """Looks for canaries in the noised sums of one run, as anyone but a trusted server could.

    With silos, all canaries are in one, whose messages are read without the other silos' noise.
    """
    if plan.trust == "silo":
        stages = tuple(
            dataclasses.replace(stage, aggregator=OneSilo(**dataclasses.asdict(stage.aggregator)))
            for stage in plan.stages
        )
        plan = Plan(stages, plan.delta)
    return _scores(plan, 1, _canary_count(plan) // 2, controls, seed, machine)


def _attack_messages(plan: Plan, controls: int, seed: int, machine: Hardware) -> _Scores:
    """Looks for a canary in all that it sends, as the server could under local noise.

    In a cohort's sum, the other users' noise would hide a lack of the canary's own. So each canary
    is the only user of a run of its own, with a round for each of its turns.
    """
    alone = make_sampler("full", 1, 1)
    stages = tuple(
        dataclasses.replace(stage, sampler=alone, rounds=stage.sampler.most_turns(stage.rounds))
        for stage in plan.stages
    )
    lone, controls = Plan(stages, plan.delta), controls // (2 * _LONE_CANARIES)
    scores = [_scores(lone, _LONE_CANARIES, dense, controls, seed, machine) for dense in (0, 1)]
    present, absent = map(np.concatenate, zip(*scores, strict=True))
    return present, absent


def _scores(
    plan: Plan, runs: int, dense: int, controls: int, seed: int, machine: Hardware
) -> _Scores:
    """Sums all rounds' means, weighted by signal to noise, in `runs` runs side by side.

    Each run has `controls` controls, and `dense` of its canaries send an array.
    """
    users, params, planted = _plant(plan, dense, controls)
    release = Computation(_send, lambda params, state, hyper, mean: (mean, ()))  # Keeps each mean.
    executor = VmappedUsers(release, {}, machine, Limits(_LANES, _LANES), 1)
    length = sum(value.size for value in params.values())
    plan = Plan(tuple(stage.with_length(length) for stage in plan.stages), plan.delta)
    layouts = (executor.lay_out(users, stage.sampler.cohort_size) for stage in plan.stages)
    stages = [Placement(executor, users, layout, length) for layout in layouts]
    hypers = [Hyper()] * len(stages)
    members = [Member(plan, hypers, f"audit {dense} {run}") for run in range(runs)]
    job = Job(stages, members, seed)
    is_canary = np.concatenate([mask.ravel() for mask in planted.values()])
    total = np.zeros((runs, len(is_canary)))
    steps = run_rounds(job, initial_state(job, params), lambda done: True)
    with progress_bar("Auditing", plan.rounds, "round") as bar:
        for t, step in enumerate(steps):
            means = np.hstack([np.reshape(step.state().params[n], (runs, -1)) for n in planted])
            noise = plan.stages[plan.stage_index(t)].noise_on_mean
            total += means.astype(float) / (noise**2 * step.report.clip[:, None])
            bar.update()
    return total[:, is_canary].ravel(), total[:, ~is_canary].ravel()


def _canary_count(plan: Plan) -> int:
    """Counts the canaries, who are the first users."""
    return min(_MOST_CANARIES, -(-plan.stages[0].sampler.drawn_from // 2))


def _plant(
    plan: Plan, dense: int, controls: int
) -> tuple[ClientData, Params, dict[str, np.ndarray]]:
    """Makes the users. The first `dense` canaries send an array, and the others a product.

    A user's one example is (place in the array, row, column, length), where -1 is no place.

    Returns:
        The users, zero parameters, and masks of the canaries' coordinates in those. The other
        coordinates are controls.
    """
    population, count = plan.stages[0].sampler.drawn_from, _canary_count(plan)
    clip = max(float(stage.aggregator.clip) for stage in plan.stages)
    side = math.isqrt(controls + count) + 1
    x = np.full((population, 4), -1, np.float32)
    x[:dense, 0] = np.arange(dense)
    x[dense:count, 1:3] = np.stack(np.divmod(np.arange(count - dense), side), axis=1)
    x[:count, 3] = _SPIKE * clip
    x[count:, 3] = clip * np.geomspace(0.5, 2, population - count)
    y, rows = np.zeros(population, np.int32), np.arange(population)
    users = ClientData(x, y, rows, np.arange(population + 1), rows.astype(np.uint64))
    planted = {
        "array": np.arange(2 * dense + 1) < dense,
        "product": np.arange(side**2).reshape(side, side) < count - dense,
    }
    params: Params = {name: np.zeros(mask.shape, np.float32) for name, mask in planted.items()}
    return users, params | {"spare": np.zeros(1, np.float32)}, planted


def _send(frozen: Params, params: Params, hyper: Hyper, user: User) -> tuple[PyTree, jax.Array]:
    (place, row, column), length = user.x[0, :3].astype(jnp.int32), user.x[0, 3]
    x, a = jax.nn.one_hot(jnp.stack([row, column]), len(params["product"]))[:, None]
    vector = {
        "array": length * jax.nn.one_hot(place, len(params["array"])),
        "product": LowRank(x, length * a, x @ x.T, user.size),
        "spare": jnp.where((place < 0) & (row < 0), length, 0)[None],
    }
    return vector, jnp.float32(0)
