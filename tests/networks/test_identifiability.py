"""Samples among which a kink could hide give no `ok` fit, and well-spread ones still do."""

import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.polynomials.teachers import error_on_fresh_inputs, quiet_recover
from tests.support import gaussian, predict, samples

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

FAMILY = rr.TwoLayer(3, bias=True)


def clustered(seed):
    rng = np.random.default_rng(seed)
    x = 3 * rng.normal(size=(4, 6))[rng.integers(4, size=400)] + 0.3 * rng.normal(size=(400, 6))
    truth = rr.Network(rng.choice([-1, 1], 3), rng.normal(size=(3, 6)), rng.normal(size=3) / 2, 0)
    return x, lambda z: predict(truth, (z - x.mean(axis=0)) / x.std(axis=0))


def test_fits_on_clusters_are_right_between_them_or_not_ok():
    trusted = 0
    for x, truth in map(clustered, range(200, 260)):
        if (fit := quiet_recover(FAMILY, x, truth(x))).ok:
            assert error_on_fresh_inputs(fit.model, truth, x) < 1e-6
            trusted += 1
    assert trusted >= 15


def test_two_kinks_in_one_gap_are_underdetermined():
    x = gaussian(0, 400, 6)
    x[:, 0] = np.sign(x[:, 0]) + 0.1 * x[:, 0]
    truth = rr.Network([1, 1], np.eye(6)[[0, 0]], [0.4, -0.4], 0)
    fit = quiet_recover(FAMILY, x, predict(truth, x))
    assert fit.residual < 1e-10
    assert fit.status == rr.Status.UNDERDETERMINED


@pytest.mark.parametrize("width", [1, 2])
def test_a_family_too_wide_for_well_spread_samples_stays_ok(width):
    for seed in range(10):
        truth, x, y = samples(seed, 6, width, 400, bias=True)
        fit = quiet_recover(FAMILY, x, y)
        assert fit.status == rr.Status.EXACT
        assert rr.parameter_error(fit.model, truth) < 1e-8


def test_a_users_activation_is_ok_only_if_the_samples_show_its_kinks():
    family, x = rr.TwoLayer(2, jax.nn.relu6, bias=True), gaussian(0, 600, 4)

    def fitted(scale):
        def truth(z):
            return np.clip(scale * z[:, :2] + 1, 0, 6) @ [1, -1]

        fit = quiet_recover(family, x, truth(x))
        return fit, error_on_fresh_inputs(fit.model, truth, x)

    fit, error = fitted(5)
    assert fit.status == rr.Status.EXACT and error < 1e-8
    fit, _ = fitted(5 / x[:, :2].max())  # The cap lies just beyond the samples.
    assert fit.residual < 1e-10 and fit.status == rr.Status.UNDERDETERMINED
