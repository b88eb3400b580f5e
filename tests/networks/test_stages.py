import jax
import numpy as np
import optax
import pytest
from scipy.stats import norm

import jaxrl_recover as rr
from tests.support import KEY, gaussian, predict, samples, teacher

TRUTH, X, Y = samples(0, 4, 2, 20_000)
UNITS = np.asarray(TRUTH.w) / np.linalg.norm(TRUTH.w, axis=1, keepdims=True)


def test_hermite_constants_of_a_shifted_unit_have_their_closed_form():
    scale, shift = np.array([1.0, 2.0, 0.5]), np.array([0.0, 0.7, -0.4])
    t, bell = shift / scale, norm.pdf(shift / scale)
    expected = scale * [t * norm.cdf(t) + bell, norm.cdf(t), bell, -t * bell, (t**2 - 1) * bell]
    found = jax.vmap(lambda *it: rr.stages.hermite_constants("relu", *it))(scale, shift)
    np.testing.assert_allclose(found, expected.T, atol=1e-10)


def test_the_stages_make_a_recovery_under_jit_and_vmap():
    def recover(y):
        span = rr.stages.find_span(KEY, X, y, 2)
        rough = rr.stages.signs_and_norms(X, y, rr.stages.find_directions(X, y, span))
        return rough, rr.stages.local_step(rough, X, y).params

    truths = [TRUTH, rr.Network([1e3, -1e3], teacher(1, 4, 2).w)]
    found = jax.jit(jax.vmap(recover))(np.stack([predict(it, X) for it in truths]))
    for index, truth in enumerate(truths):
        rough, exact = jax.tree.map(lambda leaf, at=index: leaf[at], found)
        assert rr.parameter_error(rough, truth) < 0.1
        assert rr.parameter_error(exact, truth) < 1e-12


def test_the_printed_signs_and_norms_turn_rows_round():
    span = np.linalg.qr(UNITS.T)[0]
    factors = np.array([[1], [-1]]) * UNITS @ span
    found = rr.stages.signs_and_norms_by_moments(X, Y, span, factors, UNITS[0])
    assert rr.parameter_error(found, TRUTH) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.adam(0.01), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_the_local_step_takes_an_optimizer(optimizer):
    start = rr.Network(TRUTH.v, TRUTH.w + 0.1 * gaussian(1, 2, 4))
    solution = rr.stages.local_step(start, X[:200], Y[:200], optimizer)
    assert solution.converged
    assert rr.parameter_error(solution.params, TRUTH) < 1e-10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rr.stages.find_span(KEY, X, Y[1:], 2), r"y must have shape \(20000\)"),
        (lambda: rr.stages.find_span(KEY, X, Y, 5), "at most d = 4"),
        (lambda: rr.stages.find_directions(X, Y, UNITS), r"span must have shape \(4, k\)"),
        (lambda: rr.stages.remove_orders(X, Y, 3), "1 or 2"),
        (lambda: rr.stages.algorithm_7(KEY, X, Y, 2, "tanh"), "homogeneous"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
