"""Checks a config's guarantee by experiment, with canaries in place of its users."""

import math
import os
from typing import Any

import jax
import numpy as np

from fedjax_dp import config as configs
from fedjax_dp import files
from fedjax_dp.engine import loop, packing
from fedjax_dp.errors import InputError, log
from fedjax_dp.experiment import canaries, parts, stages
from fedjax_dp.experiment.group import Group
from fedjax_dp.experiment.sensitivity import sensitivities
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.privacy.empirical import epsilon_lower_bound
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.progress import progress_bar
from fedjax_dp.storage.rundir import FORMAT_VERSION, open_run, read_versioned

CONFIDENCE = 0.95
MAX_RATIO = 1.01
_CONTROLS = 2**14, 2**20  # Showing more than epsilon takes about 30 e^epsilon of them.
_LANES = 1024


def audit(
    config: configs.ConfigSource,
    workdir: str | os.PathLike[str],
    *,
    backbone: Backbone | None = None,
) -> dict[str, Any]:
    """Runs the config's sampler, clipper and noise, and returns what it writes to audit.json.

    Canaries test the noise. Neighbouring data sets test the bound, on the config's model and data.
    """
    loaded = configs.for_training(config, own_backbone=backbone is not None)
    if loaded.engine.coordinator:
        raise InputError("An audit uses one process. Leave engine.coordinator empty.")
    devices = parts.devices_for(loaded)
    plan = stages.plan_for(loaded, parts.dataset_for(loaded).splits["train"].num_clients)
    if plan.guarantee == "none":
        raise InputError("This config claims no privacy, so there is nothing to audit.")
    claimed = plan.executed.epsilon
    with open_run(workdir) as folder, jax.default_device(devices[0]):
        if (path := folder.path / "audit.json").exists():
            read_versioned(path, ("epsilon_lower_bound",))
        sampled = _sampled_share(plan, loaded.seed)
        controls = np.clip(30 * math.exp(min(claimed, 20)) / max(sampled, 1e-3), *_CONTROLS)
        present, absent = _scores(plan, int(controls), loaded.seed, devices)
        flawless = np.where(np.arange(len(present)) < sampled * len(present), np.inf, -np.inf)
        found, ceiling = (
            epsilon_lower_bound(scores, absent, plan.delta, CONFIDENCE)
            for scores in (present, flawless)
        )
        if ceiling <= claimed:
            log.warning("This audit cannot fail: the most it can show is epsilon %.3g.", ceiling)
        moves = _moves(loaded, backbone, devices)
        ratio = max((move["ratio"] for move in moves), default=None)
        result = {
            "format_version": FORMAT_VERSION,
            "epsilon_lower_bound": found,
            "confidence": CONFIDENCE,
            "highest_detectable": ceiling,
            "violation": found > claimed or (ratio or 0) > MAX_RATIO,
            "sensitivity_ratio": ratio,
            "neighbours": moves,
            "canaries": len(present),
            "controls": len(absent),
            "privacy": plan.executed.summary(),
        }
        files.write_json(path, result)
    return result


def _moves(config: Any, backbone: Backbone | None, devices: list[Any]) -> list[dict[str, Any]]:
    """Nothing if the model cannot be loaded, since the canaries need none."""
    if not parts.dataset_for(config).holds_images:
        config = configs.load_config(config, {"model.backbone": "none", "model.tune": "head"})
    group = Group(config, backbone, devices)
    try:
        _ = group.dataset, group.network
    except InputError as error:
        log.warning("sensitivity_ratio is not measured: %s", error)
        return []
    return sensitivities(group, config)


def _sampled_share(plan: Plan, seed: int) -> float:
    """Of the canaries. One that never takes part cannot be seen, however bad the fault."""
    seen = np.zeros(canaries.count_for(plan.population), bool)
    for t in range(plan.rounds):
        cohort = plan.cohort(seed, t)
        seen[cohort[cohort < len(seen)]] = True
        if seen.all():
            break
    return float(seen.mean())


def _scores(plan: Plan, controls: int, seed: int, devices: list[Any]) -> list[np.ndarray]:
    """Of the canaries' coordinates and the controls': the releases, weighted by signal to noise."""
    users, params, planted = canaries.plant(
        plan.population, controls, max(stage.clip for stage in plan.stages)
    )

    def stage(index: int) -> loop.Stage:
        cohorts, limits = [plan.cohort(0, plan.first_round(index))], packing.Limits(_LANES, _LANES)
        layout = packing.choose_layout(users.sizes, cohorts, 1, len(devices), limits)
        return loop.Stage(canaries.RELEASE, {}, users, 1, layout)

    each = [stage(index) for index in range(len(plan.stages))]
    run = loop.Run(each, [loop.Member(plan, [()] * len(each), "audit")], seed, devices)
    totals = {name: np.zeros(mask.shape) for name, mask in planted.items()}
    with progress_bar("Auditing", plan.rounds, "round") as bar:
        for t, step in enumerate(loop.run_rounds(run, loop.initial_state(run, params))):
            now = plan.stages[plan.stage_index(t)]
            weight = (now.cohort_size / now.applied_noise_multiplier) ** 2 / step.report.clip[0]
            for name, total in totals.items():
                total += weight * np.asarray(step.state.params[name], float)[0]
            bar.update()
    return [
        np.concatenate([totals[name][mask == wanted] for name, mask in planted.items()])
        for wanted in (True, False)
    ]
