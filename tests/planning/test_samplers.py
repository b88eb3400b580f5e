import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_recover as rr
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.planning.labels import LevelFlags
from jaxrl_recover.planning.policy import Families, GreedyPolicy
from jaxrl_recover.planning.samplers import Sampling, draw_query, sample_level
from jaxrl_recover.planning.settings import PlanTuning, SamplerTuning
from tests.planning.drift import WEIGHTS, drift, step
from tests.planning.test_backward import Cornered
from tests.support import KEY, Line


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


@pytest.mark.slow
def test_blocks_change_no_label_and_no_count():
    def noisy_step(key, h, state, action):
        reward, following = step(key, h, state, action)
        spoilt = (h == 3) & (state["position"] > 4.6)  # Few episodes come here.
        return jnp.where(spoilt, jnp.nan, reward + jax.random.normal(key)), following

    sim = drift(step=noisy_step, stochastic=True, terminal=lambda h, state: state["position"] < -2)
    models, seed = (Line(np.abs(WEIGHTS)),), np.zeros(2, np.uint32)
    policy = GreedyPolicy(sim, models, seed, Families([Cornered()]), (0,) * 4, np.dtype(float))
    record = LevelFlags(*np.ones((len(LevelFlags._fields), 4), bool))

    def sample(block_bytes):
        sampling = Sampling(1201, tuning=SamplerTuning(block_bytes=block_bytes))
        program = jax.jit(lambda *given: sample_level(*given, sampling))
        traced = program.trace(KEY, policy, np.int32(1), record)
        x, labels, _ = traced.lower().compile()(KEY, policy, np.int32(1), record)
        return (x, labels.values, labels.steps, labels.record), "f64[401]" in str(traced.jaxpr)

    (whole, _), (blocked, in_blocks) = sample(2**30), sample(1000)
    assert in_blocks and whole[3].finite.tolist() == [True, True, True, False]
    chex.assert_trees_all_close(blocked, whole, rtol=1e-12, atol=1e-12)


def test_only_stages_with_little_work_go_unoptimised():
    many_actions = dataclasses.replace(drift(), actions=rr.Finite(np.arange(1000)))
    assert PlanTuning().is_small(drift(), 1000)
    assert not PlanTuning().is_small(drift(), 10**6)
    assert not PlanTuning().is_small(many_actions, 1000)
