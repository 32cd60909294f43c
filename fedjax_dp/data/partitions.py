"""Shares rows out among simulated users of equal size, give or take one row."""

import numpy as np
from numpy.random import Generator


def iid(rows: int, num_clients: int, rng: Generator) -> np.ndarray:
    """The user of each row, [rows], drawn uniformly."""
    return rng.permutation(rows) % num_clients


def dirichlet(y: np.ndarray, num_clients: int, alpha: float, rng: Generator) -> np.ndarray:
    """Each user draws its class mixture from Dir(alpha) (Hsu et al. 2019)."""
    return pachinko(y, y, num_clients, alpha, 1.0, rng)


def pachinko(
    fine: np.ndarray,
    coarse: np.ndarray,
    num_clients: int,
    alpha: float,
    beta: float,
    rng: Generator,
) -> np.ndarray:
    """Pachinko allocation (Reddi et al. 2021).

    Each user draws a mixture of coarse labels from Dir(alpha), and for each of those a mixture of
    its fine labels from Dir(beta). It then takes examples without replacement. A label that runs
    out leaves the mixture that it belongs to, which is normalised again. A leaf is a pair of
    a coarse and a fine label. `fine` and `coarse` are [N]; so is the result, each row's user.
    """
    leaves, leaf_of, remaining = np.unique(
        np.stack([coarse, fine], axis=1), axis=0, return_inverse=True, return_counts=True
    )
    _, first_leaf, parent = np.unique(leaves[:, 0], return_index=True, return_inverse=True)
    drawn = []
    for size in np.bincount(np.arange(len(fine)) % num_clients):
        coarse_weights = _log_gamma(alpha, len(first_leaf), rng)
        fine_weights = _log_gamma(beta, len(leaves), rng)
        taken: list[int] = []
        while len(taken) < size:
            open_leaves = np.where(remaining > 0, fine_weights, -np.inf)
            totals = np.logaddexp.reduceat(open_leaves, first_leaf)
            alive = np.isfinite(totals)
            log_p = open_leaves + np.where(alive, coarse_weights - totals, 0)[parent]
            p = np.exp(log_p - log_p.max())
            for leaf in rng.choice(len(leaves), size - len(taken), p=p / p.sum()):
                taken.append(leaf)
                remaining[leaf] -= 1
                if remaining[leaf] == 0:
                    break
        drawn.append(taken)
    # The k-th draw of a label gets the k-th of that label's rows, in a random order.
    takers = np.repeat(np.arange(num_clients), [len(taken) for taken in drawn])
    owner = np.empty(len(fine), np.int64)
    rows_by_leaf = np.lexsort((rng.random(len(fine)), leaf_of.ravel()))
    owner[rows_by_leaf] = takers[np.argsort(np.concatenate(drawn), kind="stable")]
    return owner


def _log_gamma(shape: float, count: int, rng: Generator) -> np.ndarray:
    """A Dirichlet draw, unnormalised and in logs, since a small `shape` makes it underflow."""
    return np.log(rng.gamma(shape + 1, size=count)) - rng.exponential(size=count) / shape
