"""Every setting, once: its type, default, allowed values, meaning and role.

The flags, the checks, the ConfigDict, the table in docs/configs.md and what a sweep does with a
key all derive from these dataclasses. Importing them loads no JAX.
"""

import dataclasses
import functools
import math
import typing
from collections.abc import Iterator, Mapping

from fedjax_dp import registry
from fedjax_dp.aliases import Value
from fedjax_dp.config import own_settings, rules
from fedjax_dp.config.rules import Role, Setting, section, setting
from fedjax_dp.errors import InputError, suggest

_BACKBONES = ("resnet18", "resnet18_tv", "bit_r50", "vit_b16", "dinov2_s", "none", "custom")


# fmt: off
@dataclasses.dataclass(frozen=True)
class DataConfig:
    name: str = setting("", rules.or_empty(rules.one_of(("digits", "cifar100", "emnist", "flair"))), "A built-in data set, for when `data.path` is empty.", Role.LOCATION)
    path: str = setting("", rules.TEXT, "A file, a folder or `tfds:NAME`.", Role.LOCATION)
    input_column: str = setting("", rules.TEXT, "The column of images or features.", Role.LOCATION)
    label_column: str = setting("", rules.TEXT, "The column of labels.", Role.LOCATION)
    label_separators: str = setting("|;,", rules.TEXT, "The characters between several labels in a cell, which may include a space.", Role.LOCATION)
    client_column: str = setting("", rules.TEXT, "The column of user ids.", Role.LOCATION)
    silo_column: str = setting("", rules.TEXT, "The column of the users' sites. In an .npz, NAME stands for `train_NAME` and so on.", Role.LOCATION)
    classes: str = setting("", rules.TEXT, "The class names, as a row of CSV such as `cat,dog`. Examples with only other labels are left out.", Role.LOCATION)
    split_column: str = setting("", rules.TEXT, "The column of splits, or several flags or lists of images.", Role.LOCATION)
    split_values: str = setting("", rules.TEXT, "What the split column's values mean, as `0=train,1=val,2=test,3=skip`.", Role.LOCATION)
    label_values: str = setting("", rules.TEXT, "What some labels mean, as `-1=0` or `unknown=skip`.", Role.LOCATION)
    layout: str = setting("", rules.TEXT, "What each level of folders is, as `{split}/{silo}/{label}/*/{user}`.", Role.LOCATION)
    encoding: str = setting("utf-8", rules.TEXT, "The encoding of text tables, such as `cp1251`.", Role.LOCATION)
    window: str = setting("", rules.TEXT, "The values that become black and white in images of over 8 bits, as `LOW,HIGH`.", Role.LOCATION)
    bit_depth: int = setting(0, rules.integer(0, 16), "The significant bits of 16-bit images, or 0 for all.", Role.LOCATION)
    multi_label: bool | None = setting(None, rules.FLAG, "Whether an example may have several labels, if the data should not decide.", Role.LOCATION)
    mixed_sizes: bool = setting(False, rules.FLAG, "Resize each file as it is decoded, even if all are small and alike.", Role.LOCATION)
    user_ids: str = setting("checked", rules.one_of(("checked", "merged", "as_given")), "`checked` refuses a release if one person seems to be several users, `merged` joins ids such as `Ana7` and `ana7`, and `as_given` trusts the ids.", Role.LOCATION)
    partition: str = setting("natural", rules.one_of(("natural", "iid", "dirichlet", "pachinko", "shards")), "`natural` uses the data's own user ids, and the others simulate users.")
    num_clients: int = setting(0, rules.integer(0), "The users to simulate.")
    alpha: float = setting(0.1, rules.between(1e-6, 1e6), "The Dirichlet concentration over classes, or over Pachinko's coarse labels.")
    beta: float = setting(10.0, rules.between(1e-6, 1e6), "Pachinko's concentration over fine labels.")
    classes_per_client: int = setting(2, rules.integer(1), "Each user's classes under `shards`.")
    size_skew: float = setting(0.0, rules.between(0, 10), "The sigma of simulated users' log-normal sizes.")
    val_clients: int = setting(0, rules.integer(0), "The users to hold out, in place of a validation split.")
    test_clients: int = setting(0, rules.integer(0), "The users to hold out, where there is no test split.")
    partition_seed: int = setting(0, rules.SEED, "The seed of the partition and of the held-out users.")


@dataclasses.dataclass(frozen=True)
class AugmentConfig:
    crop: bool = setting(False, rules.FLAG, "Enlarge training images by 256/224 and crop them at random.")
    flip: str = setting("none", rules.one_of(("none", "horizontal", "both")), "Flip training images at random.")

    @property
    def enabled(self) -> bool:
        return self.crop or self.flip != "none"


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    backbone: str = setting("resnet18", rules.or_own_code(rules.or_checkpoint(rules.one_of(_BACKBONES)), "FUNCTION"), "The pretrained network. `none` is for features, and `custom` for one passed in from Python.")
    weights: str = setting("", rules.TEXT, "A Hugging Face id, file or folder, in place of the backbone's own weights.", Role.LOCATION)
    image_size: int = setting(224, rules.integer(8, 1024), "The side to which images are resized.")
    tune: str = setting("head", rules.one_of(("head", "film", "all", "lora", "ffa_lora", "custom")), "What is trained besides the head.")
    layer: int | str | None = setting(None, rules.LAYER, "What the head reads: `last`, a stage's or block's number, or `auto`. By default it is the start's layer, `auto` for `whitened`, and otherwise `last`.")
    trainable: str = setting("", rules.PATTERN, "A regular expression for the paths that `model.tune=custom` trains.")
    lora_rank: int = setting(4, rules.integer(1, 256), "The rank of each LoRA adapter.")
    pre_logits: bool = setting(False, rules.FLAG, "Keep ViT-B's last dense layer and tanh, as the paper does.")
    dtype: str = setting("float32", rules.one_of(("float32", "bfloat16")), "The precision of the backbone's matrix products.")
    resize: str = setting("auto", rules.one_of(("auto", "whole", "center_crop")), "Use the whole image or its centre. `auto` follows the backbone.")
    start: str = setting("", rules.TEXT, "A run folder or model file to go on from.", Role.LOCATION)
    start_is_public: bool = setting(False, rules.FLAG, "Declare that the start's data needs no protection.")

    @property
    def has_lora(self) -> bool:
        return self.tune in ("lora", "ffa_lora")

    @property
    def backbone_name(self) -> str:
        """Names the kind of backbone: a built-in name, "custom" for own code, or "checkpoint"."""
        if self.backbone in _BACKBONES:
            return self.backbone
        return "custom" if ":" in self.backbone else "checkpoint"


@dataclasses.dataclass(frozen=True)
class ClientConfig:
    learning_rate: float = setting(0.1, rules.NON_NEGATIVE, "The learning rate of local SGD.", Role.TRACED)
    epochs: int = setting(1, rules.integer(1, 10**4), "A user's passes over its examples in a round.")
    batch_size: int = setting(16, rules.integer(1), "The batch size of local SGD.")
    max_examples: int = setting(512, rules.integer(1), "A user with more examples trains on a fresh sample of this many.")
    clip_norm: float = setting(0.0, rules.NON_NEGATIVE, "A bound on each tensor's local gradient, for stability and not privacy. 0 sets none.", Role.TRACED | Role.OFF_AT_ZERO)
    proximal: float = setting(0.0, rules.NON_NEGATIVE, "FedProx's mu.", Role.TRACED)
    dropout: float = setting(0.0, rules.between(0, 0.99), "The chance that a sampled user sends nothing.", Role.REPORTED)


@dataclasses.dataclass(frozen=True)
class ServerConfig:
    optimizer: str = setting("adam", rules.one_of(("adam", "yogi", "adagrad", "sgd")), "The server's optimiser. `sgd` at a rate of 1 is FedAvg.")
    learning_rate: float = setting(0.01, rules.NON_NEGATIVE, "The server's peak learning rate.", Role.TRACED)
    schedule: str = setting("constant", rules.one_of(("constant", "cosine", "linear")), "How the server's learning rate decays towards 0.")
    warmup_rounds: int = setting(0, rules.integer(0), "The rounds over which that rate first rises linearly.")
    beta1: float = setting(0.9, rules.FRACTION, "The first moment's decay in Adam and Yogi.", Role.TRACED)
    beta2: float = setting(0.999, rules.FRACTION, "The second moment's decay in Adam and Yogi.", Role.TRACED)
    eps: float = setting(1e-8, rules.between(1e-16, 1e16), "The constant in the denominator of Adam, Yogi and Adagrad.", Role.TRACED)
    eps_placement: str = setting("corrected", rules.one_of(("corrected", "uncorrected")), "Whether Adam adds `eps` after its bias correction (optax) or before it (the paper).")
    momentum: float = setting(0.0, rules.FRACTION, "The momentum of `sgd`.", Role.TRACED)
    weight_decay: float = setting(0.0, rules.NON_NEGATIVE, "The decoupled weight decay.", Role.TRACED)


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    rounds: int = setting(0, rules.integer(0, 10**5), "The gradient rounds of `whitened`. With 0, they follow the population.")
    cohort_size: int = setting(0, rules.integer(0), "The expected size of a whitened head's Poisson cohorts, or 0 for everyone.", Role.REPORTED)
    step: float = setting(1.0, rules.POSITIVE, "A factor on the step that `whitened` chooses.", Role.TRACED)
    ridge: float = setting(1.0, rules.POSITIVE, "A factor on the whitening's ridge.", Role.TRACED)
    whitening_share: float = setting(0.12, rules.between(0.001, 0.999), "The most of the head's budget that its mean and covariance take.", Role.TRACED)
    public_data: str = setting("", rules.TEXT, "Unlabelled public inputs for the whitening, in any form that `predict` reads.", Role.LOCATION | Role.REPORTED)
    prompt: str = setting("", rules.TEXT, "A template such as `a photo of a {}.`, which turns the class names into a first head.", Role.REPORTED)
    share: float = setting(0.8, rules.between(0.001, 0.999), "The head's part of the budget, when `model.tune` trains more after it.", Role.TRACED)


@dataclasses.dataclass(frozen=True)
class PrivacyConfig:
    epsilon: float = setting(8.0, rules.EPSILON, "The whole run's user-level epsilon. `inf` trains without privacy.", Role.TRACED)
    delta: float | None = setting(None, rules.DELTA, "The delta, by default the smaller of 1e-5 and N^-1.1 for N users.", Role.TRACED)
    paper_delta: bool = setting(False, rules.FLAG, "Make the default delta N^-1.1 even above 1e-5, as in the paper.", Role.TRACED)
    noise_multiplier: float | None = setting(None, rules.between(0, 1e9), "The noise's deviation over the clip bound, in place of an epsilon.", Role.TRACED)
    calibration: str = setting("correct", rules.one_of(("correct", "published")), "`published` adds as much noise as the paper's code, which is more than epsilon needs.", Role.TRACED)
    clip: float = setting(0.1, rules.between(1e-12, 1e12), "The bound on the L2 norm of a user's update, until it adapts.", Role.TRACED | Role.TUNED)
    clip_quantile: float = setting(0.1, rules.FRACTION, "The share of updates that the bound adapts to leave unclipped. 0 keeps it fixed.", Role.TRACED | Role.TUNED)
    clip_learning_rate: float = setting(0.2, rules.between(0, 10), "How fast the bound adapts.", Role.TRACED | Role.TUNED)
    sampling: str = setting("poisson", rules.one_of(registry.SAMPLERS), "How cohorts are drawn and accounted.")
    noise_cohort_size: int = setting(0, rules.integer(0), "If not 0, simulate the noise of a cohort of this size.", Role.TRACED)
    population: int = setting(0, rules.integer(0, 10**10), "If not 0, simulate the noise of a deployment with this many users.", Role.TRACED)
    declared_population: int = setting(0, rules.integer(0, 10**10), "A public number of training users, or 0 for a noisy count.")
    declared_silos: int = setting(0, rules.integer(0, 10**6), "The public number of silos, each of which adds noise even without users.")
    noise: str = setting("independent", rules.one_of(registry.AGGREGATORS), "Whether noise is drawn afresh in each round, or correlated as in DP-FTRL.")
    trust: str = setting("central", rules.one_of(("central", *registry.WITHOUT_A_TRUSTED_SERVER)), "Who adds the noise.")
    bits: int = setting(16, rules.integer(2, 32), "The bits that a user sends for each coordinate under `distributed` trust.")
    secret_seed: bool | None = setting(None, rules.FLAG, "Whether to draw a secret, as a run without `seed` does. `false` without a seed is seed 0.")

    @property
    def enabled(self) -> bool:
        """Says whether users are clipped and noised, if only with a multiplier of 0."""
        return self.noise_multiplier is not None or math.isfinite(self.epsilon)


@dataclasses.dataclass(frozen=True)
class PersonalizeConfig:
    epochs: int = setting(0, rules.integer(0, 10**4), "The passes with which each held-out user fine-tunes the trained model.")
    learning_rate: float = setting(0.1, rules.NON_NEGATIVE, "The learning rate of that fine-tuning.")
    share: float = setting(0.5, rules.between(0.001, 0.999), "The part of a user's examples that it fine-tunes on.")


@dataclasses.dataclass(frozen=True)
class SweepConfig:
    grid: str = setting("", rules.TEXT, "What `sweep` varies, as `KEY=V1,V2 KEY=V1,V2`.")
    private_rates: str = setting("", rules.TEXT, "Private members take the best settings without privacy, with each of these factors (`0.5,0.1`) on the server's rate.")
    refit: bool = setting(False, rules.FLAG, "Search with the first seed, then train each choice with every seed and with `data.val_clients` back in training.")
    own_val: bool = setting(False, rules.FLAG, "Prefer the data's own validation split to `data.val_clients`.")
    trials: int = setting(0, rules.integer(0, 1000), "The mean number of runs in a random search, or 0 for the whole grid.")


@dataclasses.dataclass(frozen=True)
class EngineConfig:
    backend: str = setting("auto", rules.one_of(("auto", "cpu", "gpu", "tpu")), "The kind of device.")
    num_devices: int = setting(0, rules.integer(0), "How many devices to use, or 0 for all.")
    block_size: int = setting(0, rules.integer(0, 2**16), "The most users that a device trains at once. With 0, the memory decides.")
    remat: bool = setting(False, rules.FLAG, "Recompute a built-in backbone's blocks in the backward pass, to save memory.")
    compilation_cache: bool = setting(True, rules.FLAG, "Keep compiled programs in the cache.")
    coordinator: str = setting("", rules.TEXT, "Process 0's HOST:PORT, or `auto` on a TPU pod or under Slurm.")
    num_processes: int = setting(1, rules.integer(1, 2**16), "The processes that join a HOST:PORT coordinator.")
    process_id: int = setting(0, rules.integer(0, 2**16), "This process's number among them, from 0.")


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int | None = setting(None, rules.SEED, "A seed makes the run a reproducible experiment, which is never fit for release.", Role.TRACED)
    rounds: int = setting(100, rules.integer(1, 10**6), "The number of training rounds.")
    cohort_size: int = setting(100, rules.integer(1), "The expected number of users in a round.")
    algorithm: str = setting("fedopt", rules.or_own_code(rules.one_of(registry.METHODS), "NAME"), "The training method. `fedopt` is local SGD with a server optimiser.")
    eval_every: int = setting(10, rules.integer(0), "The rounds between validation scores. 0 scores only at the end.", Role.INCIDENTAL)
    score: str = setting("auto", rules.one_of(("auto", "accuracy", "balanced_accuracy", "auroc")), "The score of single-label data that chooses rounds and members.", Role.TRACED | Role.AFTERWARDS)
    keep: str = setting("last", rules.one_of(("last", "best")), "Keep the last round's model, or the best on validation data.", Role.TRACED | Role.AFTERWARDS)
    patience: int = setting(0, rules.integer(0), "Stop after this many validation scores without a gain. 0 never stops.", Role.TRACED | Role.AFTERWARDS)
    checkpoint_every: int = setting(0, rules.integer(0), "The rounds between checkpoints. 0 saves every 30 seconds, or less often if saving is slow.", Role.INCIDENTAL)
    tensorboard: bool = setting(False, rules.FLAG, "Also log to TensorBoard, which needs tensorboardX.", Role.INCIDENTAL)
    data: DataConfig = section(DataConfig)
    augment: AugmentConfig = section(AugmentConfig)
    model: ModelConfig = section(ModelConfig)
    client: ClientConfig = section(ClientConfig, Role.TUNED)
    server: ServerConfig = section(ServerConfig, Role.TUNED)
    head: HeadConfig = section(HeadConfig, Role.TUNED)
    privacy: PrivacyConfig = section(PrivacyConfig)
    personalize: PersonalizeConfig = section(PersonalizeConfig, Role.TRACED | Role.AFTERWARDS)
    sweep: SweepConfig = section(SweepConfig, Role.INCIDENTAL)
    engine: EngineConfig = section(EngineConfig, Role.INCIDENTAL)
    own: Mapping[str, Value] = dataclasses.field(default_factory=dict, hash=False)  # See `own_settings`.

    def flat(self) -> dict[str, Value]:
        """Returns the values by dotted key."""
        own = {own_settings.PREFIX + name: value for name, value in self.own.items()}
        return {key: functools.reduce(getattr, key.split("."), self) for key in SETTINGS} | own  # type: ignore[return-value]

    def changed(self, changes: Mapping[str, object]) -> "Config":
        """Returns a copy with these values by dotted key, each of which is checked."""
        config = self
        for key, value in changes.items():
            part, _, name = key.rpartition(".")
            value = checked(key, value)
            if part == "own":
                name, value = part, {**config.own, name: value}
            elif part:
                name, value = part, dataclasses.replace(getattr(config, part), **{name: value})
            config = dataclasses.replace(config, **{name: value})  # type: ignore[arg-type]
        return config

    def defining(self) -> dict[str, Value]:
        """Returns the settings that decide a run's result, without where its code is kept."""
        settings = {key: value for key, value in self.flat().items() if known(key).defining}
        if self.watches_validation:
            settings["eval_every"] = self.eval_every
        settings["seed"] = self.seed if self.secret else self.seed or 0
        settings["privacy.secret_seed"] = self.secret
        settings["model.layer"] = self.layer
        algorithm = "custom" if ":" in self.algorithm else self.algorithm
        return settings | {"algorithm": algorithm, "model.backbone": self.model.backbone_name}

    def shaping_the_rounds(self) -> dict[str, Value]:
        """Returns the `defining` settings, less those that only pick or score a round's model."""
        later = Role.AFTERWARDS | Role.INCIDENTAL
        return {k: v for k, v in self.defining().items() if not known(k).role & later}

    @property
    def secret(self) -> bool:
        """Says whether the seed is a secret. If not, the run is an experiment."""
        return self.seed is None if self.privacy.secret_seed is None else self.privacy.secret_seed

    @property
    def layer(self) -> int | str:
        """Returns `model.layer`, or what leaving it unset means."""
        return self.model.layer or _usual_layer(self.algorithm)

    @property
    def may_choose_layer(self) -> bool:
        """Says whether there are layers to choose among, and no setting that is made for one."""
        model, head = self.model, self.head
        is_tied = model.start or model.trainable or head.prompt or head.public_data
        has_layers = model.backbone_name not in ("none", "custom")
        return self.layer == "auto" and has_layers and not is_tied

    @property
    def for_release(self) -> bool:
        """Says whether the run must keep private facts out of its model, or be refused."""
        return self.secret and self.privacy.enabled

    @property
    def trains_on_images(self) -> bool:
        """Says whether the backbone computes in the rounds, and not only once for each image."""
        return self.model.tune != "head" or self.augment.enabled

    @property
    def watches_validation(self) -> bool:
        return self.keep == "best" or self.patience > 0


# fmt: on


def _usual_layer(algorithm: Value) -> str:
    return "auto" if algorithm == "whitened" else "last"


def _declared(kind: type, prefix: str, inherited: Role) -> Iterator[tuple[str, Setting]]:
    for field in dataclasses.fields(kind):
        key, about = prefix + field.name, field.metadata
        if "rule" in about:
            kinds = set(typing.get_args(field.type) or [field.type]) - {type(None)}
            declared = kinds.pop() if len(kinds) == 1 else object
            value_type, default = typing.cast(type, declared), typing.cast(Value, field.default)
            role = inherited | about["role"]
            yield key, Setting(value_type, default, about["rule"], about["meaning"], role)
        elif about:
            yield from _declared(type(field.default), f"{key}.", about["role"])


SETTINGS = dict(_declared(Config, "", Role.NONE))


def known(key: str) -> Setting:
    if key.startswith(own_settings.PREFIX):
        return own_settings.ANY
    if key not in SETTINGS:
        raise InputError(f"There is no config key {key!r}. {suggest(key, SETTINGS)}")
    return SETTINGS[key]


def checked(key: str, value: object) -> Value:
    if key.startswith(own_settings.PREFIX):
        return own_settings.plain(key, value)
    return known(key).checked(value, key)


def keys_of(*prefixes: str) -> frozenset[str]:
    """Returns the keys that begin with any of these, such as "client." or "privacy.clip"."""
    return frozenset(key for key in SETTINGS if key.startswith(prefixes))


def non_default(settings: Mapping[str, Value]) -> dict[str, Value]:
    changed = {key: value for key, value in settings.items() if value != known(key).default}
    if settings.get("privacy.secret_seed") == (settings.get("seed") is None):
        del changed["privacy.secret_seed"]  # That is what leaving it unset means.
    if settings.get("model.layer") == _usual_layer(settings.get("algorithm")):
        del changed["model.layer"]
    return changed


def is_tuned(key: str) -> bool:
    if key.startswith(own_settings.PREFIX):
        return True
    return key in SETTINGS and SETTINGS[key].role & (Role.TUNED | Role.REPORTED) == Role.TUNED
