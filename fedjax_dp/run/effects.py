"""Finds the settings that have no effect on a run, and warns of those that the user has set."""

from collections.abc import Iterable, Iterator, Sequence, Set

from fedjax_dp.config.schema import NEED_PRIVACY, Config, keys_of, non_default
from fedjax_dp.errors import log
from fedjax_dp.methods.method import OPTIONAL_KEYS
from fedjax_dp.run.settings import keys_read, method_of

_PERSONALIZING = {"personalize.learning_rate", "personalize.share"}
_OF_A_BACKBONE = keys_of(
    "model.weights", "model.image_size", "model.resize", "model.dtype", "data.bit_depth"
)


def unread_keys(config: Config) -> list[str]:
    """Lists the settings that the method and the personalisation do not read.

    A sweep does not vary these, and run.json lists them. Reports group runs by that list, so a
    longer one would part a new run from a stored one of the same settings.
    """
    unread = OPTIONAL_KEYS - keys_read(config)
    if config.privacy.trust != "distributed":
        unread |= {"privacy.bits"}
    if config.personalize.epochs:
        return sorted(unread - {"client.batch_size"})
    return sorted(unread | _PERSONALIZING)


def idle_settings(config: Config, in_sweep: bool = False) -> dict[str, str]:
    """Maps each setting that has no effect to the words that complete "It has no effect ..."."""
    reasons: dict[str, str] = {}
    for applies, reason, keys in _rules(config, in_sweep):
        if applies:
            reasons = dict.fromkeys(keys, reason) | reasons
    return reasons


def _rules(config: Config, in_sweep: bool) -> Iterator[tuple[object, str, Set[str]]]:
    """Yields a condition, its words, and the keys that it leaves idle. The first to apply wins."""
    data, model, privacy = config.data, config.model, config.privacy
    unread, partition = set(unread_keys(config)), f"under data.partition={data.partition}"

    yield not in_sweep, "outside `sweep`", keys_of("sweep.")
    yield data.path, "beside data.path", {"data.name"}
    yield data.partition == "natural", partition, {"data.num_clients"}
    yield data.partition not in ("dirichlet", "pachinko"), partition, {"data.alpha"}
    yield data.partition != "pachinko", partition, {"data.beta"}
    yield data.partition != "shards", partition, {"data.classes_per_client"}
    draws_users = data.partition != "natural" or data.val_clients or data.test_clients
    yield not draws_users, "unless users are simulated or held out", {"data.partition_seed"}
    yield not data.val_clients, "without data.val_clients", {"sweep.own_val"}

    backbone = f"under model.backbone={model.backbone}"
    yield model.backbone == "none", backbone, _OF_A_BACKBONE
    yield model.backbone == "custom", "on a backbone from Python", {"model.weights"}
    yield model.backbone_name not in ("vit_b16", "checkpoint"), backbone, {"model.pre_logits"}
    yield not model.has_lora, f"under model.tune={model.tune}", {"model.lora_rank"}
    yield model.tune == "head", "under model.tune=head", {"engine.remat"}
    yield model.start, "with model.start, whose head goes on as it is", {"head.prompt"}
    no_head_stage = model.start and model.tune != "head"
    yield no_head_stage, "when model.start is fine-tuned", {"head.rounds", "head.step"}

    budget = {"head.share", "head.whitening_share", "sweep.private_rates"}
    yield not privacy.enabled, "without privacy", NEED_PRIVACY | budget
    given_noise = privacy.noise_multiplier is not None
    yield given_noise, "beside privacy.noise_multiplier", {"privacy.epsilon", "privacy.calibration"}
    yield privacy.delta is not None, "beside privacy.delta", {"privacy.paper_delta"}
    yield privacy.trust != "silo", "without privacy.trust=silo", {"privacy.declared_silos"}
    # A sweep's seeds also count its repeats, and personalisation draws from the public seed.
    reads_seed = not privacy.secret_seed or in_sweep or config.personalize.epochs
    yield not reads_seed, "beside privacy.secret_seed", {"seed"}

    one_step = method_of(config).scored_once and model.tune == "head"
    only_rounds = "rounds" not in unread and "head.cohort_size" in unread
    scored_once = not config.eval_every or (only_rounds and config.eval_every >= config.rounds)
    yield one_step or scored_once, "when only the last model is scored", {"keep", "patience"}
    yield not config.personalize.epochs, "without personalize.epochs", _PERSONALIZING
    processes = {"engine.num_processes", "engine.process_id"}
    yield config.engine.coordinator in ("", "auto"), "without a HOST:PORT coordinator", processes
    yield True, f"on this run of {config.algorithm}", unread


def warn_of_idle(config: Config, replaced: Iterable[str] = ()) -> None:
    """Warns of settings that are set but have no effect, or are `replaced` by an argument."""
    reasons = dict.fromkeys(replaced, "beside this call's own arguments") | idle_settings(config)
    idle = sorted(non_default(config.flat()).keys() & reasons)
    for reason in dict.fromkeys(reasons[key] for key in idle):
        keys = ", ".join(key for key in idle if reasons[key] == reason)
        log.warning("These have no effect %s: %s.", reason, keys)


def warn_of_idle_in_sweep(config: Config, varied: Iterable[str], members: Sequence[Config]) -> None:
    """Warns of the settings that are `varied` or set in `config`, and idle in every member."""
    idle = {*varied, *non_default(config.flat())}
    for member in members:
        idle &= idle_settings(member, in_sweep=True).keys()
    if idle:
        log.warning("These have no effect on any member: %s.", ", ".join(sorted(idle)))
