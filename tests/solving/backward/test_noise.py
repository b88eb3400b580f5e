import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_recover.mdp.rare_outcomes import Situations
from jaxrl_recover.solving.backward.backup import Backup
from jaxrl_recover.solving.backward.features import unscaled_features
from jaxrl_recover.solving.backward.regression import FittedLevel
from jaxrl_recover.solving.backward.values import blank_level
from tests.solving.backward.support import FLOAT, model_of, rng, simulator


def source(draw, weighted=True):
    return model_of(simulator(lambda key, h, x, a: (a, x + draw(key, x))), weighted=weighted).noise


def means(noise, draws, function=lambda it: it):
    """For each of two replicates and 2,000 states."""
    totals = np.zeros((2, 2000))
    for replicate, weight, drawn in noise.scenarios(rng(), 2000, draws):
        totals[replicate] += weight * function(drawn()[0])
    return totals


def test_few_outcomes_are_listed_with_their_chances_however_rare():
    noise = source(lambda key, x: 1.0 * jax.random.bernoulli(key, 1e-3))
    assert noise.outcomes == 2 and noise.is_exact(2)
    mean = means(noise, 16)[0]
    assert np.ptp(mean) == 0 and mean[0] == pytest.approx(1e-3, rel=0.1)


@pytest.mark.slow
def test_strata_are_unbiased_independent_and_sharper_than_plain_draws():
    sharp, plain = (
        means(source(lambda key, x: jax.random.normal(key), it), 16, lambda z: np.maximum(z, 0))
        for it in (True, False)
    )
    for found in (sharp, plain):
        assert found.mean() == pytest.approx((2 * np.pi) ** -0.5, abs=0.01)
        assert abs(np.corrcoef(found)[0, 1]) < 0.1
    assert sharp.var() < plain.var() / 10


def test_a_law_that_depends_on_the_state_gets_fresh_keys():
    noise = source(lambda key, x: jax.lax.cond(x > 0, jax.random.normal, lambda _: x, key))
    keys = np.concatenate([it.noise()[0] for it in noise.scenarios(rng(), 100, 4)])
    assert not noise.pooled and len(np.unique(keys, axis=0)) == 400


def test_a_draw_that_never_varies_is_no_noise():
    assert source(lambda key, x: jax.random.uniform(key, maxval=0)).outcomes == 1
    assert source(lambda key, x: jnp.ones(())).outcomes == 1


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True], ids=["from the key alone", "after the action"])
def test_a_loss_whose_chance_depends_on_the_action_is_in_every_states_label(late):
    def step(key, h, x, action):
        def lose(key):
            return -5e3 * (jax.random.uniform(key) < 1e-3 * action)

        return jax.lax.cond(action > 0, lose, lambda _: 0.0, key) if late else lose(key), x

    model = model_of(simulator(step, actions=(0.0, 1.0), horizon=1))
    at = Situations(np.zeros(2, np.int32), np.zeros(2), np.array([0.0, 1.0]))
    assert model.noise.seek_rare_outcomes(rng(), at, 2**20) <= 2**20
    states = np.zeros(64)
    later = FittedLevel(*[blank_level(rng(), 1, 2, 2, FLOAT, FLOAT)] * 2)
    features = unscaled_features((0,), states[:, None])
    labels = Backup().by_scenarios(rng(), model, features, 0, states, 4, later)[0]
    np.testing.assert_allclose(labels.returns[:, 0, 1], -5, rtol=0.3)
