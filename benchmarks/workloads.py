"""The work that the speed benchmark times. All data is synthetic; pretrained weights are real."""

from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

OWN_NETWORKS = ("cifar_cnn", "separable_cnn")  # In own_networks.py.
CHECK_RATE = 100.0  # The server's in the checked round, so that the update is far above rounding.


class Workload(NamedTuple):
    """The work of one row.

    Attributes:
        sizes: the examples of each user.
        rounds: in one timed repetition.
        inputs: the number of features, or the side of an image.
        command_rounds: in the whole command that is timed from an empty cache.
        as_function: whether it goes through `dp_fedavg`, not `train`.
    """

    sizes: np.ndarray
    cohort_size: int
    epochs: int
    batch_size: int
    rounds: int
    inputs: int
    classes: int
    multi_label: bool = False
    backbone: str = "none"
    tune: str = "head"
    dtype: str = "float32"
    command_rounds: int = 100
    as_function: bool = False

    @property
    def our_factor(self) -> int:
        """We time so many times pfl's rounds, since a head's few would take only milliseconds."""
        return 16 if self.backbone == "none" else 1


def flair_sizes(users: int) -> np.ndarray:
    """Evenly spaced quantiles of a distribution with FLAIR's median of 2 and mean of about 8."""
    quantiles = np.array([NormalDist(0.55, 1.75).inv_cdf((i + 0.5) / users) for i in range(users)])
    sizes = np.clip(np.round(np.exp(quantiles)), 1, 512).astype(int)
    return np.random.default_rng(0).permutation(sizes)


_RESNET = Workload(np.full(360, 4), 64, 2, 16, 1, 32, 10, False, "resnet18", "film", "float32", 5)
_VIT = Workload(np.full(20, 2), 2, 2, 16, 1, 224, 10, False, "vit_b16", "film", "float32", 2)
_CNN = Workload(np.full(1000, 50), 50, 1, 10, 1, 32, 10, False, "cifar_cnn", "all", "float32", 5)
WORKLOADS = {
    "head_cifar": Workload(np.full(500, 100), 20, 5, 100, 30, 512, 100),
    "head_flair": Workload(flair_sizes(4000), 200, 2, 16, 15, 768, 17, True),
    "film_32": _RESNET,
    "film_224": _RESNET._replace(
        sizes=flair_sizes(16),
        cohort_size=16,
        inputs=224,
        classes=17,
        multi_label=True,
        command_rounds=2,
    ),
    "vit_film": _VIT,
    "vit_lora": _VIT._replace(tune="lora"),
    "vit_film_bf16": _VIT._replace(dtype="bfloat16"),
    "all_64": _RESNET._replace(sizes=np.full(40, 16), cohort_size=4, inputs=64, tune="all"),
    "cifar_cnn": _CNN,
    "cifar_cnn_dp_fedavg": _CNN._replace(as_function=True),
    "separable_cnn": _CNN._replace(backbone="separable_cnn"),
}
# Only the images and the backbone matter in these. One repetition takes each image once.
_EXTRACTION = Workload(np.full(8, 4), 8, 1, 16, 1, 224, 10, backbone="dinov2_s")
EXTRACTIONS = {"extract": _EXTRACTION, "extract_bf16": _EXTRACTION._replace(dtype="bfloat16")}
_MOBILE = {
    "mobilenet": "timm/mobilenetv3_large_100.ra_in1k",
    "mobilenet_small": "timm/mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "timm/efficientnet_b0.ra_in1k",
}
ALL_EXTRACTIONS = EXTRACTIONS | {
    row.replace("extract", f"extract_{name}"): work._replace(backbone=hub_id, sizes=np.full(32, 4))
    for name, hub_id in _MOBILE.items()
    for row, work in EXTRACTIONS.items()
}


def write_data(work: Workload, path: Path) -> None:
    """An .npz whose rows are in the order of their users."""
    rng, rows = np.random.default_rng(0), int(work.sizes.sum())
    x: np.ndarray
    if work.backbone == "none":
        x = rng.random((rows, work.inputs), np.float32)
        x *= 10 / work.inputs**0.5
    else:
        x = rng.integers(0, 256, (rows, work.inputs, work.inputs, 3), np.uint8)
    y: np.ndarray = rng.permutation(rows) % work.classes
    if work.multi_label:
        y = rng.random((rows, work.classes), np.float32) < 0.2
    np.savez(
        path, train_x=x, train_y=y, train_client=np.repeat(np.arange(len(work.sizes)), work.sizes)
    )


def settings(work: Workload, data: Path) -> dict[str, Any]:
    """Config keys. The pfl side reads its numbers from the same ones, and has fixed cohorts."""
    given: dict[str, Any] = {
        "data.path": str(data),
        "data.classes": ",".join(map(str, range(work.classes))),
        "model.backbone": work.backbone,
        "model.tune": work.tune,
        "cohort_size": work.cohort_size,
        "client.epochs": work.epochs,
        "client.batch_size": work.batch_size,
        "client.learning_rate": 0.2 if work.multi_label else 0.01,
        "server.learning_rate": 0.001,
        "privacy.sampling": "fixed_as_poisson",
        "privacy.noise_multiplier": 1.0,
        "privacy.clip": 0.05,
        "privacy.clip_quantile": 0.0,
    }
    if work.backbone != "none":
        given |= {"model.image_size": work.inputs, "model.dtype": work.dtype}
    if work.backbone in OWN_NETWORKS:  # As in pfl's own benchmark.
        given |= {
            "model.backbone": f"{Path(__file__).with_name('own_networks.py')}:{work.backbone}",
            "client.learning_rate": 0.1,
            "server.optimizer": "sgd",
            "server.learning_rate": 1.0,
            "privacy.clip": 0.4,
        }
    return given
