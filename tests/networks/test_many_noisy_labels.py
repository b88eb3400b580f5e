"""Many noisy labels, whose first round needs no search."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.recovery.shared import as_floats
from tests.support import KEY, gaussian, predict, teacher

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

DIM, COUNT = 6, 20_000
FAMILY = rr.TwoLayer(3, bias=True)
X, NOISE = gaussian(0, COUNT, DIM), gaussian(1, COUNT)
TRUTH = teacher(0, DIM, 3, bias=True)


def with_rare_unit(size):
    """Its last unit is on for about 40 samples."""
    w, b = TRUTH.w.at[2].set(size * jnp.eye(DIM)[0]), TRUTH.b.at[2].set(-2.88 * size)
    return rr.Network(TRUTH.v, w, b, TRUTH.c)


def exact_stderr(model, x, fresh, sigma):
    def jacobian(x):
        on = np.asarray(model.preactivations(x) > 0)
        inputs = np.column_stack([x, np.ones(len(x))])
        return np.column_stack(
            [(on[..., None] * inputs[:, None]).reshape(len(x), -1), x[:, 0] ** 0]
        )

    covariance = np.linalg.inv(jacobian(x).T @ jacobian(x))
    return sigma * np.sqrt(np.sum(jacobian(fresh) @ covariance * jacobian(fresh), axis=1))


@pytest.mark.key
def test_many_noisy_labels_need_no_search():
    fit = rr.recover(KEY, FAMILY, *as_floats(X, predict(TRUTH, X) + 0.1 * NOISE), noisy=True)
    assert fit.status == rr.Status.NOISY
    assert "search" not in fit.history
    fresh = gaussian(2, 500, DIM)
    expected = exact_stderr(TRUTH, X, fresh, 0.1)
    assert np.mean(((fit.model(fresh) - predict(TRUTH, fresh)) / expected) ** 2) < 2
    assert np.mean(fit.stderr(fresh) / expected) == pytest.approx(1, abs=0.1)


def test_a_rare_unit_is_found_and_has_its_own_wide_errors():
    truth = with_rare_unit(3.0)
    fit = rr.recover(KEY, FAMILY, X, predict(truth, X) + 0.02 * NOISE, noisy=True)
    assert rr.parameter_error(fit.model, truth) < 0.03
    beyond = gaussian(2, 50, DIM) * (np.arange(DIM) > 0) + 4 * np.eye(DIM)[0]
    expected = exact_stderr(truth, X, beyond, 0.02)
    assert np.mean(fit.stderr(beyond) / expected) == pytest.approx(1, abs=0.35)


def test_a_rare_unit_beyond_the_family_is_a_misfit():
    y = predict(TRUTH, X) + 3 * np.maximum(X[:, 0] - 2.88, 0) + 0.1 * NOISE
    with pytest.warns(rr.RecoveryWarning, match="more than noise explains"):
        assert rr.recover(KEY, FAMILY, X, y, noisy=True).status == rr.Status.MISFIT


def test_the_pipeline_alone_is_as_accurate_as_noise_allows():
    truth = rr.Network(TRUTH.v * np.array([1, 0.1, 0.5]), TRUTH.w, TRUTH.b, TRUTH.c)
    fit = rr.recover(KEY, FAMILY, X, predict(truth, X) + 0.5 * NOISE, noisy=True, method="tensor")
    assert fit.status == rr.Status.NOISY
    fresh = gaussian(2, 500, DIM)
    errors = (fit.model(fresh) - predict(truth, fresh)) / exact_stderr(truth, X, fresh, 0.5)
    assert np.mean(errors**2) < 2
