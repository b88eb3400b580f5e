"""A family with offsets fits years and Unix seconds as it fits standard columns."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from tests.polynomials.teachers import WRONG, all_monomials, quiet_recover, random_ridge
from tests.support import KEY, gaussian, predict, relative_error, teacher

pytestmark = pytest.mark.slow

YEARS, SECONDS = (2010, 9), (1.7e9, 5e4)
CUBIC = gaussian(7, 20)


def cubic(z):
    return all_monomials(z, 3) @ CUBIC


def columns(seed, frame, dtype="float64", count=200):
    """Two columns in that frame beside a standard one, and all three standardised."""
    origin, units = np.array([frame[0], -frame[0], 0]), np.array([frame[1], frame[1], 1])
    x = (origin + units * gaussian(seed, count, 3)).astype(dtype)
    return x, (x - origin) / units


@pytest.fixture(scope="module")
def in_seconds():
    x, z = columns(0, SECONDS)
    return rr.recover(KEY, rr.Polynomial(3), x, cubic(z)), *columns(1, SECONDS)


@given(st.integers(0, 99), st.integers(-9, 9), st.integers(0, 9), st.booleans())
def test_a_polynomial_is_exact_at_any_distance_in_any_units(seed, units, distance, single):
    dtype, error = ("float32", 1e-5) if single else ("float64", 1e-12)
    frame = 10.0 ** (units / (1 + 3 * single)) * np.array([10.0 ** (distance / (1 + single)), 1])
    (x, z), (fresh, standard) = (columns(it, frame, dtype) for it in (seed, 1000))
    fit = rr.recover(KEY, rr.Polynomial(3), x, cubic(z).astype(dtype))
    assert fit.status == rr.Status.EXACT
    assert relative_error(fit.model(fresh), cubic(standard)) < error


@pytest.mark.parametrize(("frame", "dtype"), [(YEARS, "float32"), ((1.7e9, 60), "float64")])
@pytest.mark.parametrize(
    ("family", "truth"),
    [
        (rr.TwoLayer(2, bias=True), lambda z: predict(teacher(0, 3, 2, bias=True), z)),
        (rr.Ridge(2, 2), random_ridge(0, 3, 2, 2)),
    ],
    ids=["network", "ridge"],
)
def test_other_families_are_exact_while_their_raw_weights_can_be(family, truth, frame, dtype):
    (x, z), (fresh, standard) = (columns(it, frame, dtype) for it in (0, 1))
    fit = rr.recover(KEY, family, x, truth(z).astype(dtype))
    assert fit.status == rr.Status.EXACT
    assert relative_error(fit.model(fresh), truth(standard)) < WRONG[x.dtype] / 10
    assert not quiet_recover(family, x, (truth(z) + 0.01 * z[:, 0] ** 3).astype(dtype)).ok


@pytest.mark.parametrize(("origin", "dtype"), [(101325, "float32"), (-1e13, "float64")])
@pytest.mark.parametrize(
    ("family", "truth"),
    [
        (rr.Polynomial(3), cubic),
        (rr.TwoLayer(2, bias=True), lambda z: predict(teacher(0, 3, 2, bias=True), z)),
        (rr.Ridge(2, 2), random_ridge(0, 3, 2, 2)),
    ],
    ids=["polynomial", "network", "ridge"],
)
def test_the_labels_origin_changes_no_verdict(family, truth, origin, dtype):
    x, fresh = (gaussian(it, 200, 3).astype(dtype) for it in (0, 1))
    y = origin + truth(x.astype(float))
    fit = rr.recover(KEY, family, x, y.astype(dtype))
    errors = np.asarray(fit.model(fresh), float) - origin - truth(fresh.astype(float))
    assert fit.status == rr.Status.EXACT
    assert np.sqrt(np.mean(errors**2)) < 2 * np.finfo(dtype).eps * abs(origin)
    wrong = quiet_recover(family, x, (y + np.sin(4 * x[:, 0]) / 3).astype(dtype))
    assert wrong.status == rr.Status.MISFIT
    assert wrong.residual == pytest.approx(0.23 / abs(origin), rel=0.3)


def test_noise_is_noise_at_any_origin_and_rare_events_are_no_outliers():
    x = gaussian(0, 2000, 3)
    fit = rr.recover(KEY, rr.Polynomial(3), x, 1e12 + cubic(x) + gaussian(3, 2000), noisy=True)
    assert fit.status == rr.Status.NOISY
    assert np.mean(fit.stderr(x) ** 2) == pytest.approx(20 / 2000, rel=0.35)
    clicks = gaussian(3, 2000) > 1.645
    fit = rr.recover(KEY, rr.Polynomial(3), x, clicks, noisy=True)
    assert fit.ok and fit.model(x).mean() == pytest.approx(0.05, abs=0.015)


def test_inputs_that_leave_a_network_too_few_digits_are_told_the_remedy():
    x, z = columns(0, SECONDS, "float32")
    y = predict(teacher(0, 3, 2, bias=True), z).astype("float32")
    with pytest.warns(rr.RecoveryWarning, match="centre it or use float64"):
        assert not rr.recover(KEY, rr.TwoLayer(2, bias=True), x, y).ok


def test_coefficients_are_those_of_the_raw_monomials():
    x = np.linspace(1995, 2025, 40)
    truth = np.polynomial.Polynomial([1, 2, -1, 0.7], domain=[1995, 2025])
    fit = rr.recover(KEY, rr.Polynomial(3), x[:, None], truth(x))
    np.testing.assert_allclose(fit.model.coefficients, truth.convert().coef, rtol=1e-10)


def test_noisy_fit_and_baseline_agree_with_least_squares_on_standard_columns():
    x, z = columns(0, SECONDS, count=2000)
    y, design = cubic(z) + gaussian(3, 2000), all_monomials(z, 3)
    fit, expected = rr.recover(KEY, rr.Polynomial(3), x, y, noisy=True), np.linalg.lstsq(design, y)
    assert fit.status == rr.Status.NOISY
    assert relative_error(fit.model(x), design @ expected[0]) < 5e-3
    assert np.mean(fit.stderr(x) ** 2) == pytest.approx(20 / 2000, rel=0.35)
    lifted = rr.recover(KEY, rr.baselines.Lifted(3), x, cubic(z))
    assert relative_error(lifted.model(x), cubic(z)) < 1e-8


def test_saving_and_warm_starts_keep_the_digits(in_seconds, tmp_path):
    fit, x, z = in_seconds
    rr.save(tmp_path / "fit", fit)
    again = rr.recover(KEY, rr.Polynomial(3), x, cubic(z), start=fit.model)
    for model in (rr.load(tmp_path / "fit").model, again.model):
        assert relative_error(model(x), cubic(z)) < 1e-12


def test_a_model_follows_coefficients_that_are_changed():
    x, z = columns(0, (5, 1))
    model, other = rr.recover(KEY, rr.Polynomial(3), x, cubic(z)).model, gaussian(1, 20)
    assert np.any(model.origin)
    changed = dataclasses.replace(model, coefficients=other)
    np.testing.assert_allclose(changed(x), all_monomials(x, 3) @ other)
    np.testing.assert_allclose(jax.tree.map(lambda it: 2 * it, model)(x), 2 * cubic(z), atol=1e-9)
    gradient = jax.grad(lambda model: model(x[0]))(model)
    np.testing.assert_allclose(gradient.coefficients, all_monomials(x[:1], 3)[0])
    assert not np.any(gradient.centred)


def test_a_plan_finds_the_best_time_in_unix_seconds():
    def step(key, h, due, at):
        return -(((at[0] - due - 600) / 3600) ** 2), due + 60

    def probe(key, h):
        due, at = 1.7e9 + 3600 * jax.random.normal(key, (2,))
        return due, at[None]

    sim = rr.Simulator(
        horizon=2,
        dim=2,
        actions=rr.Box(1.7e9 - 86400, 1.7e9 + 86400),
        features=lambda h, due, at: jnp.append(due, at),
        step=step,
        reset=lambda key: 1.7e9,
        probe=probe,
        affine=True,
    )
    plan = rr.plan(KEY, sim, rr.Polynomial(2))
    plan.check()
    assert plan.policy(0, 1.7e9)[0] == pytest.approx(1.7e9 + 600, abs=1e-4)
