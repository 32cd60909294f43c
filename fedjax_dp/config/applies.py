"""The one declaration of when a setting has no effect, for warnings, sweeps and reports."""

import math
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

from fedjax_dp.config.schema import keys_of

_WITHOUT_PRIVACY_TOO = ("epsilon", "sampling", "declared_population", "secret_seed")
NEED_PRIVACY = keys_of("privacy.") - {f"privacy.{name}" for name in _WITHOUT_PRIVACY_TOO}
_OF_A_BACKBONE = keys_of("model.weights", "model.image_size", "model.resize", "model.dtype")
_OF_A_BACKBONE |= {"data.bit_depth", "data.window"}


def idle_settings(
    settings: Mapping[str, Any], unread: Collection[str], in_sweep: bool = False
) -> dict[str, str]:
    """Maps each setting that has no effect to the words that complete "It has no effect ...".

    Args:
        settings: all of a run's, by dotted key.
        unread: those that its method does not read, which only the method knows.
        in_sweep: whether the run is a member of a sweep.
    """
    reasons: dict[str, str] = {}
    for holds, reason, keys in _rules(settings, set(unread), in_sweep):
        if holds:
            reasons = dict.fromkeys(keys, reason) | reasons
    return reasons


def _rules(
    settings: Mapping[str, Any], unread: Set[str], in_sweep: bool
) -> Iterator[tuple[object, str, Set[str]]]:
    """Yields a condition, its words, and the keys that it leaves idle. The first to hold wins."""

    def under(key: str) -> str:
        return f"under {key}={settings[key]}"

    yield not in_sweep, "outside `sweep`", keys_of("sweep.")
    yield settings["data.path"], "beside data.path", {"data.name"}
    partition, partitioned = settings["data.partition"], under("data.partition")
    yield partition == "natural", partitioned, {"data.num_clients"}
    yield partition not in ("dirichlet", "pachinko"), partitioned, {"data.alpha"}
    yield partition != "pachinko", partitioned, {"data.beta"}
    yield partition != "shards", partitioned, {"data.classes_per_client"}
    holds_out = settings["data.val_clients"] or settings["data.test_clients"]
    draws_users = partition != "natural" or holds_out
    yield not draws_users, "unless users are simulated or held out", {"data.partition_seed"}
    yield not settings["data.val_clients"], "without data.val_clients", {"sweep.own_val"}

    backbone, tune, start = (settings[f"model.{name}"] for name in ("backbone", "tune", "start"))
    yield backbone == "none", under("model.backbone"), _OF_A_BACKBONE
    yield backbone == "custom", "on a backbone from Python", {"model.weights"}
    no_pre_logits = backbone in ("resnet18", "resnet18_tv", "bit_r50", "dinov2_s", "none", "custom")
    yield no_pre_logits or ":" in backbone, under("model.backbone"), {"model.pre_logits"}
    yield tune not in ("lora", "ffa_lora"), under("model.tune"), {"model.lora_rank"}
    yield tune == "head", under("model.tune"), {"engine.remat"}
    yield start, "with model.start, whose head goes on as it is", {"head.prompt"}
    yield start and tune != "head", "when model.start is fine-tuned", {"head.rounds", "head.step"}

    given_noise = settings["privacy.noise_multiplier"] is not None
    private = given_noise or math.isfinite(float(settings["privacy.epsilon"]))
    budget = {"head.share", "head.whitening_share", "sweep.private_rates"}
    yield not private, "without privacy", NEED_PRIVACY | budget
    yield given_noise, "beside privacy.noise_multiplier", {"privacy.epsilon", "privacy.calibration"}
    yield settings["privacy.delta"] is not None, "beside privacy.delta", {"privacy.paper_delta"}
    yield settings["privacy.trust"] != "silo", under("privacy.trust"), {"privacy.declared_silos"}
    yield settings["privacy.trust"] != "distributed", under("privacy.trust"), {"privacy.bits"}

    personalizes = settings["personalize.epochs"]
    personal = {"personalize.learning_rate", "personalize.share"}
    yield not personalizes, "without personalize.epochs", personal
    # A sweep's seeds also count its repeats, and personalisation draws from the public seed.
    reads_seed = not settings["privacy.secret_seed"] or in_sweep or personalizes
    yield not reads_seed, "beside privacy.secret_seed", {"seed"}

    every = settings["eval_every"]
    only_rounds = "rounds" not in unread and "head.cohort_size" in unread
    scored_once = "keep" in unread or not every or (only_rounds and every >= settings["rounds"])
    yield scored_once, "when only the last model is scored", {"keep", "patience"}
    joins_by_address = settings["engine.coordinator"] not in ("", "auto")
    processes = {"engine.num_processes", "engine.process_id"}
    yield not joins_by_address, "without a HOST:PORT coordinator", processes
    of_the_method = unread - {"client.batch_size"} if personalizes else unread
    yield True, f"on this run of {settings['algorithm']}", of_the_method
