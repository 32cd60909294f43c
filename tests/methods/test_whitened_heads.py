"""The stages of `closed_form` and `whitened`, through the real round loop."""

import dataclasses

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import fedjax_dp
import helpers
from fedjax_dp.engine.computation import Hyper
from fedjax_dp.methods.whitened import closed_form, descent, moments
from fedjax_dp.models import tuning, whitening
from helpers import unit
from oracles import heads

STAGES = {
    "mean": moments.mean_stage,
    "covariance": moments.covariance_stage,
    "class_statistics": closed_form.class_statistics,
    "head": descent.descent,
}


def run(computations, data, plan, params):
    stages = [helpers.stage_for(each, data, plan) for each in computations]
    return helpers.run_steps(stages, [helpers.member(plan)], params)


def extreme_users(multi_label, width=24, classes=4):
    """Huge, tiny, zero, duplicated and nearly duplicated rows, with like and unlike labels."""
    rng, xs, ys = np.random.default_rng(0), [], []
    for scale in (0, 1e-40, 1e-20, 1, 1e19, 1e37):
        for spread in (0, 1e-6, 1):
            for size, kinds in ((1, 1), (2, 2), (16, 2), (64, 1), (64, classes)):
                xs.append(
                    scale * (rng.normal(size=width) + spread * rng.normal(size=(size, width)))
                )
                ys.append(np.arange(size) % kinds)
    x, y = np.float32(np.concatenate(xs)), np.int32(np.concatenate(ys))
    y = np.uint8(np.arange(classes) >= y[:, None]) if multi_label else y
    data = helpers.client_data(list(map(len, xs)), width)
    return dataclasses.replace(data, x=x, y=y, rows=np.arange(len(x)))


@pytest.mark.parametrize(
    ("name", "multi_label"),
    [*((name, False) for name in STAGES), ("class_statistics", True), ("head", True)],
)
def test_no_user_moves_a_stages_sum_by_more_than_the_bound(name, multi_label):
    """Each user alone, and then all together: the sum must be the sum of their own vectors."""
    data, rng = extreme_users(multi_label), np.random.default_rng(1)
    params = tuning.linear_head(24, 4, whitens=True).params
    params = {key: np.float32(rng.normal(size=value.shape)) for key, value in params.items()}
    params[whitening.MEAN] /= 10
    released = []

    def keep(params, state, hyper, mean):
        jax.debug.callback(lambda mean: released.append(helpers.flat(mean).astype(float)), mean)
        return params, state

    computation, users = (
        STAGES[name](helpers.head_workload(data, 4))._replace(update=keep),
        data.num_clients,
    )
    alone = helpers.plan_for(data, users, 1, z=0.0, sampling="min_separation")
    run([computation], data, alone, params)
    run([computation], data, helpers.plan_for(data, z=0.0), params)
    *each, everyone = released
    assert len(each) == users
    assert 0.999 < np.linalg.norm(each, axis=1).max() <= 1
    np.testing.assert_allclose(users * everyone, np.sum(each, axis=0), atol=2e-3)


def test_the_whitening_matches_numpy():
    data = helpers.client_data([1, 3, 9, 20] * 5, width=6)
    data = dataclasses.replace(data, x=data.x * np.float32([9, 3, 1, 1, 1, 0.1]) + 2)
    one = helpers.plan_for(data, z=0.0)
    plan = dataclasses.replace(one, stages=one.stages * 2)
    params = tuning.linear_head(6, 3, whitens=True).params
    workload = helpers.head_workload(data)
    found = run(
        [moments.mean_stage(workload), moments.covariance_stage(workload)], data, plan, params
    )[-1].state.params

    users = [unit(data.x[rows].astype(float)) for rows in np.split(data.rows, data.offsets[1:-1])]
    means = np.array([x.mean(axis=0) for x in users])
    mean = np.average(means, 0, 1 / np.hypot(np.linalg.norm(means, axis=1), 0.2))
    products = [unit(x - mean).T @ unit(x - mean) for x in users]
    covariance = np.mean([each / np.linalg.norm(each) for each in products], axis=0)
    ridge = 0.1 * np.trace(covariance) / 6
    np.testing.assert_allclose(found[whitening.MEAN][0], mean, atol=1e-4)
    matrix = found[whitening.MATRIX][0]
    np.testing.assert_allclose(
        matrix @ (covariance / ridge + np.eye(6)) @ matrix, np.eye(6), 0, 1e-3
    )


@pytest.mark.parametrize("length", [0.01, 0.5, 0.95])
@pytest.mark.parametrize("count", [0.7, 1.3], ids=["too few", "too many"])
def test_a_wrong_count_of_the_users_leaves_the_whitening_as_it_is(length, count):
    """A noisy or declared population scales each release and its noise alike."""
    workload = helpers.head_workload(helpers.client_data([2], width=6))
    mean = length * unit(np.arange(6.0))
    released = np.float32(unit(np.append(mean, 0.2)))
    found, _ = moments.mean_stage(workload).update({}, (), Hyper(), released / count)
    np.testing.assert_allclose(found[whitening.MEAN], mean, atol=1e-5)

    update, covariance = moments.covariance_stage(workload).update, np.diag(np.arange(6.0))
    right, _ = update({}, (), Hyper(noise_on_mean=0.1), covariance)
    wrong, _ = update({}, (), Hyper(noise_on_mean=0.1 / count), covariance / count)
    np.testing.assert_allclose(wrong[whitening.MATRIX], right[whitening.MATRIX], atol=1e-5)


@pytest.mark.parametrize(("users", "ridge"), [(10, 3.2), (1000, 0.23), (np.inf, 0.2)])
def test_fewer_users_get_a_larger_ridge(users, ridge):
    """Eight eigenvalues of mean 2 and variance 1 get 0.1 x 2 + 120 x 2 / (8 x users)."""
    values, hyper = np.float32([1, 3] * 4), Hyper(users=users)
    stage = moments.covariance_stage(helpers.head_workload(helpers.client_data([2], width=8)))
    found, _ = stage.update({}, (), hyper, np.diag(values))
    expected = np.diag((1 + values / ridge) ** -0.5)
    np.testing.assert_allclose(found[whitening.MATRIX], expected, atol=1e-5)
    assert stage.describe(found, (), hyper)["ridge"] == pytest.approx(ridge / 2, rel=1e-3)


def test_a_covariance_of_noise_whitens_only_what_stands_out():
    width, noise, rng = 200, 0.02, np.random.default_rng(0)
    released = noise * rng.normal(size=(width, width)) + np.diag(np.arange(width) == 0)
    stage = moments.covariance_stage(helpers.head_workload(helpers.client_data([2], width)))
    found, _ = stage.update({}, (), Hyper(noise_on_mean=noise), np.float32(released))
    gains, vectors = np.linalg.eigh(found[whitening.MATRIX])
    assert gains[0] < 0.5 and abs(vectors[0, 0]) > 0.9
    np.testing.assert_allclose(gains[3:], 1, atol=1e-4)


def labelled_users(multi_label):
    """Twelve users with 6 features and 3 classes: the data, and each user's (x, targets)."""
    data = helpers.client_data([1, 4, 20] * 4, width=6)
    y = np.eye(3)[data.y]
    if multi_label:
        y = np.maximum(y, np.random.default_rng(1).random(y.shape) < 0.2)
        data = dataclasses.replace(data, y=np.uint8(y))
    data = dataclasses.replace(data, x=np.float32(data.x + 2 * y @ np.eye(3, 6)))
    return data, [(unit(data.x[r]), y[r]) for r in np.split(data.rows, data.offsets[1:-1])]


def head_after(build, data, rounds, hyper):
    """The kernel above the bias. No noise is added, whatever level `hyper` tells the server."""
    plan, workload = helpers.plan_for(data, rounds, z=0.0), helpers.head_workload(data, 3, True)
    stage, member = helpers.stage_for(build(workload), data, plan), helpers.member(plan, hyper)
    params = helpers.run_steps([stage], [member], workload.model.params)[-1].state.params
    return np.vstack([params["head/kernel"][0], params["head/bias"]])


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("noise", [0.0, 0.25], ids=["the stable step", "the noise's step"])
def test_gradient_rounds_match_the_oracle(multi_label, noise):
    data, users = labelled_users(multi_label)
    found = head_after(descent.descent, data, 4, Hyper(rounds=4, noise_on_mean=noise))
    np.testing.assert_allclose(found, heads.descend(users, 4, noise, multi_label), atol=2e-3)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_the_closed_form_matches_the_oracle(multi_label, noise):
    data, users = labelled_users(multi_label)
    found = head_after(closed_form.class_statistics, data, 1, Hyper(noise_on_mean=noise))
    solve = heads.discriminant_per_label if multi_label else heads.discriminant
    np.testing.assert_allclose(found, solve(users, noise), atol=2e-3)


def test_few_users_limit_how_far_all_steps_go():
    data, users = labelled_users(False)
    found = head_after(descent.descent, data, 120, Hyper(rounds=120, users=12))
    np.testing.assert_allclose(found, heads.descend(users, 120, 0, False), atol=2e-2)


@pytest.mark.parametrize("algorithm", ["closed_form", "whitened"])
def test_less_noise_does_not_harm_a_small_pilot(head_config, tmp_path, algorithm):
    """With about as many examples as features, a full whitening lets a head learn them by heart."""
    rng, y = np.random.default_rng(0), np.arange(4160) % 3
    x = np.float32(
        1.4 * np.eye(3, 160, 5)[y] + rng.normal(size=(4160, 160)) / np.arange(1, 161) ** 0.5
    )
    arrays = {"train_x": x[:160], "train_y": y[:160], "train_client": np.arange(160) // 4}
    data = helpers.save_npz(tmp_path / "a.npz", arrays | {"test_x": x[160:], "test_y": y[160:]})
    config = head_config | {"algorithm": algorithm, "data.path": data}
    noisy, plain = (
        fedjax_dp.train(config | {"privacy.epsilon": e}, tmp_path / e)["test"]["accuracy"]
        for e in ("32", "inf")
    )
    fits = [LogisticRegression(C=c).fit(x[:160], y[:160]) for c in (0.1, 1, 10)]
    assert plain >= noisy - 0.01
    assert plain >= max(fit.score(x[160:], y[160:]) for fit in fits) - 0.01


def test_self_training_on_public_inputs_removes_noise_from_the_head():
    """The released means are the true class centres under heavy noise."""
    rng, hyper = np.random.default_rng(0), Hyper(rounds=10, noise_on_mean=1.0)
    centres, y = unit(rng.normal(size=(10, 64))), np.arange(2000) % 10
    x = np.float32(unit(centres[y] + 0.25 * rng.normal(size=(2000, 64))))
    workload = helpers.head_workload(helpers.client_data([2], 64), 10, whitens=True)
    plain, noise = descent.descent(workload), rng.normal(size=(10, 64, 10))

    def accuracy(computation):
        params = workload.model.params | {whitening.MATRIX: np.eye(64, dtype="f4") / 2}
        state, update = computation.init(params, hyper), jax.jit(computation.update)
        for kernel in centres.T + noise:
            mean = {"head/kernel": kernel, "head/bias": np.zeros(10)}
            params, state = update(params, state, hyper, mean)
        return np.mean((x[1000:] @ params["head/kernel"]).argmax(axis=1) == y[1000:])

    taught = descent.with_student(plain, workload._replace(public=x[:1000]))
    assert accuracy(taught) > accuracy(plain) + 0.1
