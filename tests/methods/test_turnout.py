import dp_accounting
import numpy as np
import pytest

import fedjax_dp
import helpers
from fedjax_dp.engine.computation import Computation, Hyper
from fedjax_dp.methods.whitened import pipeline


def test_rounds_are_averaged_into_steps_with_their_noise():
    def update(params, steps, hyper, mean):
        return params | {"head/bias": params["head/bias"] + mean * hyper.noise_on_mean}, steps + 1

    inner = Computation(
        lambda f, p, h, user: (p["head/bias"], 0.0), update, lambda p, h: np.int32(0)
    )
    workload = helpers.head_workload(helpers.client_data([2]))
    outer, hyper = pipeline._averaging(inner, workload), Hyper(noise_on_mean=6.0, rounds_a_step=4)
    params, biases = workload.model.params, []
    state = outer.init(params, hyper)
    for t in range(8):
        params, state = outer.update(params, state, hyper, np.full(3, t, np.float32))
        biases.append(float(params["head/bias"][0]))
    assert biases == [0, 0, 0, 4.5, 4.5, 4.5, 4.5, 4.5 + 16.5] and state[0] == 2


def test_cohorts_of_all_stages_are_under_one_accountant(head_config, tmp_path):
    path = helpers.save_npz(tmp_path / "many.npz", helpers.feature_arrays(users=600))
    config = head_config | {"algorithm": "closed_form", "head.cohort_size": 150, "data.path": path}
    summary = fedjax_dp.train(config | {"privacy.epsilon": 2}, tmp_path / "run")
    claim = summary["privacy"]
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for stage in claim["stages"]:
        assert (stage["sampling"], stage["rounds"]) == ("poisson", 4)
        noise = dp_accounting.GaussianDpEvent(stage["noise_multiplier"])
        accountant.compose(dp_accounting.PoissonSampledDpEvent(0.25, noise), 4)
    assert claim["epsilon"] == pytest.approx(accountant.get_epsilon(claim["delta"]), rel=0.01)
    assert 1.99 < claim["epsilon"] <= 2 and claim["guarantee"] == "formal"
    sizes = [row["unprotected"]["cohort_size"] for row in helpers.metrics(tmp_path / "run")]
    assert np.mean(sizes) == pytest.approx(150, rel=0.1) and len(set(sizes)) > 4
    assert summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize(("algorithm", "last"), [("closed_form", 3), ("whitened", 1)])
def test_only_the_head_of_whitened_keeps_given_rounds(head_config, algorithm, last):
    changes = {"algorithm": algorithm, "head.cohort_size": 20, "head.rounds": 1}
    assert [stage.rounds for stage in helpers.plan_of(head_config | changes).stages] == [3, 3, last]
