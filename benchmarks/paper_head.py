"""Two checks of the paper's ResNet-18 head on CIFAR-100, for docs/paper.md.

    python benchmarks/paper_head.py augment CIFAR100_PARQUET FEATURES.npz
    python benchmarks/paper_head.py numpy FEATURES.npz CLIENT_RATE SERVER_RATE QUANTILE Z

`augment` writes the features of one random crop and flip of each training image, and of the plain
test images. That takes one pass of the backbone, where fresh draws in each step would take 100.

`numpy` trains a head on them as the authors' released code does, with no code of this package. Z is
the noise multiplier of the simulated cohort, and 0 is no privacy.
"""

import argparse

import cifar
import jax
import numpy as np

import fedjax_dp
from fedjax_dp.engine import hardware
from fedjax_dp.ingest.loading import load_store
from fedjax_dp.run import settings
from fedjax_dp.run.model.network import load_network

ROUNDS, COHORT, SIMULATED_COHORT, EPOCHS, CLASSES = 500, 20, 100, 5, 100
GRADIENT_BOUND = 10


def augmented_features(changes: cifar.Settings, rows: np.ndarray) -> np.ndarray:
    """Returns [rows, 512] for these rows of the training images."""
    config = settings.checked_config(fedjax_dp.load_config("paper_cifar100", changes))
    network = load_network(config.model, config.augment, hardware.start(config.engine))
    assert network
    images, body = load_store(config.data).splits["train"].x, network.body()

    @jax.jit
    def extract(frozen: cifar.Arrays, x: jax.Array, rows: jax.Array) -> jax.Array:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), rows)
        return body.apply(frozen, {}, network.preprocessing.augmented(x, keys))

    frozen, batches = jax.device_put(body.frozen), rows.reshape(-1, 4)
    return np.concatenate([np.asarray(extract(frozen, images[b], b)) for b in batches])


def augment(parquet: str, out: str) -> None:
    changes = {
        "data.path": parquet,
        "data.val_clients": 0,
        "model.backbone": "resnet18",
        "model.weights": "timm/resnet18.tv_in1k",
        "model.dtype": "bfloat16",
    }
    plain = changes | {"augment.crop": False, "augment.flip": "none"}
    arrays = cifar.features("paper_cifar100", plain)
    arrays["train_x"] = augmented_features(changes, np.arange(len(arrays["train_y"])))
    np.savez(out, **arrays)


def log_probabilities(head: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The head is [features + 1, classes], with the bias last."""
    logits = x @ head[:-1] + head[-1]
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def local_delta(head: np.ndarray, x: np.ndarray, y: np.ndarray, rate: float) -> np.ndarray:
    """All of a user's 100 examples are one batch. Each tensor's gradient is clipped alone."""
    own = head.copy()
    for _ in range(EPOCHS):
        error = np.exp(log_probabilities(own, x))
        error[np.arange(len(y)), y] -= 1
        error /= len(y)
        for tensor, gradient in ((own[:-1], x.T @ error), (own[-1], error.sum(axis=0))):
            norm = float(np.linalg.norm(gradient))
            tensor -= rate * GRADIENT_BOUND / max(norm, GRADIENT_BOUND) * gradient
    return head - own


def private_mean(
    deltas: np.ndarray, clip: float, quantile: float, z: float, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Returns the noised mean of deltas [users, features + 1, classes], and the next bound."""
    z, count_noise = z * COHORT / SIMULATED_COHORT, COHORT / 20
    deviation = clip * (z**-2 - (2 * count_noise) ** -2) ** -0.5
    norms = np.linalg.norm(deltas, axis=(1, 2))
    total = np.tensordot(np.minimum(1, clip / norms), deltas, 1)
    total += deviation * rng.standard_normal(total.shape, np.float32)
    within = np.clip((np.sum(norms <= clip) + rng.normal(0, count_noise)) / COHORT, 0, 1)
    return total / COHORT, clip * float(np.exp(-0.2 * (within - quantile)))


def released_run(data: cifar.Arrays, how: argparse.Namespace, seed: int) -> tuple[float, float]:
    """Returns the test accuracy of the last round, and of the round with the least test loss."""
    rng, x, y = np.random.default_rng(seed), data["train_x"], data["train_y"]
    users = np.argsort(data["train_client"], kind="stable").reshape(-1, 100)
    head, first, second = np.zeros((3, x.shape[1] + 1, CLASSES), np.float32)
    clip, scores = 0.1, []
    for t in range(1, ROUNDS + 1):
        cohort = rng.choice(users, COHORT, replace=False)
        deltas = np.stack([local_delta(head, x[rows], y[rows], how.client_rate) for rows in cohort])
        if how.z:
            mean, clip = private_mean(deltas, clip, how.quantile, how.z, rng)
        else:
            mean = deltas.mean(axis=0)
        first = 0.9 * first + 0.1 * mean
        second = 0.999 * second + 0.001 * mean**2
        rate = how.server_rate * (1 - 0.999**t) ** 0.5 / (1 - 0.9**t)
        head -= rate * first / (np.sqrt(second) + 0.01)
        if t % 10 == 0:
            logs, labels = log_probabilities(head, data["test_x"]), data["test_y"]
            loss = -logs[np.arange(len(labels)), labels].mean()
            scores.append((loss, 100 * np.mean(logs.argmax(axis=1) == labels)))
    return scores[-1][1], min(scores)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    writing, training = commands.add_parser("augment"), commands.add_parser("numpy")
    writing.add_argument("parquet")
    writing.add_argument("features")
    training.add_argument("features")
    for name in ("client_rate", "server_rate", "quantile", "z"):
        training.add_argument(name, type=float)
    args = parser.parse_args()
    if args.command == "augment":
        augment(args.parquet, args.features)
        return
    data = dict(np.load(args.features))
    for seed in cifar.SEEDS:
        last, chosen = released_run(data, args, seed)
        print(f"Seed {seed}: {last:.2f} at the last round, {chosen:.2f} at the least test loss.")


if __name__ == "__main__":
    main()
