"""pfl's side of `speed.py`. It runs in pfl's own virtual environment, as one or more workers."""

import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import peak_megabytes, report
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.internal.ops.pytorch_ops import distributed
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from torch.utils.flop_counter import FlopCounterMode
from torch_models import Classifier, from_torch_layout
from workloads import CHECK_RATE, WORKLOADS, settings


class InGivenOrder(Dataset):
    """For the check only: pfl does not shuffle, so it is told fedjax_dp's order for each epoch."""

    def __init__(self, data: Any, orders: list[list[int]]) -> None:
        super().__init__(data)
        self._orders = iter(orders)

    def iter(self, batch_size: int) -> Iterator[Any]:
        for rows in torch.tensor(next(self._orders)).split(batch_size):
            yield [column[rows] for column in self.raw_data]


class Laps(TrainingProcessCallback):
    """Reports the first round, and then the seconds of a round in every `rounds` rounds."""

    def __init__(self, rounds: int) -> None:
        self._rounds, self._done, self._started = rounds, 0, time.perf_counter()

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Any]:
        if self._done % self._rounds == 0:
            report_together(seconds=(time.perf_counter() - self._started) / self._rounds)
            self._started = time.perf_counter()
        self._done += 1
        return False, Metrics()


def report_together(**values: Any) -> None:
    """The first worker reports, with the memory of all. The others wait with it."""
    (peak,) = distributed.all_reduce([torch.tensor([peak_megabytes()])])
    if distributed.global_rank == 0:
        report(**values, peak_mb=float(peak))
    distributed.all_reduce([peak])


def main(name: str, folder: Path) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)) // distributed.world_size)
    work, shared = WORKLOADS[name], json.loads((folder / "shared.json").read_text())
    config, data = settings(work, folder), np.load(folder / "data.npz")
    x, y = torch.from_numpy(data["train_x"]), torch.from_numpy(data["train_y"])
    y = y.float() if work.multi_label else y
    users = list(zip(x.split(work.sizes.tolist()), y.split(work.sizes.tolist()), strict=True))
    rng = np.random.default_rng(0)

    def cohort(exact: bool) -> list[int]:
        drawn = rng.choice(len(users), work.cohort_size, replace=False)
        return shared["cohort"] if exact else drawn.tolist()

    def train(rounds: int, callbacks: Any = (), exact: bool = False) -> Classifier:
        """An `exact` round has no noise, and fedjax_dp's cohort and order of examples."""

        def dataset(user: int) -> Any:
            order = exact and shared["orders"].get(str(user))
            return InGivenOrder(users[user], order) if order else Dataset(users[user])

        weights = np.load(folder / "weights.npz") if work.backbone != "none" else {}
        module = Classifier(work, weights, shared)
        is_sgd = exact or config.get("server.optimizer") == "sgd"
        rate = CHECK_RATE if exact else config["server.learning_rate"]
        server = (torch.optim.SGD if is_sgd else torch.optim.Adam)(
            module.parameters(), rate, fused=True
        )
        noise = 0.0 if exact else config["privacy.noise_multiplier"]
        privacy = CentrallyAppliedPrivacyMechanism(GaussianMechanism(config["privacy.clip"], noise))
        sampler = itertools.chain.from_iterable(map(cohort, itertools.repeat(exact))).__next__
        # pfl balances its workers by these, which costs a little where all are equal.
        sizes = dict(enumerate(work.sizes.tolist())) if np.ptp(work.sizes) else None
        algorithm = FederatedAveraging()
        algorithm._current_central_iteration = 1  # pfl evaluates in round 0, whatever it is told.
        algorithm.run(
            NNAlgorithmParams(1 + rounds, 10**9, work.cohort_size, None),
            SimulatedBackend(FederatedDataset(dataset, sampler, sizes), None, [privacy]),
            PyTorchModel(module, torch.optim.SGD, server, amp_dtype=getattr(torch, work.dtype)),
            NNTrainHyperParams(work.batch_size, work.epochs, config["client.learning_rate"]),
            callbacks=list(callbacks),
            send_metrics_to_platform=False,
        )
        return module

    def save(module: Classifier, path: Path) -> None:
        tensors: dict[str, Any] = {n: from_torch_layout(p, n) for n, p in module.named_parameters()}
        if distributed.global_rank == 0:
            np.savez(path, **tensors)

    save(train(work.command_rounds), folder / "pfl_command.npz")
    report_together()
    module = train(1, exact=True)
    save(module, folder / "pfl.npz")
    with FlopCounterMode(display=False) as counter:
        module.loss(x[:1], y[:1]).backward()
    del module
    report_together(flops_per_example=counter.get_total_flops())
    train(10**9, [Laps(work.rounds)])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
