"""Builds a run from its config, in five steps that are taken once and in this order.

1.  data   = load_data(config)                      read it, form users, hold some out
2.  model  = load_model(config, data, hardware)     the backbone and a linear head
3.  stages = build_stages(config, data, model)      what users and the server compute
    setup  = Setup(config, data, model, stages)     `set_up` takes steps 2 and 3 and returns this
4.  plan   = make_plan(config, data, stages)        the noise that keeps them within the budget
5.  job    = make_job(setup, load_inputs(setup), [member_of(config, plan, fingerprint)], seed)

A stage is a series of rounds with one computation and one share of the budget. `fedopt` has one.
`load_inputs` may take hours to extract features, so it comes last, once nothing else can be
refused. `train.py` takes the job through its rounds.
"""

import dataclasses
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import jax

from fedjax_dp import files
from fedjax_dp.aliases import Json
from fedjax_dp.config import own_settings
from fedjax_dp.config.schema import Config
from fedjax_dp.data.dataset import Dataset, federate
from fedjax_dp.data.store import Store
from fedjax_dp.engine import memory
from fedjax_dp.engine.computation import Computation, Hyper, Traffic
from fedjax_dp.engine.executors.base import Executor
from fedjax_dp.engine.executors.resident import ResidentFeatures
from fedjax_dp.engine.executors.shared import SharedBatches
from fedjax_dp.engine.executors.vmapped import VmappedUsers
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.hardware import Hardware
from fedjax_dp.engine.packing import Layout, Limits
from fedjax_dp.engine.round import Job, Member, RunnableStage
from fedjax_dp.errors import InputError
from fedjax_dp.methods import correction
from fedjax_dp.methods.method import Stage, Workload, vector_shapes
from fedjax_dp.models import tuning
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.privacy import accounting, calibration, count
from fedjax_dp.privacy.count import Count
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.run import settings
from fedjax_dp.run.model import features, public_data, start, workloads
from fedjax_dp.run.model.network import Network, load_network

# 1. The data.


class Data(NamedTuple):
    """Everything that a run reads, except for pretrained weights.

    Attributes:
        store: the converted files.
        dataset: their training users, and any validation and test data.
        public: the unlabelled inputs of `head.public_data`.
        start: the earlier model or the class names that the run starts from, if not from zero.
        count: the noisy number of training users, if the true one is private.
    """

    store: Store
    dataset: Dataset
    public: public_data.PublicInputs | None
    start: start.Start | None
    count: Count | None = None  # type: ignore[assignment]


def load_data(
    config: Config,
    store: Store | None = None,
    *,
    secret: int | None = None,
    count_epsilon: float | None = None,
    record: Json | None = None,
) -> Data:
    """Reads the data, forms its users, and counts them.

    Args:
        config: of the run.
        store: the data, if it is converted already.
        secret: keys the noise of the count. By default, a new one is drawn.
        count_epsilon: what the count may cost, if not the config's own share. A sweep shares one.
        record: the run.json of a run that resumes, which keeps its count or its lack of one.
    """
    store = store or settings.store_of(config)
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
    uses_public = config.head.public_data and "head.public_data" in settings.keys_read(config)
    public = public_data.read(config.head.public_data) if uses_public else None
    data = Data(store, dataset, public, start.find(config, dataset))
    if record:
        stored = record.get("count")
        return data._replace(count=Count(*stored) if stored else None)
    epsilon = count.count_epsilon(config.privacy) if count_epsilon is None else count_epsilon
    if not (config.secret and epsilon) or has_public_population(config, data):
        return data
    users, secret = dataset.splits["train"].num_clients, secret or secrets.randbits(256)
    return data._replace(count=count.draw_count(users, epsilon, secret, dataset.digests))


def has_public_population(config: Config, data: Data) -> bool:
    """Says whether the true number of users is known without the data."""
    return config.data.partition != "natural" or data.store.built_in


# 2. The model.


class Model(NamedTuple):
    """The model on its devices. A `Workload` is a model with the shapes of its inputs.

    Attributes:
        network: the pretrained backbone, or None if the data is features already.
        head: a linear head alone, on the features that the pretrained backbone gives.
        whole: all that the run trains and exports. If that is only the head, this is `head`.
    """

    hardware: Hardware
    network: Network | None
    head: Workload
    whole: Workload


def load_model(
    config: Config, data: Data, hardware: Hardware, backbone: Backbone | None = None
) -> Model:
    """Loads the backbone, puts a head on it, and gives both their first values."""
    memory.release_old_programs()
    trained_on = data.start.weights_digest if data.start else ""
    network = load_network(
        config.model,
        config.augment,
        hardware,
        config.engine.remat,
        own=backbone,
        trained_on=trained_on,
    )
    first = data.start.tensors(network) if data.start else {}
    method, width = settings.method_of(config), workloads.feature_width(data.dataset, network)
    method.check_model(width, first if config.model.start else None)

    head = workloads.on_features(data.dataset, width, method.whitens)
    if data.public:
        head = head._replace(public=public_data.features_of(data.public, network, hardware, width))
    if not network or network.runs_once:
        head = start.with_initial_params(head, first)
        return Model(hardware, network, head, head)
    whole = workloads.on_images(data.dataset, network, method.whitens)
    head = start.with_initial_params(head, tuning.held(first))  # Only a whitening or a prompt.
    return Model(hardware, network, head, start.with_initial_params(whole, first))


# 3. The stages.


class BuiltStage(NamedTuple):
    """A stage's model, and the executor that runs its computation on the devices."""

    workload: Workload
    executor: Executor
    traffic: Traffic


def build_stages(config: Config, data: Data, model: Model) -> tuple[BuiltStage, ...]:
    """Builds each stage of the method for this model. Nothing is compiled yet."""
    built = []
    for stage in _method_stages(config, data):
        workload = model.head if stage.on_pretrained_features else model.whole
        computation = stage.computation(workload)
        if tuning.PROMPT_KERNEL in workload.model.frozen:  # The head began from the class names.
            computation = correction.shrink_steps_by_noise(computation)
        users = data.dataset.splits["train"].num_clients
        memory.require_room_for_states(
            _state_bytes(config, computation, workload), users, model.hardware
        )
        executor = make_executor(config, computation, workload, model.hardware)
        trained = tuning.count_parameters(None, workload.model.params)["trainable"]
        traffic = computation.traffic or Traffic(sent=trained, received=trained)
        built.append(BuiltStage(workload, executor, traffic))
    return tuple(built)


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


def used_count(config: Config, data: Data) -> Count | None:
    """Returns the noisy count, if the run needs it to hide the number of its users.

    It does not if that number is declared or the adjacency holds it fixed. Nor does a run whose
    guarantee is not formal, which is never fit for release.
    """
    privacy, users = config.privacy, data.dataset.splits["train"].num_clients
    if not data.count or privacy.declared_population:
        return None
    if privacy.enabled and (privacy.population or privacy.noise_cohort_size):
        return None
    plan = Plan(tuple(stage.plan for stage in _stages_for(config, data, users)), delta=0)
    by_coins = all(stage.sampler.independent_users for stage in plan.stages)
    if plan.adjacency != accounting.ADD_OR_REMOVE or not by_coins:
        return None
    fewest = config.cohort_size if "cohort_size" in settings.keys_read(config) else 1
    return data.count._replace(users=max(data.count.users, fewest))  # No rate may exceed 1.


def _method_stages(config: Config, data: Data) -> list[Stage]:
    """Asks the method for its stages, which have no executor, data or calibrated noise yet.

    Each stage's own plan is fitted here to the dropout, the silos and the public population.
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
    for stage in _stages_for(config, data, population):
        plan = stage.plan.on_fewer_users(users).with_dropout(config.client.dropout)
        plan = plan.in_silos(config.privacy.declared_silos or len(data.dataset.silos))
        plan = plan.drawing_from(true_users) if stated else plan
        stages.append(stage._replace(plan=plan))
    return stages


def _stages_for(config: Config, data: Data, population: int) -> list[Stage]:
    method_config = settings.method_config(config)._replace(
        classes=len(data.dataset.class_names), earlier=data.start.earlier if data.start else ()
    )
    return settings.method_of(config).stages(method_config, population)


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """The results of steps 1 to 3. The runs of a sweep share them where they can.

    Such runs differ only in plain numbers, such as a learning rate or epsilon, which
    `config/schema.py` marks as `TRACED`. `config` is that of any one of them.
    """

    config: Config
    data: Data
    model: Model
    stages: tuple[BuiltStage, ...]


def set_up(
    config: Config, data: Data, hardware: Hardware, backbone: Backbone | None = None
) -> Setup:
    """Takes steps 2 and 3."""
    _method_stages(config, data)  # It refuses an impossible cohort before any weights are loaded.
    model = load_model(config, data, hardware, backbone)
    return Setup(config, data, model, build_stages(config, data, model))


# 4. The plan.


def make_plan(
    config: Config, data: Data, stages: Sequence[BuiltStage] = (), record: Json | None = None
) -> Plan:
    """Calibrates the noise of all stages to one budget.

    Args:
        config, data: of the run.
        stages: from `build_stages`. Without them the plan has its epsilon but cannot be run, which
            lets a sweep check every member before it loads any model.
        record: the run.json of a run that resumes. It keeps the rounds and the noise that it had.
    """
    plans, saved = [stage.plan for stage in _method_stages(config, data)], None
    if record:
        pairs = zip(plans, record.get("rounds") or [each.rounds for each in plans], strict=True)
        plans = [dataclasses.replace(each, rounds=rounds) for each, rounds in pairs]
        correlation = tuple(map(tuple, record.get("correlation", ())))
        saved = calibration.SavedNoise(record["noise_multipliers"], correlation)
    counted = used_count(config, data)
    plan = calibration.make_plan(plans, config.privacy, saved, counted.epsilon if counted else 0.0)
    if stages and plan.stages[0].aggregator.needs_length:  # Secure aggregation encodes the vectors.
        lengths = (_vector_length(config, stage, stages[-1].workload) for stage in stages)
        sized = (each.sized(length) for each, length in zip(plan.stages, lengths, strict=True))
        plan = dataclasses.replace(plan, stages=tuple(sized))
    earlier = data.start.earlier if data.start else ()
    if all(guarantee.as_executed.private for guarantee in earlier):
        return plan
    return dataclasses.replace(plan, start_is_unprotected=True)


def _vector_length(config: Config, stage: BuiltStage, whole: Workload) -> int:
    hyper = Hyper(config.client, config.server, config.head)
    shapes = vector_shapes(stage.executor.computation, stage.workload, whole.model.params, hyper)
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


# 5. The job.


class Inputs(NamedTuple):
    """The data in the form that the model takes: features for a head, and otherwise images.

    Attributes:
        of_stages: each stage's splits.
        forward: the whole model's compiled forward pass, for scoring.
        public_overlap: whether some of `head.public_data` is in the training data too.
    """

    of_stages: tuple[workloads.Splits, ...]
    forward: Forward
    public_overlap: bool = False

    @property
    def splits(self) -> workloads.Splits:
        """Those that the whole model is scored on."""
        return self.of_stages[-1]


def load_inputs(setup: Setup, extract: workloads.Extract = features.cached_features) -> Inputs:
    """Extracts the features that a head needs, or finds them in the cache."""
    model, splits = setup.model, setup.data.dataset.splits
    of_features = of_images = splits
    public_overlap = False
    if any(stage.workload.on_features for stage in setup.stages):
        of_features = workloads.extracted(splits, model.network, model.hardware, extract)
        public_overlap = public_data.overlaps(model.head.public, of_features["train"])
    if not model.whole.on_features:
        of_images = workloads.decoded_once(splits, model.network)
    of_stages = tuple(of_features if s.workload.on_features else of_images for s in setup.stages)
    scored = max((len(each.rows) for name, each in splits.items() if name != "train"), default=1)
    forward = workloads.forward(model.whole.model, model.whole.row, model.hardware, scored)
    return Inputs(of_stages, forward, public_overlap)


def member_of(config: Config, plan: Plan, fingerprint: str) -> Member:
    """Gives a run the form in which the engine takes it. The `fingerprint` keys its noise."""
    hypers = []
    for stage in plan.stages:
        steps = stage.steps or stage.rounds
        hyper = Hyper(config.client, config.server, config.head, steps, stage.noise_on_mean)
        turnout = stage.sampler.rate * (1 - stage.sampler.dropout)
        hyper = dataclasses.replace(hyper, turnout=turnout, own=own_settings.traced(config.own))
        hypers.append(dataclasses.replace(hyper, rounds_a_step=stage.rounds // steps))
    return Member(plan, hypers, fingerprint)


def make_job(
    setup: Setup,
    inputs: Inputs,
    members: Sequence[Member],
    seed: int,
    layouts: Sequence[Layout] = (),
) -> Job:
    """Puts runs of one seed side by side. A single run is a job of one member.

    `layouts` are the shapes of a run that resumes, since others would change its last bits.
    """
    stages = []
    for index, (stage, plan) in enumerate(zip(setup.stages, members[0].plan.stages, strict=True)):
        users = inputs.of_stages[index]["train"]
        layout = stage.executor.lay_out(users, plan.sampler.cohort_size)
        layout = layouts[index] if layouts else layout
        stages.append(RunnableStage(stage.executor, users, layout, stage.traffic.sent))
    config, data = setup.config, setup.data
    if config.model.start and data.start:  # Its cohorts must not be those of the start again.
        seed = int(files.digest([seed, data.start.digest, config.model.start_is_public]), 16)
    return Job(stages, members, seed)
