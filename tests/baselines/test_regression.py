import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import jaxrl_recover as rr
from jaxrl_recover.baselines import AdamNetwork, Lifted, RandomFeatures, regression
from tests.support import (
    KEY,
    by_precision,
    fresh_error,
    gaussian,
    largest_array,
    relative_error,
    samples,
)

FAMILIES = [Lifted(2), RandomFeatures(40), AdamNetwork(6, steps=500)]


@pytest.mark.key
def test_lifted_fits_a_cubic_and_does_not_judge_it():
    x, fresh = (gaussian(seed, 26, 3).astype(by_precision("f8", "f4")) for seed in (0, 1))
    fit = rr.recover(KEY, Lifted(3), x, x.prod(axis=1) - 3)
    assert fit.status == rr.Status.UNREFINED
    assert relative_error(fit.model(fresh), fresh.prod(axis=1) - 3) < by_precision(1e-7, 0.03)


@given(seed=st.integers(0, 1000), power=st.integers(-30, 30))
def test_lifted_is_exact_for_a_polynomial_from_few_more_labels_than_coefficients(seed, power):
    def truth(x):
        a, b, c = (x / [1, 100, 0.01]).T
        return 10.0**power * (a * b * c - 2 * a**2 + b - 3)

    x, fresh = (gaussian(seed + it, 26, 3) * [1, 100, 0.01] for it in (0, 1))
    fit = rr.recover(KEY, Lifted(3), x, truth(x))
    assert fit.status == rr.Status.UNREFINED
    assert relative_error(fit.model(fresh), truth(fresh)) < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 90])
def test_the_penalty_is_about_the_best_that_hindsight_finds(count):
    settings = regression.RidgeSettings(block_entries=1)  # Several blocks, the last one short.
    fit = jax.jit(lambda x, y: regression.ridge_regression(lambda rows: rows, x, y, settings))
    ratios = []
    for seed in range(9):
        truth, x = gaussian(seed, 40), gaussian(seed + 10, count, 40)
        y = x @ truth + 4 * gaussian(seed + 20, count)
        peers = [Ridge(it, fit_intercept=False).fit(x, y).coef_ for it in np.logspace(-2, 3, 21)]
        best = min(relative_error(peer, truth) for peer in peers)
        ratios.append(relative_error(fit(x, y), truth) / best)
    assert 0.99 < np.median(ratios) < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("bias", [False, True])
def test_networks_approach_a_teacher_and_only_training_reaches_it(bias):
    truth, x, y = samples(0, 5, 2, 2000, bias=bias)
    families = RandomFeatures(20, bias), RandomFeatures(300, bias), AdamNetwork(8, bias)
    few, many, trained = (fresh_error(rr.recover(KEY, it, x, y).model, truth) for it in families)
    assert trained < 0.01 < many < 0.15 < few


@pytest.mark.slow
def test_a_plan_with_each_on_one_level_beats_the_myopic_policy_unjudged_and_saves(tmp_path):
    def probe(key, h):
        stock, choice = jax.random.uniform(key, (2,))
        return 3 * stock, jnp.round(choice)

    sim = rr.Simulator(  # A unit costs 0.5, and pays 1 on each later level. Myopia buys none.
        horizon=3,
        dim=3,
        actions=rr.Finite([0.0, 1.0]),
        features=lambda h, stock, bought: jnp.stack([stock, bought, 1.0]),
        step=lambda key, h, stock, bought: (stock - bought / 2, stock + bought),
        reset=lambda key: 0.0,
        probe=probe,
    )
    plan = rr.plan(KEY, sim, FAMILIES, samples=200, labels="backup")
    assert plan.status.tolist() == [rr.Status.UNREFINED] * 3
    assert [plan.policy(h, float(h)) for h in range(3)] == [1, 1, 0]
    rr.save(tmp_path / "plan", plan)
    assert list(rr.load(tmp_path / "plan", simulator=sim).policy.families) == FAMILIES
    for family in FAMILIES:
        with pytest.raises(ValueError, match="epsilon needs standard errors"):
            rr.plan(KEY, dataclasses.replace(sim, stochastic=True), family, epsilon=0.1)


@pytest.mark.slow
def test_a_trained_networks_argmax_is_that_of_a_fine_grid():
    _, x, y = samples(1, 2, 2, 300, bias=True)
    family = AdamNetwork(5, bias=True, steps=200)
    model = rr.recover(KEY, family, x, y).model
    found = jax.jit(family.maximize)(model, np.zeros(2), np.eye(2), rr.Box([-1, -1], 1))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 401)] * 2), axis=-1)
    assert -1e-12 <= model(found.action) - model(grid).max() < 0.02


def test_no_array_holds_every_monomial_of_every_sample():
    x = jax.ShapeDtypeStruct((100_000, 10), "float32")
    largest = largest_array(lambda x: rr.recover(KEY, Lifted(4), x, x[:, 0]), x)
    assert largest < 100_000 * Lifted(4).dimension(10) / 10


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda it: type(it).__name__)
def test_zero_labels_give_a_small_function_in_float32(family):
    x = gaussian(0, 50, 3).astype("float32")
    predictions = rr.recover(KEY, family, x, 0 * x[:, 0]).model(x)
    assert predictions.dtype == np.float32
    assert np.abs(predictions).max() < 1e-3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RandomFeatures(10_001), "width must be at most 10,000"),
        (lambda: AdamNetwork(0), "width must be at least 1"),
        (lambda: AdamNetwork(2, rate=0), "rate must be positive"),
        (lambda: AdamNetwork(2, decay=-1), "decay must be positive"),
        (lambda: rr.recover(KEY, Lifted(4), np.ones((5, 50)), np.ones(5)), "the limit is 10,000"),
        (lambda: rr.recover(KEY, Lifted(1), [[1]], [1], method="paper"), "method for Lifted"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_baseline_refuses_a_start_by_name():
    x, family = gaussian(0, 20, 2), rr.baselines.Lifted(1)
    with pytest.raises(ValueError, match="start needs a family that refines"):
        rr.recover(KEY, family, x, x[:, 0], start=rr.DensePolynomial([0, 1, 0], 2, 1))
