"""What runs that differ only in numbers have in common: data, model and compiled rounds."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from fedjax_dp import config as configs
from fedjax_dp.data.dataset import Dataset
from fedjax_dp.engine import loop
from fedjax_dp.engine.forward import Forward
from fedjax_dp.engine.packing import Shape
from fedjax_dp.experiment import features, own_algorithm, parts, stages
from fedjax_dp.experiment.evaluation import evaluate
from fedjax_dp.experiment.task import Extract, Network, Task, make_task, members_at_once
from fedjax_dp.models.backbone import Backbone
from fedjax_dp.privacy.plan import Plan
from fedjax_dp.storage.rundir import FORMAT_VERSION

_SCORED = ("the val data", "the test data")


class Group:
    """`config` is any one member's. Each part is built on first use, so checks come before work."""

    def __init__(
        self,
        config: Any,
        backbone: Backbone | None,
        devices: list[Any],
        extract: Extract = features.cached_features,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        self.format_version = format_version
        self._config, self._backbone, self._extract = config, backbone, extract
        self._stages: dict[Any, list[loop.Stage]] = {}
        self._prepared: dict[Any, Any] = {}
        self.devices = devices
        self.placement = {
            "devices": len(devices),
            "processes": jax.process_count(),
            "block_size": config.engine.block_size,
        }

    @functools.cached_property
    def dataset(self) -> Dataset:
        dataset = parts.dataset_for(self._config, self.format_version == 1)
        parts.check_inputs(self._config, dataset)
        return dataset

    @functools.cached_property
    def network(self) -> Network | None:
        return parts.network_for(self._config, self._backbone)

    @functools.cached_property
    def task(self) -> Task:
        """That of the last stage, whose model is the run's."""
        return self._task(self.network)

    def tasks(self, plan: Plan) -> list[Task]:
        """One for each stage."""
        return [self._head_task if s.name in stages.OF_A_HEAD else self.task for s in plan.stages]

    @functools.cached_property
    def _head_task(self) -> Task:
        """On the pretrained backbone's features, for the stages of a whitened head."""
        if not self.network or self.network.runs_once:
            return self.task
        return self._task(self.network.as_pretrained())

    def _task(self, network: Network | None) -> Task:
        whitens = configs.whitens(self._config)
        return make_task(self.dataset, network, self.devices, self._extract, whitens)

    @functools.cached_property
    def own(self) -> own_algorithm.Bound | None:
        """The user's own algorithm, if the config names one."""
        if not configs.has_own_algorithm(self._config):
            return None
        loaded = own_algorithm.load(self._config)  # Before the task, which may extract for long.
        return own_algorithm.bind(self._config, loaded, self.task)

    @property
    def contents(self) -> dict[str, str]:
        """Digests of what the paths in the config led to."""
        contents = dict(self.dataset.digests)
        contents["the weights"] = self.network.digest if self.network else ""
        contents["the backbone's code"] = self.network.name if self.network else ""
        return contents | ({"the algorithm's code": self.own.digest} if self.own else {})

    @property
    def members_at_once(self) -> int:
        """Plain heads gain from sharing their blocks. Any other run keeps the device busy."""
        plain_head = self._config.algorithm == "fedopt" and (
            not self.network or self.network.runs_once
        )
        if self._config.privacy.secret_seed or not plain_head:
            return 1
        return members_at_once(self.task, self.devices)

    def plan(self, config: Any, record: dict[str, Any] | None = None) -> Plan:
        return stages.plan_for(config, self.dataset.splits["train"].num_clients, record)

    def run(
        self, members: Sequence[Any], plans: Sequence[Plan], seed: int, layouts: Any = ()
    ) -> loop.Run:
        """`layouts` are those in the record of a run that resumes."""
        layouts = tuple(tuple(Shape(*shape) for shape in layout) for layout in layouts)
        if layouts not in self._stages:
            own = self.own.algorithm if self.own else None
            self._stages[layouts] = stages.stages_for(
                self._config, self.tasks(plans[0]), plans[0], len(self.devices), layouts, own
            )
        trained_on = {key: value for key, value in self.contents.items() if key not in _SCORED}

        def fingerprint(config: Any, plan: Plan) -> str:
            correlation = filter(None, plan.stages[-1].correlation)
            return configs.fingerprint(config, [trained_on, plan.noise_multipliers, *correlation])

        lanes = [
            loop.Member(plan, stages.hypers_for(config, plan), fingerprint(config, plan))
            for config, plan in zip(members, plans, strict=True)
        ]
        return loop.Run(self._stages[layouts], lanes, seed, self.devices, self._prepared)

    def score(self, split: str, params: Any) -> dict[str, float]:
        return evaluate(self._forward, params, self.task.splits[split])

    @functools.cached_property
    def _forward(self) -> Forward:
        return self.task.forward(self.devices)
