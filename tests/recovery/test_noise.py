"""One shape serves most tests, so that it compiles once."""

import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.recovery.interactions import has_interaction
from jaxrl_recover.recovery.residual_tests import project_inputs
from scripts.bench.noise import UNEVEN, constant, trial
from tests.polynomials.teachers import quiet_recover, random_ridge
from tests.support import KEY, Linear, gaussian, predict, samples, teacher

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

DIM, WIDTH, COUNT = 10, 3, 4000
TRUTH, X, Y = samples(0, DIM, WIDTH, COUNT)
NOISE = 0.1 * gaussian(1, COUNT)


def trials(deviation, **options):
    rows = [trial(seed, COUNT, deviation, dim=DIM, width=WIDTH, **options) for seed in range(20)]
    return np.transpose(rows)


@pytest.mark.parametrize(
    "deviation",
    [constant(0.1), constant(0.5), UNEVEN["0.1 exp(x_1)"]],
    ids=["0.1", "0.5", "uneven"],
)
def test_error_is_at_the_cramer_rao_bound_and_intervals_cover(deviation):
    errors, bounds, covered, ok = trials(deviation)
    assert np.median(errors / bounds) <= 1.15
    assert 0.90 <= covered.mean() <= 0.98
    assert ok.sum() >= 19


def test_robust_loss_ignores_gross_outliers():
    errors, bounds, covered, ok = trials(constant(0.1), robust=True, outliers=0.05)
    assert np.median(errors / bounds) <= 1.3
    assert 0.90 <= covered.mean() <= 0.98
    assert ok.sum() >= 19


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(
    "y",
    [predict(teacher(0, DIM, 4), X), predict(teacher(0, DIM, 3, "squared_relu"), X), Y + 0.3],
    ids=["too narrow", "wrong activation", "offset"],
)
def test_structure_in_the_residual_is_a_misfit(y, robust):
    with pytest.warns(rr.RecoveryWarning, match="more than noise explains"):
        fit = rr.recover(KEY, rr.TwoLayer(WIDTH), X, y + NOISE, noisy=True, robust=robust)
    assert fit.status == rr.Status.MISFIT


def test_labels_that_turn_out_exact_are_exact():
    fit = rr.recover(KEY, rr.TwoLayer(WIDTH), X, Y, noisy=True)
    assert fit.status == rr.Status.EXACT
    assert fit.stderr(X).max() < 1e-12


def test_no_unit_is_kept_to_fit_noise():
    narrow = teacher(0, DIM, 1)
    fit = rr.recover(KEY, rr.TwoLayer(WIDTH), X, predict(narrow, X) + NOISE, noisy=True)
    assert fit.status == rr.Status.NOISY
    assert np.count_nonzero(np.linalg.norm(fit.model.w, axis=1)) == 1


def test_dependent_columns_are_underdetermined():
    x = np.column_stack([X[:, 1:], X[:, 1]])
    with pytest.warns(rr.RecoveryWarning, match="UNDERDETERMINED"):
        assert not rr.recover(KEY, rr.TwoLayer(WIDTH), x, predict(TRUTH, x) + NOISE, noisy=True).ok


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_stderr_matches_linear_regression_under_vmap(dtype):
    x, fresh = (X[:, :4] * [1, 10, 0.1, 1]).astype(dtype), gaussian(2, 500, 4).astype(dtype)
    sigmas = np.array([0.1, 3], dtype)

    def stderr(sigma):
        fit = rr.recover(KEY, Linear(), x, x[:, 0] + sigma * (10 * NOISE).astype(dtype), noisy=True)
        return fit.status, fit.stderr(fresh)

    status, found = jax.vmap(stderr)(sigmas)
    expected = sigmas[:, None] * np.sqrt(np.sum(fresh @ np.linalg.inv(x.T @ x) * fresh, axis=1))
    assert np.all(status == rr.Status.NOISY)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, rtol=0.3)  # 64 draws scatter by 9%.


def test_stderr_without_noise_is_zero_or_unknown():
    x = X[:30, :3]
    assert not rr.recover(KEY, Linear(), x, x[:, 0]).stderr(x).any()
    with pytest.warns(rr.RecoveryWarning):
        assert np.isnan(rr.recover(KEY, Linear(), x, Y[:30]).stderr(x)).all()


def test_a_missing_unit_that_few_samples_touch_is_a_misfit():
    direction = np.ones(DIM) / DIM**0.5
    y = Y + 2 * np.maximum(X @ direction - 2.3, 0) + NOISE / 5  # On for about 40 samples.
    with pytest.warns(rr.RecoveryWarning, match="MISFIT"):
        assert not rr.recover(KEY, rr.TwoLayer(WIDTH), X, y, noisy=True).ok


def test_skewed_and_heavy_tailed_noise_is_only_noise():
    rng = np.random.default_rng(0)
    rare_wins = (rng.random(COUNT) < 0.1) - 0.1
    for noise in (rare_wins, rare_wins * np.abs(Y), 0.1 * rng.standard_t(3, COUNT)):
        assert rr.recover(KEY, rr.TwoLayer(WIDTH), X, Y + noise, noisy=True).ok


@pytest.mark.parametrize(
    ("share", "size", "spread"),
    [(0.05, 1.5, 0), (0.002, -100, 0), (0.05, 30, 50), (0.05, 0, 40), (0.05, 20, 0), (0.15, 10, 0)],
)
def test_gross_outliers_are_named(share, size, spread):
    rng = np.random.default_rng(0)
    y = Y + NOISE + (rng.random(COUNT) < share) * rng.normal(size, spread, COUNT)
    with pytest.warns(rr.RecoveryWarning, match="OUTLIERS.*robust=True.*heavy_tails=True"):
        assert rr.recover(KEY, rr.TwoLayer(WIDTH), X, y, noisy=True).status == rr.Status.OUTLIERS


def test_heavy_tails_are_averaged_when_asked():
    spikes = np.random.default_rng(0).choice([-10, 0, 10], COUNT, p=[0.01, 0.98, 0.01])
    fit = rr.recover(KEY, rr.TwoLayer(WIDTH), X, Y + NOISE + spikes, heavy_tails=True)
    assert fit.ok and np.mean((fit.model(X) - Y) ** 2) < 4 * np.mean(fit.stderr(X) ** 2)


def test_interactions_are_told_from_noise_that_has_their_size():
    @jax.jit
    def seen(x, residuals):
        return has_interaction(KEY, project_inputs(x, x[:, 0]), residuals, abs(residuals), 1)

    for seed in range(5):
        x, noise = gaussian(seed, COUNT, 30), gaussian(seed + 9, COUNT)
        turned = x @ np.linalg.qr(gaussian(seed + 19, 30, 3))[0]
        parity, ripple = np.sign(x[:, 2:5]).prod(axis=1), np.sin(6 * x[:, 7])
        for term in (x[:, 2:5].prod(1), x[:, 2:6].prod(1), turned.prod(1), parity, ripple):
            assert seen(x, term + 0.1 * noise)
            assert not seen(x, term * noise) and not seen(x, abs(term) * (noise**2 - 1))


def test_a_slope_within_each_cluster_is_not_taken_for_noise():
    for seed in range(5):
        offsets, noise = gaussian(seed, COUNT, 4), gaussian(seed + 9, COUNT)
        centres, slopes = (np.resize(gaussian(seed + it, 8, 4), (COUNT, 4)) for it in (19, 29))
        slopes -= slopes.mean(axis=0)
        x, term = centres + 0.02 * offsets, 0.2 * np.sum(slopes * offsets, axis=1)
        for error, status in ((term + noise, rr.Status.MISFIT), (noise, rr.Status.NOISY)):
            assert quiet_recover(Linear(), x, x[:, 0] + error, noisy=True).status == status


def test_many_repeats_of_barely_enough_inputs_are_underdetermined():
    rows = np.arange(COUNT) % (DIM * WIDTH + 3)
    with pytest.warns(rr.RecoveryWarning, match="UNDERDETERMINED"):
        assert not rr.recover(KEY, rr.TwoLayer(WIDTH), X[rows], Y[rows] + NOISE, noisy=True).ok


def test_a_polynomial_of_too_high_a_degree_is_not_taken_for_noise():
    def fit(seed, degree, deviation):
        x, noise = gaussian(seed, 300, 8), gaussian(seed + 100, 300)
        y = random_ridge(seed, 8, 3, degree)(x) + deviation(x) * noise
        return quiet_recover(rr.Ridge(3, 3), x, y, noisy=True)

    assert not any(fit(seed, p, lambda x: 0.1).ok for seed in range(8) for p in (4, 5))
    assert sum(fit(seed, 3, lambda x: 0.3 * np.exp(x[:, 0])).ok for seed in range(8)) >= 7
