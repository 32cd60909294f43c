"""Private heads on rows of length 1, one user and one class at a time.

A user is (x [n, d], targets [n, K]). A head is [d + 1, K], with the bias in its last row. `noise`
is the level that the server allows for; none is added.
"""

import numpy as np
from scipy import special


def clipped_mean(users, coefficients):
    """The mean of the users' sums of x (with 0.1 for the bias) times their coefficients."""
    vectors = [np.c_[x, np.full(len(x), 0.1)].T @ coefficients(x, y) for x, y in users]
    return np.mean([each / max(1, np.linalg.norm(each)) for each in vectors], axis=0)


def descend(users, rounds, noise, multi_label):
    width, classes = users[0][0].shape[1], users[0][1].shape[1]
    boost = 0 if multi_label else min(classes * noise / np.sqrt(rounds), 0.5)
    step = min((1 + boost) / (noise * np.sqrt(rounds)) if noise else np.inf, 0.6 * width)
    step = min(step, 55 * np.sqrt(len(users) * np.sqrt(classes)) / rounds)
    head = np.zeros((width + 1, classes))

    def errors(x, y):
        logits, counts = x @ head[:-1] + head[-1], y.sum(axis=0)
        if multi_label:
            return 10 * (y - special.expit(logits))
        rows = []
        for row, target in zip(logits, y, strict=True):
            odds, label = np.exp(row) * (1 + counts) ** (0.6 + boost / 2), target.argmax()
            p = odds / odds.sum()
            rows.append(10 * np.sqrt((p[label] + 0.1) / counts[label]) * (target - p))
        return np.array(rows)

    for _ in range(rounds):
        head += step * np.r_[np.ones(width), 0.1][:, None] * clipped_mean(users, errors)
    return head


def discriminant(users, noise):
    """Linear discriminant analysis for a covariance of I / d and class means of one length."""
    mean = clipped_mean(users, lambda x, y: y / np.sqrt(y.sum(axis=0).clip(1)))
    sums, counts = mean[:-1], np.maximum(mean[-1], noise) / 0.1
    width, lengths = len(sums), np.linalg.norm(sums, axis=0)
    common = np.clip(np.sum(lengths - width * noise**2 / lengths) / counts.sum(), 1 / width, 1)
    return np.vstack([width * common * sums / lengths, np.log(counts / counts.mean())])


def discriminant_per_label(users, noise):
    """The log odds of two Gaussians with a covariance of I / d, for each label."""
    mean = clipped_mean(users, lambda x, y: np.c_[y, np.ones(len(y))])
    width, columns = len(mean) - 1, []
    for present in mean.T[:-1]:
        absent = mean[:, -1] - present
        n1, n0 = (max(each[-1], noise) / 0.1 for each in (present, absent))
        m1, m0 = present[:-1] / n1, absent[:-1] / n0
        # The label's own noise enters both means, and that of the totals only the second.
        gap_noise = width * noise**2 * ((1 / n1 + 1 / n0) ** 2 + 1 / n0**2)
        gain = width * np.clip(1 - gap_noise / np.sum((m1 - m0) ** 2), 1 / width, 1)
        squares = m1 @ m1 - width * (noise / n1) ** 2, m0 @ m0 - 2 * width * (noise / n0) ** 2
        columns.append([*gain * (m1 - m0), np.log(n1 / n0) - gain * (squares[0] - squares[1]) / 2])
    return np.transpose(columns)
