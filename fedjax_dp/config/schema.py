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
    name: str = setting("", rules.or_empty(rules.one_of(("digits", "cifar100", "emnist", "flair"))), "The data set to use, downloaded if need be, when `data.path` is empty.", Role.LOCATION)
    path: str = setting("", rules.TEXT, "A file, a folder or `tfds:NAME`. The format is detected.", Role.LOCATION)
    input_column: str = setting("", rules.TEXT, "The column of images or features. Empty: detected.", Role.LOCATION)
    label_column: str = setting("", rules.TEXT, "The column of labels. Empty: detected. FLAIR has `labels` and `fine_grained_labels`.", Role.LOCATION)
    label_separators: str = setting("|;,", rules.TEXT, "The characters that separate several labels in a cell of text, which may include a space.", Role.LOCATION)
    client_column: str = setting("", rules.TEXT, "The column of user ids. Empty: detected.", Role.LOCATION)
    silo_column: str = setting("", rules.TEXT, "The column of the sites that hold the users. In an .npz, NAME stands for the arrays `train_NAME` and so on.", Role.LOCATION)
    classes: str = setting("", rules.TEXT, "The class names, as a row of CSV such as `cat,dog`. Examples with only other labels are left out. Empty: the data's own.", Role.LOCATION)
    split_column: str = setting("", rules.TEXT, "The column of splits, or several flags or lists of images. Empty: detected.", Role.LOCATION)
    split_values: str = setting("", rules.TEXT, "What the split column's values mean, as `0=train,1=val,2=test`. `skip` leaves rows out.", Role.LOCATION)
    label_values: str = setting("", rules.TEXT, "What some labels mean, as `-1=0` for an uncertain one. `skip` leaves rows out.", Role.LOCATION)
    layout: str = setting("", rules.TEXT, "What each level of folders is, as `{split}/{label}/{user}`. A level may be `{silo}`, and `*` skips one. Empty: detected.", Role.LOCATION)
    encoding: str = setting("utf-8", rules.TEXT, "The encoding of text tables, such as `cp1251` or `shift_jis`.", Role.LOCATION)
    window: str = setting("", rules.TEXT, "The values of an image of over 8 bits that become black and white, as `LOW,HIGH`. Empty: 0 to 65,535, or for floats 0 to 1 or 255.", Role.LOCATION)
    bit_depth: int = setting(0, rules.integer(0, 16), "The significant bits of 16-bit images. 12 is `data.window=0,4095`, with higher values refused. 0: all.", Role.LOCATION)
    multi_label: bool | None = setting(None, rules.FLAG, "Whether an example may have several labels. `false` leaves out the examples that have several or none. Unset: as the data has it.", Role.LOCATION)
    mixed_sizes: bool = setting(False, rules.FLAG, "Resize each image file by itself as it is decoded, even if all are small and of one size.", Role.LOCATION)
    user_ids: str = setting("checked", rules.one_of(("checked", "merged", "as_given")), "`checked` refuses to release a model if one person seems to be several users. `merged` takes ids such as `Ana7` and `ana7` for one user. `as_given` states that nobody is in two users.", Role.LOCATION)
    partition: str = setting("natural", rules.one_of(("natural", "iid", "dirichlet", "pachinko", "shards")), "`natural` uses the data's own user ids; the others simulate users.")
    num_clients: int = setting(0, rules.integer(0), "Users to simulate. Not used by `natural`.")
    alpha: float = setting(0.1, rules.between(1e-6, 1e6), "Dirichlet concentration over classes, or over coarse labels under `pachinko`.")
    beta: float = setting(10.0, rules.between(1e-6, 1e6), "Pachinko's concentration over the fine labels of a coarse label.")
    classes_per_client: int = setting(2, rules.integer(1), "The classes that each user holds under `shards`.")
    size_skew: float = setting(0.0, rules.between(0, 10), "The sigma of simulated users' log-normal sizes. 0: equal sizes.")
    val_clients: int = setting(0, rules.integer(0), "Users to hold out for validation, in place of the data's own validation split.")
    test_clients: int = setting(0, rules.integer(0), "Users to hold out for testing, for data without a test split.")
    partition_seed: int = setting(0, rules.SEED, "Seeds the partition and the choice of held-out users.")


@dataclasses.dataclass(frozen=True)
class AugmentConfig:
    crop: bool = setting(False, rules.FLAG, "Resize each training image to 256/224 of the image size, and take a random crop.")
    flip: str = setting("none", rules.one_of(("none", "horizontal", "both")), "Flip each training image at random.")

    @property
    def enabled(self) -> bool:
        return self.crop or self.flip != "none"


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    backbone: str = setting("resnet18", rules.or_own_code(rules.or_checkpoint(rules.one_of(_BACKBONES)), "FUNCTION"), "The pretrained network. `none` is for inputs that are features already, and `custom` for a backbone passed in from Python.")
    weights: str = setting("", rules.TEXT, "The backbone's pretrained weights: a Hugging Face id, or a local file or folder. Empty: the backbone's default.", Role.LOCATION)
    image_size: int = setting(224, rules.integer(8, 1024), "The side, in pixels, to which images are resized.")
    tune: str = setting("head", rules.one_of(("head", "film", "all", "lora", "ffa_lora", "custom")), "What is trained besides the head: nothing (`head`), the norms' scales and biases (`film`), every weight, LoRA adapters, only their B (`ffa_lora`), or what `model.trainable` matches.")
    layer: int | str | None = setting(None, rules.LAYER, "What the head reads, and where the backbone is cut: `last`, the number of a stage or block, or `auto`, which chooses within the run's budget. Unset: that of `model.start`, `auto` for `whitened`, and else `last`.")
    trainable: str = setting("", rules.PATTERN, "The pattern for the paths of the backbone parameters to train, under `model.tune=custom`.")
    lora_rank: int = setting(4, rules.integer(1, 256), "The rank of the LoRA adapter on each attention projection.")
    pre_logits: bool = setting(False, rules.FLAG, "Keep ViT-B's last dense layer and tanh, as the paper does. Other backbones have none.")
    dtype: str = setting("float32", rules.one_of(("float32", "bfloat16")), "The precision of the backbone's matrix products, also for a head's features. The residual stream, norms, deltas and noise are always float32.")
    resize: str = setting("auto", rules.one_of(("auto", "whole", "center_crop")), "Use the whole image or its centre. `auto`: as the backbone expects.")
    start: str = setting("", rules.TEXT, "A run folder or model file whose trained weights this run starts from.", Role.LOCATION)
    start_is_public: bool = setting(False, rules.FLAG, "Declares that the data behind `model.start` needs no protection.")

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
    epochs: int = setting(1, rules.integer(1, 10**4), "How many passes a user makes over its examples in a round.")
    batch_size: int = setting(16, rules.integer(1), "The batch size of local SGD. A user's last batch may be shorter.")
    max_examples: int = setting(512, rules.integer(1), "The most examples that a user trains on in a round. A larger user takes a fresh random sample each time.")
    clip_norm: float = setting(0.0, rules.NON_NEGATIVE, "The bound on the norm of each tensor's gradient at each local step, which is for stability and gives no privacy. 0: none.", Role.TRACED | Role.OFF_AT_ZERO)
    proximal: float = setting(0.0, rules.NON_NEGATIVE, "FedProx's mu, which pulls a user's model towards the server's. 0: none.", Role.TRACED)
    dropout: float = setting(0.0, rules.between(0, 0.99), "The chance that a sampled user sends nothing. Epsilon takes no credit for it.", Role.REPORTED)


@dataclasses.dataclass(frozen=True)
class ServerConfig:
    optimizer: str = setting("adam", rules.one_of(("adam", "yogi", "adagrad", "sgd")), "The optimiser that applies a round's mean update. `sgd` at a learning rate of 1 is FedAvg.")
    learning_rate: float = setting(0.01, rules.NON_NEGATIVE, "The server optimiser's learning rate, at the peak of its schedule.", Role.TRACED)
    schedule: str = setting("constant", rules.one_of(("constant", "cosine", "linear")), "How the server's learning rate changes. `cosine` and `linear` decay towards 0 after the warm-up.")
    warmup_rounds: int = setting(0, rules.integer(0), "The rounds over which the server's learning rate rises linearly to its peak.")
    beta1: float = setting(0.9, rules.FRACTION, "The decay rate of the first moment in Adam and Yogi.", Role.TRACED)
    beta2: float = setting(0.999, rules.FRACTION, "The decay rate of the second moment in Adam and Yogi.", Role.TRACED)
    eps: float = setting(1e-8, rules.between(1e-16, 1e16), "The constant in the denominator of Adam, Yogi and Adagrad, which bounds the step where updates are small.", Role.TRACED)
    eps_placement: str = setting("corrected", rules.one_of(("corrected", "uncorrected")), "Whether Adam adds `eps` after its bias correction (optax) or before it (Keras and the paper).")
    momentum: float = setting(0.0, rules.FRACTION, "The momentum of the server's `sgd`.", Role.TRACED)
    weight_decay: float = setting(0.0, rules.NON_NEGATIVE, "The server's decoupled weight decay, which pulls the trained tensors towards 0.", Role.TRACED)


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    rounds: int = setting(0, rules.integer(0, 10**5), "The number of gradient rounds in `whitened`. 0: chosen from the population.")
    cohort_size: int = setting(0, rules.integer(0), "The expected size of Poisson cohorts for the stages of `whitened` and `closed_form`. 0: everyone.", Role.REPORTED)
    step: float = setting(1.0, rules.POSITIVE, "A factor on the step size that `whitened` chooses.", Role.TRACED)
    ridge: float = setting(1.0, rules.POSITIVE, "A factor on what is added to the covariance's eigenvalues before whitening.", Role.TRACED)
    whitening_share: float = setting(0.12, rules.between(0.001, 0.999), "The part of the head's privacy budget that goes to the features' mean and covariance. They take less under heavy noise, or with public data.", Role.TRACED)
    public_data: str = setting("", rules.TEXT, "Unlabelled public images or features, in any form that `predict` reads, for the whitening.", Role.LOCATION | Role.REPORTED)
    prompt: str = setting("", rules.TEXT, "A template such as `a photo of a {}.`, with which the backbone's text tower turns the class names into the first head. Empty: the head starts at zero.", Role.REPORTED)
    share: float = setting(0.8, rules.between(0.001, 0.999), "The head's part of the privacy budget, when `model.tune` adds rounds of `fedopt` after it.", Role.TRACED)


@dataclasses.dataclass(frozen=True)
class PrivacyConfig:
    epsilon: float = setting(8.0, rules.EPSILON, "The user-level epsilon of the whole run. `inf` trains without privacy.", Role.TRACED)
    delta: float | None = setting(None, rules.DELTA, "The delta that goes with epsilon. Unset: the smaller of 1e-5 and N^-1.1, for N training users.", Role.TRACED)
    paper_delta: bool = setting(False, rules.FLAG, "Take N^-1.1 for an unset delta even where that is above 1e-5, as the paper does.", Role.TRACED)
    noise_multiplier: float | None = setting(None, rules.between(0, 1e9), "The noise's standard deviation over the clip bound. When it is set, epsilon is derived from it.", Role.TRACED)
    calibration: str = setting("correct", rules.one_of(("correct", "published")), "How the noise is found from epsilon. `published` adds as much as the paper's released code, which is more than epsilon needs.", Role.TRACED)
    clip: float = setting(0.1, rules.between(1e-12, 1e12), "The bound on the L2 norm of a user's update. With adaptive clipping, it is the bound in the first round.", Role.TRACED | Role.TUNED)
    clip_quantile: float = setting(0.1, rules.FRACTION, "The share of updates that the bound adapts to leave unclipped. 0 keeps it fixed.", Role.TRACED | Role.TUNED)
    clip_learning_rate: float = setting(0.2, rules.between(0, 10), "The learning rate of the adaptive clip bound.", Role.TRACED | Role.TUNED)
    sampling: str = setting("poisson", rules.one_of(registry.SAMPLERS), "How cohorts are drawn and accounted.")
    noise_cohort_size: int = setting(0, rules.integer(0), "A larger cohort size, whose noise level the run simulates. 0: no simulation.", Role.TRACED)
    population: int = setting(0, rules.integer(0, 10**10), "Train with the noise that a deployment of this many users would have. 0: the data's own.", Role.TRACED)
    declared_population: int = setting(0, rules.integer(0, 10**10), "A public figure that stands for the number of training users in the sampling rate, the default delta, the divisor and the model file. 0: a noisy count, or in an experiment the true one.")
    declared_silos: int = setting(0, rules.integer(0, 10**6), "The public number of silos under `privacy.trust=silo`, each of which adds noise even if it has no users. 0: the data's own, which only an experiment may use.")
    noise: str = setting("independent", rules.one_of(registry.AGGREGATORS), "Whether the Gaussian noise is drawn afresh in each round, or correlated over the rounds as in DP-FTRL (`blt`).")
    trust: str = setting("central", rules.one_of(("central", *registry.WITHOUT_A_TRUSTED_SERVER)), "Who adds the noise: the server, each silo in full, the users in shares under secure aggregation, or each user in full.")
    bits: int = setting(16, rules.integer(2, 32), "The bits for each coordinate that a user sends, under `privacy.trust=distributed`.")
    secret_seed: bool | None = setting(None, rules.FLAG, "Whether to draw a secret of 256 bits in place of `seed`. Unset: yes, unless `seed` is given. `false` without a seed is seed 0.")

    @property
    def enabled(self) -> bool:
        """Says whether users are clipped and noised, if only with a multiplier of 0."""
        return self.noise_multiplier is not None or math.isfinite(self.epsilon)


@dataclasses.dataclass(frozen=True)
class PersonalizeConfig:
    epochs: int = setting(0, rules.integer(0, 10**4), "How many passes each held-out user makes over a share of its own examples, after training. 0: no personalisation.")
    learning_rate: float = setting(0.1, rules.NON_NEGATIVE, "The learning rate of the local SGD that personalises the model.")
    share: float = setting(0.5, rules.between(0.001, 0.999), "The part of a user's examples that it fine-tunes on. It is scored on the rest.")


@dataclasses.dataclass(frozen=True)
class SweepConfig:
    grid: str = setting("", rules.TEXT, "What `sweep` varies, as `KEY=V1,V2 KEY=V1,V2`. Only `sweep` reads the `sweep` settings.")
    private_rates: str = setting("", rules.TEXT, "Factors on the server's learning rate, as `0.5,0.1`. Private members then take the best settings found without privacy, with each factor in turn.")
    refit: bool = setting(False, rules.FLAG, "Search with the first seed only. Then train each choice with every seed, and with the `data.val_clients` back in training.")
    own_val: bool = setting(False, rules.FLAG, "If the data has a validation split, use that and hold out no `data.val_clients`.")
    trials: int = setting(0, rules.integer(0, 1000), "The mean number of runs of a random search over the grid, whose epsilon includes the choice. 0: the whole grid.")


@dataclasses.dataclass(frozen=True)
class EngineConfig:
    backend: str = setting("auto", rules.one_of(("auto", "cpu", "gpu", "tpu")), "The kind of device to train on. Naming one that is absent is an error.")
    num_devices: int = setting(0, rules.integer(0), "How many devices to use. 0: all of them.")
    block_size: int = setting(0, rules.integer(0, 2**16), "The most users that a device trains at once. 0: chosen from the memory.")
    remat: bool = setting(False, rules.FLAG, "Compute a built-in backbone's blocks again in the backward pass, to save memory.")
    compilation_cache: bool = setting(True, rules.FLAG, "Keep compiled programs in the cache folder.")
    coordinator: str = setting("", rules.TEXT, "The address that joins several processes: HOST:PORT of process 0, or `auto` on a TPU pod or under Slurm.")
    num_processes: int = setting(1, rules.integer(1, 2**16), "The number of processes that join a HOST:PORT coordinator.")
    process_id: int = setting(0, rules.integer(0, 2**16), "This process's number, from 0, among those that join a HOST:PORT coordinator.")


@dataclasses.dataclass(frozen=True)
class Config:
    seed: int | None = setting(None, rules.SEED, "Seeds the cohorts, the local shuffling and the noise, for a reproducible experiment that is never fit for release. Unset: a secret is drawn.", Role.TRACED)
    rounds: int = setting(100, rules.integer(1, 10**6), "The number of training rounds.")
    cohort_size: int = setting(100, rules.integer(1), "The number of users in a round. Under Poisson sampling, it is the expected number.")
    algorithm: str = setting("fedopt", rules.or_own_code(rules.one_of(registry.METHODS), "NAME"), "The training method: local SGD with a server optimiser (`fedopt`), a private head on whitened features (`closed_form`, `whitened`), MimeLite, SCAFFOLD, or your own.")
    eval_every: int = setting(10, rules.integer(0), "The rounds between scores on the validation data. 0: only at the end.", Role.INCIDENTAL)
    score: str = setting("auto", rules.one_of(("auto", "accuracy", "balanced_accuracy", "auroc")), "The score of single-label data that chooses rounds and members. `auto`: accuracy, or AUROC where one class has over 80% of the validation rows.", Role.TRACED | Role.AFTERWARDS)
    keep: str = setting("last", rules.one_of(("last", "best")), "Export the last round's model, or the one with the best validation score.", Role.TRACED | Role.AFTERWARDS)
    patience: int = setting(0, rules.integer(0), "Stop after this many validation scores without a gain. Only a score that follows a step counts. 0: never.", Role.TRACED | Role.AFTERWARDS)
    checkpoint_every: int = setting(0, rules.integer(0), "The rounds between checkpoints. 0: every 30 seconds, or ten times as long as the last one took.", Role.INCIDENTAL)
    tensorboard: bool = setting(False, rules.FLAG, "Also log to the run folder's `tensorboard` subfolder, which needs tensorboardX.", Role.INCIDENTAL)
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
        """Says whether there are layers to choose among. A start or a prompt is tied to one."""
        has_layers = self.model.backbone_name not in ("none", "custom")
        return self.layer == "auto" and has_layers and not (self.model.start or self.head.prompt)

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
