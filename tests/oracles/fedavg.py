"""A round of federated averaging on a softmax head, one client at a time."""

import numpy as np


def client_delta(params, x, y, orders, batch_size, learning_rate, proximal=0.0, clip_norm=0.0):
    """`orders` has the order of the examples in each epoch."""
    now = {name: value.copy() for name, value in params.items()}
    for order in orders:
        for start in range(0, len(x), batch_size):
            rows = order[start : start + batch_size]
            logits = x[rows] @ now["head/kernel"] + now["head/bias"]
            error = np.exp(logits - logits.max(axis=1, keepdims=True))
            error /= error.sum(axis=1, keepdims=True)
            error[np.arange(len(rows)), y[rows]] -= 1
            error /= len(rows)
            gradients = {"head/kernel": x[rows].T @ error, "head/bias": error.sum(axis=0)}
            for name, gradient in gradients.items():
                gradient = gradient + proximal * (now[name] - params[name])
                if clip_norm and np.linalg.norm(gradient) > clip_norm:
                    gradient *= clip_norm / np.linalg.norm(gradient)
                now[name] -= learning_rate * gradient
    return {name: now[name] - params[name] for name in params}


def norm(delta):
    return np.sqrt(sum((value**2).sum() for value in delta.values()))


def weighted_round(params, deltas, sizes):
    return {
        name: value + sum(n * d[name] for n, d in zip(sizes, deltas, strict=True)) / sum(sizes)
        for name, value in params.items()
    }


def clipped_round(params, deltas, clip, cohort_size, quantile):
    """Without noise. Returns the next parameters and the next bound."""
    params = dict(params)
    votes = 0.0
    for delta in deltas:
        votes += 0.5 if norm(delta) <= clip else -0.5
        for name in params:
            params[name] = params[name] + delta[name] * min(1, clip / norm(delta)) / cohort_size
    within = min(1, max(0, votes / cohort_size + 0.5))
    return params, clip * np.exp(-0.2 * (within - quantile))
