"""A fit that failed is never ok. One shape serves most tests, so that it compiles once."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.recovery.verdict import judge
from tests.recovery.shared import COUNT, FAMILY, TRUTH, X, Y
from tests.support import KEY, Linear, fresh_error, gaussian, predict, teacher


def failed_fit(x, y, status, family=FAMILY):
    with pytest.warns(rr.RecoveryWarning, match=status.name):
        fit = rr.recover(KEY, family, x, y)
    assert fit.status == status
    assert not fit.ok
    with pytest.raises(rr.RecoveryError, match=status.name):
        fit.check()
    return fit


@pytest.mark.parametrize(
    "y",
    [
        predict(teacher(0, 6, 5), X),
        predict(teacher(0, 6, 3, "squared_relu"), X),
        Y + 1e-3,
        Y + 1e-7 * gaussian(1, COUNT),
        Y + (np.arange(COUNT) == 0),
    ],
    ids=["too narrow", "wrong activation", "offset", "faint noise", "one outlier"],
)
def test_labels_outside_the_family_are_a_misfit(y):
    fit = failed_fit(X, y, rr.Status.MISFIT)
    assert fit.residual == pytest.approx(
        np.linalg.norm(predict(fit.model, X) - y) / np.linalg.norm(y)
    )
    assert fit.residual < 0.5


@pytest.mark.parametrize(
    "x",
    [
        np.column_stack([X[:, :5], X[:, 0] - X[:, 1]]),
        np.column_stack([X[:, :5], np.zeros(COUNT)]),
        np.column_stack([X[:, :5], X[:, 0] + 1e-13 * X[:, 5]]),
        X[np.arange(COUNT) % 12],
    ],
    ids=["dependent", "zero column", "all but dependent", "12 distinct"],
)
def test_a_zero_residual_is_not_enough(x):
    with pytest.warns(rr.RecoveryWarning):
        fit = rr.recover(KEY, FAMILY, x, predict(TRUTH, x))
    assert fit.residual < 1e-10
    assert fit.status == rr.Status.UNDERDETERMINED


@pytest.mark.slow
def test_as_many_distinct_inputs_as_parameters_are_not_enough():
    # From the truth, since here round-off decides whether a search matches the labels.
    x = X[np.arange(COUNT) % 18]
    with pytest.warns(rr.RecoveryWarning):
        fit = rr.recover(KEY, FAMILY, x, predict(TRUTH, x), start=TRUTH)
    assert fit.residual < 1e-10
    assert fit.status == rr.Status.UNDERDETERMINED


@pytest.mark.parametrize("dim", [4, pytest.param(300, marks=pytest.mark.slow)])
def test_repeats_are_not_spare_equations(dim):
    x = np.linalg.qr(gaussian(0, dim, dim))[0][np.arange(3 * dim) % dim]
    fit = failed_fit(x, np.sin(9 * x[:, 0]), rr.Status.UNDERDETERMINED, Linear())
    assert fit.residual < 1e-10


def test_a_parameter_that_rests_on_one_sample_is_unchecked():
    x = gaussian(0, 12, 4)
    x[1:, 0] = 0
    failed_fit(x, x @ np.ones(4), rr.Status.UNDERDETERMINED, Linear())


@pytest.mark.slow
def test_a_split_unit_that_no_sample_tells_apart_is_not_ok():
    nudge = 1e-5 * gaussian(3, 6)
    w = np.vstack([TRUTH.w[:2], TRUTH.w[2] / 2 + nudge, TRUTH.w[2] / 2 - nudge])
    split = rr.Network(TRUTH.v[np.array([0, 1, 2, 2])], w)
    estimate = rr.Estimate(split, jnp.bool_(True))
    fit = jax.jit(lambda x, y: judge(KEY, rr.TwoLayer(4), estimate, x, y, 1e-10))(X, Y)
    assert fit.residual < 1e-14
    assert fit.status == rr.Status.UNDERDETERMINED


@pytest.mark.parametrize(("inputs", "labels"), [(1, 1e9), (1, 1e-9), (1e9, 1), (1e-9, 1e9)])
def test_scale_does_not_matter(inputs, labels):
    fit = rr.recover(KEY, FAMILY, X * inputs, Y * labels)
    assert fit.ok
    assert fresh_error(fit.model, rr.Network(TRUTH.v, TRUTH.w * labels / inputs)) < 1e-12


def test_zero_labels_give_the_zero_network():
    fit = rr.recover(KEY, FAMILY, X, 0 * Y)
    assert fit.ok
    assert not fit.model.w.any()


def test_zero_labels_at_few_inputs_prove_nothing():
    failed_fit(X[np.arange(COUNT) % 5], 0 * Y, rr.Status.UNDERDETERMINED)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (
            X[np.arange(COUNT) % 12],
            "180 samples at 12 distinct inputs are too few for the 18 param",
        ),
        (X * [1, 1, 0, 1, 1, 1], r"the columns \[2\] are constant or repeat others"),
    ],
)
def test_the_cause_of_underdetermined_is_named(x, cause):
    fit = failed_fit(x, predict(TRUTH, x), rr.Status.UNDERDETERMINED)
    with pytest.raises(rr.RecoveryError, match=cause):
        fit.check()


def test_results_print_their_status_by_name_in_a_few_lines():
    fit = rr.Fit(TRUTH, np.int32(0), np.float32(0), np.int32(200))
    assert repr(fit) == "Fit(EXACT, residual=0., queries=200, model=Network)"
    batch = rr.Fit(TRUTH, np.int32([0, 3] * 500), np.ones(1000), np.full(1000, 200))
    assert repr(batch).startswith("Fit(500 EXACT, 500 MISFIT,") and repr(batch).count("\n") == 1
    parts = rr.Decomposition(np.ones(99), np.eye(99), np.int32(1), np.float32(0.5))
    assert repr(parts).startswith("Decomposition(NOISY, residual=0.5,") and len(repr(parts)) < 99
    for other in (jax.eval_shape(lambda: fit), jax.tree.map(np.shape, fit)):
        assert repr(other).startswith("Fit(status=")


def test_tolerance_sets_what_counts_as_exact():
    assert rr.recover(KEY, FAMILY, X, Y + 1e-7 * gaussian(1, COUNT), tolerance=1e-6).ok


def test_same_key_same_fit_and_inputs_untouched():
    x, y = X.copy(), Y.copy()
    first, second = (rr.recover(KEY, FAMILY, x, y) for _ in range(2))
    chex.assert_trees_all_equal((first, x, y), (second, X, Y))
