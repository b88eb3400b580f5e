import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_recover as rr
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.planning.samplers import draw_query
from jaxrl_recover.planning.settings import PlanTuning
from tests.planning.drift import drift
from tests.support import KEY


@pytest.mark.parametrize("dim", [1, 40])
def test_queries_follow_the_gaussian_restricted_to_the_reachable_ball(dim):
    @jax.jit
    def lengths(radius):
        sim = rr.Simulator(
            horizon=1,
            actions=rr.Unbounded(dim),
            features=lambda h, state, action: action,
            step=lambda key, h, state, action: (0.0, state),
            reset=lambda key: 0.0,
            locate=lambda h, x: (0.0, x),
            radius=radius,
        )
        signature = find_signature(sim, float)
        keys = jax.random.split(KEY, 4000)
        queries = jax.vmap(lambda key: draw_query(key, sim, signature, 0, False))(keys)
        return jnp.linalg.norm(queries.action, axis=1)

    for radius in (1e-4, dim**0.5, np.inf):
        shares = stats.chi.cdf(lengths(radius), dim) / stats.chi.cdf(radius, dim)
        assert shares.max() <= 1
        assert stats.kstest(shares, "uniform").pvalue > 1e-3


def test_only_stages_with_little_work_go_unoptimised():
    many_actions = dataclasses.replace(drift(), actions=rr.Finite(np.arange(1000)))
    assert PlanTuning().is_small(drift(), 1000)
    assert not PlanTuning().is_small(drift(), 10**6)
    assert not PlanTuning().is_small(many_actions, 1000)
