"""What a run says of itself: warnings before it trains, and its summary and model file after."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import jax

from fedjax_dp import __version__
from fedjax_dp.aliases import Json, Params
from fedjax_dp.config.schema import Config
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.data.reading import sentences
from fedjax_dp.engine import hosts
from fedjax_dp.engine.computation import Hyper
from fedjax_dp.errors import log
from fedjax_dp.guarantee import Guarantee, commonest_terms
from fedjax_dp.models.tuning import count_parameters
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run import evaluation, personalization
from fedjax_dp.run.build import Setup, member_of
from fedjax_dp.run.journal import Journal
from fedjax_dp.run.model import inputs
from fedjax_dp.run.model.network import portable

_BYTES = 4  # The server sends float32.
_HARMLESS_WRAPPING = 1e-3  # The scale allows for about a tenth of this share.
_UNPROTECTED = (
    "val",
    "test",
    "breakdown",
    "personalized",
    "secure_aggregation",
    "dropped_users",
    "throughput",
    "schedule",
)


def announce(setup: Setup, claims: list[Guarantee]) -> None:
    """Logs the guarantees of runs that are about to train, and what could undo them."""
    config, dataset = setup.config, setup.data.dataset
    if account := dataset.account:
        log.info("%s", " ".join(sentences(account)))
    stated = commonest_terms(claims)
    for line in dict.fromkeys(f"{c.population:,} users; {c.with_noise(stated)}" for c in claims):
        log.info("%s.", line)
    if stated.private:
        log.info("%s", stated.legend)
    warnings = [line for claim in claims for line in claim.caveats]
    private = any(claim.private for claim in claims)
    if not config.secret and not private:  # A private run's caveats say so.
        log.info("This run is an experiment: its seed is given, so it can be repeated.")
    if not claims[0].at_sites:  # Their server has no data.
        warnings += _about_the_data(config, dataset)
    for line in dict.fromkeys(warnings):
        log.warning("%s", line)
    if private and _suits_a_whitened_head(config):
        log.info(
            "Hint: for a private head, algorithm=whitened is often several points better than "
            "fedopt, and needs no tuning. `sweep --config=compare` tries both on your data."
        )
    is_built_in = setup.network and not setup.network.code
    if is_built_in and config.model.dtype == "float32" and setup.hardware.has_bfloat16_units:
        log.info("Hint: model.dtype=bfloat16 should be much faster on this hardware.")


def _about_the_data(config: Config, dataset: Dataset) -> Iterator[str]:
    users, declared = dataset.splits["train"].num_clients, config.privacy.declared_population
    if declared and not 0.5 <= declared / users <= 2:
        yield (
            f"privacy.declared_population is {declared:,}, and the data has {users:,} training "
            "users. That costs no privacy, but scales every round's mean by their ratio."
        )
    if "val" not in dataset.splits and config.eval_every != Config.eval_every:
        yield "eval_every has no effect without validation data. See data.val_clients."
    if "test" not in dataset.splits:
        yield "The data has no test split. data.test_clients=N holds out users as one."


def _suits_a_whitened_head(config: Config) -> bool:
    privacy = config.privacy
    usual = privacy.sampling in ("poisson", "full") and not privacy.noise_cohort_size
    bare = config.model.tune == "head" and not config.augment.enabled
    return config.algorithm == "fedopt" and bare and usual and not config.model.start


def summarise(
    setup: Setup, config: Config, claim: Guarantee, journal: Journal, params: Params
) -> Json:
    """The content of summary.json, for the `params` that are kept."""
    network, devices = setup.network, setup.hardware.devices
    summary: Json = {"privacy": claim.to_json(), "kept_round": journal.kept_round}
    breakdown = {}
    for split in ("test", "val"):
        if data := setup.splits.get(split):
            scores = evaluation.evaluate(setup.forward, params, data)
            summary[split] = scores.metrics
            breakdown[split] = evaluation.breakdown(scores, data, setup.data.dataset.class_names)
    summary["breakdown"] = breakdown
    if config.personalize.epochs:
        summary["personalized"] = personalization.personalized(setup, config, params)
    if dropped := sum(row["unprotected"]["dropped"] for row in journal.rows):
        log.warning("%d updates were NaN or infinite, and counted as zero.", dropped)
    if journal.plan.trust == "distributed":
        summary["secure_aggregation"] = _secure_aggregation(journal.rows, config.privacy.bits)
    if claim.at_sites:  # In how many rounds each site answered.
        names = (row["unprotected"].get("sites", ["unrecorded"]) for row in journal.rows)
        summary["sites"] = dict(collections.Counter(itertools.chain.from_iterable(names)))
    if chosen := _chosen_by_method(setup, config, journal, params):
        summary["method"] = chosen
    summary |= {
        "parameters": count_parameters(network.used() if network else None, params),
        "communication": _communication(setup, config, journal.plan),
        "throughput": journal.throughput,
        "schedule": journal.schedule,
        "dropped_users": dropped,
        "system": {
            "backend": devices[0].platform,
            "devices": [device.device_kind for device in hosts.all_devices(devices)],
            "versions": {"fedjax_dp": __version__, "jax": jax.__version__},
        },
    }
    return summary | {"unprotected": [key for key in _UNPROTECTED if key in summary]}


def model_description(setup: Setup, claim: Guarantee) -> Json:
    """What it takes to use the trained tensors. All of it counts as public."""
    model, network = setup.config.model, setup.network
    return {
        "model": dataclasses.asdict(portable(model)) | {"layer": network and network.layer},
        "weights_digest": network.digest if network else "",
        "class_names": setup.data.dataset.class_names,
        "multi_label": setup.data.dataset.multi_label,
        "inputs": inputs.record(setup.config.data, setup.data.dataset.class_names),
        "privacy": claim.to_json(),
    }


def _chosen_by_method(setup: Setup, config: Config, journal: Journal, params: Params) -> Json:
    """Collects what the stages chose for themselves, and the rounds that such a stage trained."""
    chosen: Json = {"layer": setup.network.layer} if setup.network else {}
    hypers = member_of(config, journal.plan, "").hypers
    last_state = jax.tree.map(lambda leaf: leaf[0], journal.server)
    for executor, stage, hyper in zip(setup.executors, journal.plan.stages, hypers, strict=True):
        state = last_state if executor is setup.executors[-1] else None
        chosen |= (of_stage := executor.computation.describe(params, state, hyper))
        if of_stage and stage.trains:
            chosen["rounds"] = sum(row["stage"] == stage.name for row in journal.rows)
    return chosen


def _secure_aggregation(rows: list[Json], bits: int) -> Json:
    wrapped = max(row["unprotected"]["wrapped_share"] for row in rows)
    withheld = sum(row["unprotected"]["withheld"] for row in rows)
    if wrapped > _HARMLESS_WRAPPING:
        log.warning(
            "In one round, %.2g%% of the sum's coordinates wrapped around: %d bits are too few for "
            "this cohort and noise. Raise privacy.bits.",
            100 * wrapped,
            bits,
        )
    if withheld:
        log.warning("%d rounds released nothing, since too many users dropped out.", withheld)
    return {"bits": bits, "wrapped_share": wrapped, "withheld_rounds": withheld}


def _communication(setup: Setup, config: Config, plan: Plan) -> Json:
    """The most in one round, each stage's round, and what a user expects over the whole run.

    The frozen backbone is taken to be there beforehand.
    """
    stages: list[Json] = []
    sent, received = 0.0, 0.0
    traffics = [executor.computation.traffic for executor in setup.executors]
    for stage, traffic in zip(plan.stages, traffics, strict=True):
        up = stage.aggregator.upload_bytes(traffic.sent)
        # A user who adds noise itself, or masks its vector, sends it dense.
        if traffic.declared_upload and stage.aggregator.trust in ("central", "silo"):
            hyper = Hyper(config.client, config.server, rounds=config.rounds, own=config.own)  # type: ignore[arg-type]
            up = traffic.declared_upload(hyper)
        down, first = _BYTES * traffic.received, _BYTES * traffic.received_first
        turns = stage.rounds * stage.sampler.rate
        sent += turns * (1 - stage.sampler.dropout) * up
        received += turns * down + first
        stages.append({"name": stage.name, "upload_bytes": up, "download_bytes": down + first})
    return {
        "parameters": max(traffic.sent for traffic in traffics),
        "upload_bytes": max(stage["upload_bytes"] for stage in stages),
        "download_bytes": max(stage["download_bytes"] for stage in stages),
        "total_upload_bytes": round(sent),
        "total_download_bytes": round(received),
        "stages": stages,
    }
