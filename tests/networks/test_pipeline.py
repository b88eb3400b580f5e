"""`method="tensor"`, and what every method does with a `start`. Shapes are those of test_search."""

from functools import partial

import jax
import numpy as np
import optax
import pytest

import jaxrl_recover as rr
from tests.support import KEY, gaussian, predict, samples, teacher

pytestmark = pytest.mark.slow

FAMILY = rr.TwoLayer(5)
TRUTH, X, Y = samples(0, 20, 5, 600)
NEAR = rr.Network(TRUTH.v, TRUTH.w + 0.02 * gaussian(1, 5, 20))
FIRST_STAGES = ["moments", "power iteration", "decomposition"]


@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
@pytest.mark.parametrize(
    ("activation", "dtype"), [("relu", "float64"), ("squared_relu", "float32")]
)
def test_it_is_exact_from_6dk_samples_with_no_search(activation, dtype):
    family, successes = rr.TwoLayer(5, activation), 0
    for seed in range(20):
        truth, x, y = samples(seed, 20, 5, 600, activation=activation)
        fit = rr.recover(KEY, family, x.astype(dtype), y.astype(dtype), method="tensor")
        assert "search" not in fit.history
        successes += bool(fit.ok) and rr.parameter_error(fit.model, truth) < 1e-4
    assert successes >= 19


def test_auto_is_the_pipeline_until_that_fails():
    history = rr.recover(KEY, FAMILY, X, Y).history
    assert list(history) == [*FIRST_STAGES, "refinement"]
    line = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), Y)[1][0]
    assert history["moments"][1][0] == pytest.approx((line / (Y @ Y)) ** 0.5, rel=0.05)
    assert history["refinement"][1][0] == pytest.approx(history["decomposition"][1][0])
    assert history["refinement"][1][-1] < 1e-14
    with pytest.warns(rr.RecoveryWarning, match="MISFIT"):
        fit = rr.recover(KEY, FAMILY, X, Y + np.sin(X[:, 0]), search_rounds=3)
    assert list(fit.history) == [*FIRST_STAGES, "deflation", "search", "refinement"]
    assert len(fit.history["search"][1]) == 2


@pytest.mark.parametrize(
    "sizes", [[1, 1, 1, 1e-2, 1e-4], [1, 1, 1, 0, 0]], ids=["faint", "surplus"]
)
def test_deflation_finds_faint_units_and_drops_surplus_ones(sizes):
    truth = rr.Network(TRUTH.v * np.array(sizes), TRUTH.w)
    fit = rr.recover(KEY, FAMILY, X, predict(truth, X), method="tensor")
    assert rr.parameter_error(fit.model, truth) < 1e-10
    assert fit.model.w.any(axis=1).sum() == np.count_nonzero(sizes)


def test_a_start_is_refined_first_and_the_pipeline_follows_if_it_fails():
    for start, stages in ((NEAR, []), (teacher(5, 20, 1), FIRST_STAGES)):
        fit = rr.recover(KEY, FAMILY, X, Y, method="tensor", start=start)
        assert list(fit.history) == [*stages, "refinement"]
        assert rr.parameter_error(fit.model, TRUTH) < 1e-10


def test_algorithm_8_descends_from_a_start_that_its_moments_would_not_give():
    fit = rr.recover(KEY, FAMILY, X, Y, method="paper", start=NEAR, optimizer=optax.sgd(0.5, 0.8))
    assert list(fit.history) == ["refinement"]
    assert rr.parameter_error(fit.model, TRUTH) < 1e-10


def test_an_optimizer_takes_the_whole_local_step():
    with pytest.warns(rr.RecoveryWarning, match="NOT_CONVERGED"):
        fit = rr.recover(
            KEY, FAMILY, X, Y, method="tensor", optimizer=optax.sgd(0), search_rounds=1
        )
    assert fit.residual == pytest.approx(fit.history["decomposition"][1][0])


def test_what_the_pipeline_cannot_serve_is_refused():
    for family, reason in (
        (rr.TwoLayer(21), "width of at most d = 20"),
        (rr.TwoLayer(2, jax.numpy.square), "up to a rotation"),
        (rr.Deep((2, 2)), "one hidden layer"),
    ):
        with pytest.raises(ValueError, match=reason):
            jax.eval_shape(partial(rr.recover, KEY, family, method="tensor"), X, Y)
