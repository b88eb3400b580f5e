import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover.solving.backward import targets
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.regression import FittedLevel, PassSettings, Regression
from jaxrl_recover.solving.backward.targets import LevelLabels
from jaxrl_recover.solving.backward.values import blank_level
from tests.solving.backward.support import FLOAT, rng

COUNT = 4000
X, EVEN = np.linspace(-2, 2, COUNT)[None], np.full(COUNT, 1 / COUNT)
CHOICES = make_choices(rr.Finite([0, 1]), FLOAT)
compress, cap_ruin = jax.jit(targets.compress), jax.jit(lambda it: targets.cap_ruin(it, 10.0))


def fitted(labels, settings):
    blank = blank_level(rng(), 1, 2, 8, FLOAT, FLOAT)
    return Regression().fit(FittedLevel(blank, blank), blank, CHOICES, labels, 20, settings)[0]


def gamble(seed, chance, size, sure):
    """Two replicates of a rare payment against a sure one, (2, 1, 2, n)."""
    rare = size * (rng(seed).random((2, COUNT)) < chance)
    return np.stack([rare, np.full_like(rare, sure)], axis=1)[:, None]


@given(st.integers(0, 99), st.sampled_from([0.003, 0.01]), st.sampled_from([-1, 1]), st.booleans())
def test_compression_keeps_the_best_mean_under_rare_losses_and_prizes(seed, chance, sign, larger):
    returns = gamble(seed, chance, sign / chance, 0.0)
    returns[:, :, 1] = returns[:, :, 0].mean() * (1.3 if larger else 0.7)
    y, _ = compress(cap_ruin(returns), EVEN)
    assert y[0].mean(axis=1).argmax() == returns.mean(axis=(0, 1, 3)).argmax()


@given(st.integers(0, 99), st.floats(-20, 20))
def test_compression_keeps_each_states_order_at_any_scale(seed, exponent):
    returns = rng(seed).standard_cauchy((1, 1, 4, COUNT)) * 10**exponent
    y, knee = compress(returns, EVEN)
    np.testing.assert_array_equal(y.argsort(axis=1), returns[0].argsort(axis=1))
    level = blank_level(rng(), 1, 4, 2, FLOAT, FLOAT)._replace(knee=knee)
    advantages = returns[0, 0] - returns[0, 0].mean(axis=0)
    np.testing.assert_allclose(level.advantages(y[0]), advantages, rtol=1e-6)


@pytest.mark.parametrize("replicates", [1, 2])
def test_a_certain_ruin_is_capped_and_stays_the_worst(replicates):
    returns = np.tile(rng().random((1, 1, 3, COUNT)), (replicates, 1, 1, 1))
    returns[:, :, 2, ::2] = -1e30
    softened = np.asarray(cap_ruin(returns))
    np.testing.assert_array_equal(softened.argsort(axis=2), returns.argsort(axis=2))
    assert softened.min() > -11 and np.array_equal(softened[:, :, :2], returns[:, :, :2])


@pytest.mark.slow
def test_only_the_planning_value_allows_for_slips():
    returns = np.vstack([np.sin(X), np.sin(X) - 1])
    level, planning = fitted(
        LevelLabels(X, returns[None, None], EVEN > 0, returns), PassSettings(slip=0.3)
    )
    np.testing.assert_allclose(level.state_value_on_host(X), returns[0], atol=0.05)
    np.testing.assert_allclose(planning.state_value_on_host(X), returns[0] - 0.15, atol=0.05)
    np.testing.assert_allclose(level.advantages(level.scores(X))[0], 0.5, atol=0.01)


def test_rare_prizes_count_in_full_in_the_value_and_the_advantages():
    returns = gamble(0, 0.02, 250.0, 1.0)
    level, mean = (
        fitted(LevelLabels(X, returns, EVEN > 0), PassSettings(noisy=True)).level,
        returns[:, 0, 0].mean(),
    )
    assert level.state_value_on_host(X).mean() == pytest.approx(mean, rel=0.03)
    lead = -np.diff(level.advantages(level.scores(X)), axis=0).mean()
    assert lead == pytest.approx(mean - 1, rel=0.2)
