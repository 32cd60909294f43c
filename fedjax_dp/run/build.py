"""The parts of a run: its data, its model and stages, its plan, and its job.

`train.py` calls these in order. Features may take hours to extract, so that waits for `make_job`,
when nothing else can be refused.
"""

import dataclasses
import functools
import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax

from fedjax_dp import files
from fedjax_dp.aliases import Json, Params
from fedjax_dp.config import own_settings
from fedjax_dp.config.loading import ConfigSource, resolve
from fedjax_dp.config.schema import Config
from fedjax_dp.data.dataset import Dataset, describe, federate
from fedjax_dp.data.store import ClientData, Store
from fedjax_dp.engine import hosts, memory
from fedjax_dp.engine.computation import Computation, Hyper, Traffic
from fedjax_dp.engine.executors.base import Executor
from fedjax_dp.engine.executors.resident import ResidentFeatures
from fedjax_dp.engine.executors.shared import SharedBatches
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Layout, Limits
from fedjax_dp.engine.round import Job, Member, Placement
from fedjax_dp.errors import InputError
from fedjax_dp.ingest.loading import InMemory, load_store
from fedjax_dp.methods import correction
from fedjax_dp.methods.method import Workload, vector_shapes
from fedjax_dp.methods.whitened import choice
from fedjax_dp.models import tuning
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.privacy import calibration, count
from fedjax_dp.privacy.count import Count
from fedjax_dp.privacy.plan import Plan, Stage
from fedjax_dp.run import settings
from fedjax_dp.run.model import features, public_data, start, workloads
from fedjax_dp.run.model.network import Network, load_network

# The data.


class Data(NamedTuple):
    """Everything that a run reads, except for pretrained weights.

    Attributes:
        store: the converted files.
        dataset: their training users, and any validation and test data.
        public: the unlabelled inputs of `head.public_data`.
        start: the earlier model or the class names that the run starts from, if not from zero.
        count: the noisy number of training users, if the true one is private.
        weights_digest: of the backbone in a run that resumes, or in the start. Its preprocessing is
            kept, even where a new run would read the checkpoint's files otherwise.
    """

    store: Store
    dataset: Dataset
    public: public_data.PublicInputs | None
    start: start.Start | None
    count: Count | None = None  # type: ignore[assignment]
    weights_digest: str = ""

    def as_stored(self, record: Json) -> "Data":
        """Returns this with the count and the backbone of a run's run.json."""
        stored, digest = record.get("count"), record["contents"].get("the weights", "")
        return self._replace(count=Count(*stored) if stored else None, weights_digest=digest)


def describe_data(config: ConfigSource) -> Json:
    """Converts and partitions a config's data, without training.

    Args:
        config: anything that `load_config` takes or returns.

    Returns:
        What `fedjax-dp data --json` prints: how the data was read, its classes and its splits.
    """
    how = resolve(config).data
    return describe(federate(load_store(how), how))


@hosts.share_errors()
def load_data(
    config: Config,
    source: Store | InMemory | None = None,
    *,
    secret: int | None = None,
    count_epsilon: float | None = None,
    record: Json | None = None,
) -> Data:
    """Reads the data, forms its users, and counts them.

    Args:
        config: of the run.
        source: the data, if it is in memory or converted already.
        secret: keys the noise of the count. By default, a new one is drawn.
        count_epsilon: what the count may cost, if not the config's own share. A sweep shares one.
        record: the run.json of a run that resumes, which keeps its count or its lack of one.
    """
    store = source if isinstance(source, Store) else load_store(config.data, source)
    dataset = federate(store, config.data)
    if dataset.holds_images and config.model.backbone == "none":
        raise InputError("The data holds images, so it needs a model.backbone other than none.")
    if not dataset.holds_images and config.model.backbone != "none":
        raise InputError(
            "The data holds feature vectors, not images. Pass --config.model.backbone=none and "
            "--config.model.tune=head, or save images with the shape [N, H, W, C]."
        )
    if config.privacy.enabled and config.privacy.trust == "silo" and not dataset.silos:
        raise InputError(
            "privacy.trust=silo needs each training user's site. Name their column with "
            "data.silo_column, or their folders with {silo} in data.layout."
        )
    uses_public = config.head.public_data and "head.public_data" not in settings.idle(config)
    public = public_data.read(config.head.public_data, config.data) if uses_public else None
    first = start.find(config, dataset)
    data = Data(store, dataset, public, first, weights_digest=first.weights_digest if first else "")
    if record:
        return data.as_stored(record)
    epsilon = count.count_epsilon(config.privacy) if count_epsilon is None else count_epsilon
    if not (config.secret and epsilon) or has_public_population(config, data):
        return data
    users, secret = dataset.splits["train"].num_clients, secret or secrets.randbits(256)
    return data._replace(count=count.draw_count(users, epsilon, secret, dataset.digests))


def has_public_population(config: Config, data: Data) -> bool:
    """Says whether the true number of users is known without the data."""
    return config.data.partition != "natural" or data.store.built_in


# The model and its stages.


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """The data, the model and the compiled programs, which the runs of a sweep share if they can.

    Such runs differ only in plain numbers, such as a learning rate or epsilon, which
    `config/schema.py` marks as `TRACED`.

    Attributes:
        config: that of any one of those runs.
        network: the pretrained backbone, or None if the data is features already.
        head: a linear head alone, on the features that the pretrained backbone gives.
        whole: all that the run trains and exports. If that is only the head, this is `head`.
        executors: one for each stage, which runs its computation on the devices.
        extract: gives the features of some images.
        pilots: the features of the layers that the run chooses among, if it does. Until it has
            chosen, all else is for the last layer.
        spare_layers: those that later runs may read, which any extraction includes.
    """

    config: Config
    data: Data
    hardware: Hardware
    network: Network | None
    head: Workload
    whole: Workload
    executors: tuple[Executor, ...] = ()
    extract: workloads.Extract = features.cached_features
    pilots: Workload | None = None
    spare_layers: frozenset[int] = frozenset()
    _at_layers: dict[int | str, "Setup"] = dataclasses.field(default_factory=dict, init=False)

    @property
    def params(self) -> Params:
        """The first values of all that is trained."""
        return self.whole.model.params

    def first_params(self, stage: Stage) -> Params:
        """Returns the first values of all that `stage` works on."""
        return choice.first_params(self.workload_of(stage)) if stage.chooses_layer else self.params

    def workload_of(self, stage: Stage) -> Workload:
        if stage.chooses_layer:
            assert self.pilots
            return self.pilots
        return self.head if stage.on_pretrained_features else self.whole

    def users_of(self, stage: Stage) -> ClientData:
        """Returns the training users, with their examples as `stage` takes them."""
        if stage.chooses_layer:
            return self._pilots_users
        return (self.feature_splits if stage.on_pretrained_features else self.splits)["train"]

    def at_layer(self, layer: int | str) -> "Setup":
        """Returns the setup with which a run goes on once it has chosen `layer`."""
        assert self.network
        if (network := self.network.at(layer)).layers == self.network.layers:
            return self
        if layer not in self._at_layers:
            model = _with_network(self.config, self.data, self.hardware, network, self.spare_layers)
            model = dataclasses.replace(model, pilots=self.pilots, executors=self.executors)
            self._at_layers[layer] = with_executors(model)
        return self._at_layers[layer]

    def _extracted(self, splits: workloads.Splits, network: Network | None) -> workloads.Splits:
        if network is None:
            return splits
        cache = workloads.FeatureCache(network, self.hardware, self.spare_layers, self.extract)
        return cache.of_splits(splits)

    @functools.cached_property
    def _pilots_users(self) -> ClientData:
        assert self.network
        network = self.network._replace(layers=choice.candidates(self.network.depth))
        return self._extracted({"train": self.data.dataset.splits["train"]}, network)["train"]

    @functools.cached_property
    def feature_splits(self) -> workloads.Splits:
        """The splits as `head` takes them. They are extracted, or found in the cache."""
        return self._extracted(self.data.dataset.splits, self.network)

    @functools.cached_property
    def splits(self) -> workloads.Splits:
        """The splits as `whole` takes them."""
        if self.whole.on_features:
            return self.feature_splits
        return workloads.decoded_once(self.data.dataset.splits, self.network)

    @functools.cached_property
    def forward(self) -> Forward:
        """The whole model's compiled forward pass, for scoring."""
        splits = self.data.dataset.splits
        rows = max((len(splits[name].rows) for name in splits if name != "train"), default=1)
        return workloads.forward(self.whole.model, self.whole.row, self.hardware, rows)

    @functools.cached_property
    def public_overlap(self) -> bool:
        """Says whether some of `head.public_data` is in the training data too."""
        public = self.head.public
        return public is not None and public_data.overlaps(public, self.feature_splits["train"])


@hosts.share_errors()
def set_up(
    config: Config,
    data: Data,
    hardware: Hardware,
    backbone: Backbone | None = None,
    other_layers: Collection[int | str] = (),
) -> Setup:
    """Loads the model, and builds each stage of the method for it. Nothing is compiled yet.

    `other_layers` are the values of `model.layer` in later runs on the same images.
    """
    stages_of(config, data)  # It refuses an impossible cohort before any weights are loaded.
    return with_executors(load_model(config, data, hardware, backbone, other_layers))


def load_model(
    config: Config,
    data: Data,
    hardware: Hardware,
    backbone: Backbone | None = None,
    other_layers: Collection[int | str] = (),
) -> Setup:
    """Loads the backbone, puts a head on it, and gives both their first values."""
    memory.release_old_programs()
    model = config.model
    if model.start and data.start and model.layer in (None, "auto"):
        model = dataclasses.replace(model, layer=data.start.layer)
    network = load_network(
        model, config.augment, hardware, config.engine.remat, backbone, data.weights_digest
    )
    if not network:
        return _with_network(config, data, hardware, None)
    candidates, spare = choice.candidates(network.depth), set[int]()
    for layer in (model.layer or config.layer, *other_layers):
        if layer == "auto":
            spare.update(candidates)
        elif isinstance(layer, str) or layer <= network.depth:  # A higher one is refused in turn.
            spare.update(network.at(layer).layers)
    setup = _with_network(config, data, hardware, network, frozenset(spare))
    if not stages_of(config, data)[0].chooses_layer:
        return setup
    widths = network._replace(layers=candidates).widths()
    parts = tuple(workloads.on_features(data.dataset, width, whitens=True) for width in widths)
    pilots = workloads.on_features(data.dataset, sum(widths))._replace(parts=parts)
    return dataclasses.replace(setup, pilots=pilots)


def _with_network(
    config: Config,
    data: Data,
    hardware: Hardware,
    network: Network | None,
    spare_layers: frozenset[int] = frozenset(),
) -> Setup:
    first = data.start.tensors(network) if data.start else {}
    method, width = settings.method_of(config), workloads.feature_width(data.dataset, network)
    method.check_model(width, first if config.model.start else None)

    head = workloads.on_features(data.dataset, width, method.whitens)
    if data.public:
        head = head._replace(public=public_data.features_of(data.public, network, hardware, width))
    if not network or network.runs_once:
        head = whole = start.with_initial_params(head, first)
    else:
        head = start.with_initial_params(head, tuning.held(first))  # Only a whitening or a prompt.
        whole = workloads.on_images(data.dataset, network, method.whitens)
        whole = start.with_initial_params(whole, first)
    return Setup(config, data, hardware, network, head, whole, spare_layers=spare_layers)


def with_executors(setup: Setup) -> Setup:
    """Builds each stage's computation for the model, and picks its executor."""
    config, hardware, executors = setup.config, setup.hardware, []
    users = setup.data.dataset.splits["train"].num_clients
    for index, stage in enumerate(stages_of(config, setup.data)):
        if stage.chooses_layer and setup.executors:  # They are the same whatever is chosen.
            executors.append(setup.executors[index])
            continue
        assert stage.computation
        workload = setup.workload_of(stage)
        computation = stage.computation(workload)
        if tuning.PROMPT_KERNEL in workload.model.frozen:  # The head began from the class names.
            computation = correction.shrink_steps_by_noise(computation)
        if not any(computation.traffic):
            trained = tuning.count_parameters(None, workload.model.params)["trainable"]
            computation = computation._replace(traffic=Traffic(sent=trained, received=trained))
        memory.require_room_for_states(_state_bytes(config, computation, workload), users, hardware)
        executors.append(make_executor(config, computation, workload, hardware))
    return dataclasses.replace(setup, executors=tuple(executors))


def make_executor(
    config: Config, computation: Computation, workload: Workload, hardware: Hardware
) -> Executor:
    """Picks the fastest executor for `computation`, by the settings and the hardware alone."""
    batching, max_examples = computation.batching, config.client.max_examples
    # How many users, and examples, a device takes at once. `engine.block_size` overrides the users.
    limits = fitting = workloads.training_limits(workload, hardware)
    if users := config.engine.block_size:
        batch_size = (batching and batching.batch_size) or max_examples
        limits = Limits(users, max(fitting.examples, users * batch_size))
    parts = computation, workload.model.frozen, hardware
    if computation.init_user:
        most = memory.lanes_for_states(_state_bytes(config, computation, workload), hardware)
        return VmappedUsers(*parts, limits._replace(users=min(limits.users, most)), max_examples)
    # A shared batch holds a copy of the trained tensors for each example. So the device must have
    # room for as many copies (`fitting.users`) as examples.
    if computation.local_steps and config.model.tune != "all" and fitting.users >= fitting.examples:
        return SharedBatches(*parts, limits._replace(examples=fitting.examples), max_examples)
    if batching and workload.on_features and jax.process_count() == 1:
        return ResidentFeatures(*parts, limits, max_examples)
    return VmappedUsers(*parts, limits, max_examples)


def _state_bytes(config: Config, computation: Computation, workload: Workload) -> int:
    """Counts the bytes that one user keeps between its turns."""
    if not computation.init_user:
        return 0
    hyper = Hyper(config.client, config.server, config.head, config.rounds)
    shapes = jax.eval_shape(computation.init_user, workload.model.params, hyper)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


# The plan.


def make_plan(
    config: Config, data: Data, setup: Setup | None = None, record: Json | None = None
) -> Plan:
    """Calibrates the noise of all stages to one budget.

    Args:
        config, data: of the run.
        setup: its model. Without one the plan has its epsilon but cannot be run, which lets a sweep
            check every member before it loads any model.
        record: the run.json of a run that resumes. It keeps the rounds and the noise that it had.
    """
    stages, saved = stages_of(config, data), None
    if record:
        pairs = zip(stages, record.get("rounds") or [s.rounds for s in stages], strict=True)
        stages = [dataclasses.replace(stage, rounds=rounds) for stage, rounds in pairs]
        correlation = tuple(map(tuple, record.get("correlation", ())))
        saved = calibration.SavedNoise(record["noise_multipliers"], correlation)
    counted = used_count(config, data)
    plan = calibration.make_plan(stages, config.privacy, saved, counted.epsilon if counted else 0.0)
    if setup and plan.stages[0].aggregator.needs_length:  # Secure aggregation encodes the vectors.
        hyper, encoded = Hyper(config.client, config.server, config.head), []
        for stage, executor in zip(plan.stages, setup.executors, strict=True):
            workload = setup.workload_of(stage)
            shapes = vector_shapes(executor.computation, workload, setup.first_params(stage), hyper)
            encoded.append(stage.with_length(sum(leaf.size for leaf in jax.tree.leaves(shapes))))
        plan = dataclasses.replace(plan, stages=tuple(encoded))
    earlier = data.start.earlier if data.start else ()
    if all(guarantee.as_executed.private for guarantee in earlier):
        return plan
    return dataclasses.replace(plan, start_is_unprotected=True)


def used_count(config: Config, data: Data) -> Count | None:
    """Returns the noisy count, unless the run has a declared population or no use for one."""
    privacy, users = config.privacy, data.dataset.splits["train"].num_clients
    simulates = privacy.enabled and (privacy.population or privacy.noise_cohort_size)
    if not data.count or privacy.declared_population or simulates:
        return None
    return count.as_population(data.count, _method_stages(config, data, users))


def stages_of(config: Config, data: Data) -> list[Stage]:
    """Asks the method for its stages, which have no executor, data or calibrated noise yet.

    Each is fitted here to the dropout, the silos and the public population.
    Under `privacy.population` it is that of the larger deployment, run on the users at hand.
    """
    counted, true_users = used_count(config, data), data.dataset.splits["train"].num_clients
    stated = counted.users if counted else config.privacy.declared_population
    users = stated or true_users
    population = (config.privacy.enabled and config.privacy.population) or users
    if population < users:
        raise InputError(
            f"privacy.population is {population:,}, and the data has {users:,} training users. "
            "It simulates a larger deployment: raise it, or set it to 0."
        )
    stages = []
    for stage in _method_stages(config, data, population):
        stage = stage.on_fewer_users(users).with_dropout(config.client.dropout)
        stage = stage.in_silos(_silos(config, data))
        stages.append(stage.drawing_from(true_users) if stated else stage)
    return stages


def _method_stages(config: Config, data: Data, population: int) -> list[Stage]:
    method_config = settings.method_config(config)._replace(
        classes=len(data.dataset.class_names),
        earlier=data.start.earlier if data.start else (),
        silos=_silos(config, data),
    )
    stages = settings.method_of(config).stages(method_config, population)
    return choice.before(stages, method_config, population) if config.may_choose_layer else stages


def _silos(config: Config, data: Data) -> int:
    return config.privacy.declared_silos or len(data.dataset.silos)


# The job.


def member_of(config: Config, plan: Plan, fingerprint: str) -> Member:
    """Gives a run the form in which the engine takes it. The `fingerprint` keys its noise."""
    hypers = []
    for stage in plan.stages:
        steps = stage.steps or stage.rounds
        hyper = Hyper(config.client, config.server, config.head, steps, stage.noise_on_mean)
        turnout = stage.sampler.rate * (1 - stage.sampler.dropout)
        hyper = dataclasses.replace(hyper, turnout=turnout, own=own_settings.traced(config.own))
        users = float(stage.sampler.population)  # Declared or noisily counted, unless it is known.
        hypers.append(dataclasses.replace(hyper, users=users, rounds_a_step=stage.rounds // steps))
    return Member(plan, hypers, fingerprint)


def make_job(
    setup: Setup, members: Sequence[Member], seed: int, layouts: Sequence[Layout] = ()
) -> Job:
    """Puts runs of one seed side by side. A single run is a job of one member.

    `layouts` are the shapes of a run that resumes, since others would change its last bits.
    """
    placements = []
    for index, stage in enumerate(members[0].plan.stages):
        executor, users = setup.executors[index], setup.users_of(stage)
        layout = layouts[index] if layouts else executor.lay_out(users, stage.sampler.cohort_size)
        placements.append(Placement(executor, users, layout, executor.computation.traffic.sent))
    config, data = setup.config, setup.data
    if config.model.start and data.start:  # Its cohorts must not be those of the start again.
        seed = int(files.digest([seed, data.start.digest, config.model.start_is_public]), 16)
    return Job(placements, members, seed)
