import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from scripts.bench.accuracy import INPUTS, digits_gap, trial
from tests.recovery.shared import FAMILY, TRUTH, X, Y, as_floats
from tests.support import KEY, by_precision, fresh_error, gaussian, predict, samples

EXACT = {"float64": 1e-8, "float32": 1e-4}


@pytest.mark.key
def test_a_relu_network_is_recovered():
    fit = rr.recover(KEY, FAMILY, *as_floats(X, Y))
    assert fit.status == rr.Status.EXACT
    assert rr.parameter_error(fit.model, TRUTH) < by_precision(1e-10, 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
@pytest.mark.parametrize(
    ("dim", "width", "multiple", "dtype", "activation", "bias"),
    [
        (20, 5, 3, "float64", "relu", False),
        (100, 5, 3, "float32", "relu", False),
        (50, 10, 3, "float32", "relu", False),
        (20, 5, 6, "float32", "relu", True),
        (20, 5, 6, "float32", "squared_relu", False),
        (20, 5, 6, "float64", "squared_relu", True),
    ],
)
def test_exact_from_few_samples(dim, width, multiple, dtype, activation, bias):
    successes = 0
    for seed in range(20):
        truth, x, y = samples(
            seed, dim, width, multiple * dim * width, activation=activation, bias=bias
        )
        family = rr.TwoLayer(width, activation, bias)
        fit = rr.recover(jax.random.key(seed), family, x.astype(dtype), y.astype(dtype))
        exact = rr.parameter_error(fit.model, truth) < EXACT[dtype]
        assert exact or not fit.ok
        assert fit.model.w.dtype == dtype
        assert set(np.abs(fit.model.v).tolist()) == {1}
        successes += bool(exact & fit.ok)
    assert successes >= 18


@pytest.mark.slow
def test_network_trained_by_scikit_learn():
    gap, ok = digits_gap(seed=0)
    assert ok
    assert gap < 1e-8


def recover_width_5(truth):
    x = gaussian(0, 300, 20)
    return rr.recover(KEY, rr.TwoLayer(5), x, predict(truth, x))


@pytest.mark.slow
def test_surplus_units_come_back_as_zero_rows():
    truth, _, _ = samples(0, 20, 3, 1)
    fit = recover_width_5(truth)
    assert fit.ok
    assert np.count_nonzero(np.linalg.norm(fit.model.w, axis=1)) == 3
    assert rr.parameter_error(fit.model, truth) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("v", "mixing"),
    [
        ([1, -1, 1], np.diag([1, 1e-2, 1e-5])),
        ([1, 1, -1], [[1, 0, 0], [-0.5, 0, 0], [0, 1, 0]]),
        ([1, -1, 1], [[1, 0, 0], [-1, 0, 0], [0, 1, 0]]),
        ([1, 1, -1], [[1, 0, 0], [0, 1, 0], [1, 1, 0]]),
    ],
    ids=["faint", "opposite", "linear part", "dependent"],
)
def test_awkward_rows(v, mixing):
    truth = rr.Network(v, np.asarray(mixing) @ gaussian(1, 3, 20))
    fit = recover_width_5(truth)
    assert fit.ok
    assert fresh_error(fit.model, truth) < 1e-10


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
@pytest.mark.parametrize("activation", ["abs", rr.monomial(2), rr.monomial(3)], ids=repr)
def test_even_quadratic_and_odd_activations(activation):
    assert sum(trial(seed, 6, activation=activation)[0] for seed in range(10)) >= 9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
@pytest.mark.parametrize("kind", INPUTS)
def test_inputs_that_are_not_standard_gaussian(kind):
    exact, enough = np.transpose([trial(seed, 6, INPUTS[kind]) for seed in range(20)])
    assert exact[enough].mean() >= 0.9
