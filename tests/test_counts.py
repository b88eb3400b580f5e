"""What would hold a GPU back, counted on any machine."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover import _device
from jaxrl_recover._flags import run_ahead
from jaxrl_recover._jax import branch, loop
from jaxrl_recover.mdp import backward
from jaxrl_recover.mdp.rollouts import Episodes, map_states
from tests.counting import host_reads, loop_steps
from tests.support import KEY, samples


@pytest.mark.slow
def test_a_small_recovery_takes_few_loop_steps_and_few_reads():
    problems = [samples(seed, 32, 3, 4 * 32 * 3)[1:] for seed in range(5)]
    counts = []
    with jax.enable_x64(False), loop_steps() as steps:
        for x, y in jax.device_put(problems):
            with host_reads() as reads:
                fit = rr.recover(KEY, rr.TwoLayer(3), x, y)
            jax.effects_barrier()
            counts.append((len(steps), len(reads)))
            steps.clear()
            assert fit.ok
    steps, reads = np.median(counts, axis=0)
    assert 10 <= steps <= 40 and 1 <= reads <= 4


@pytest.mark.slow
def test_a_plan_is_read_about_once_a_level_and_guesses_change_nothing(monkeypatch):
    problem = rr.envs.budget_mdp(KEY, horizon=10)
    with monkeypatch.context() as patch:
        patch.setattr(backward, "_WORTH_GUESSING", 11)
        careful = rr.plan(KEY, problem.simulator, problem.family)
    with host_reads() as reads:
        plan = rr.plan(KEY, problem.simulator, problem.family)
    assert plan.ok and 10 <= len(reads) <= 15
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (plan, careful)))


@given(st.lists(st.sampled_from([1, 1, 1, 2, 3, 6]), max_size=30))
def test_running_ahead_gives_the_states_of_running_in_turn(starts):
    calls = []

    def step(number, total):
        def halve_or_triple(carry):
            n, steps = carry
            return branch(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        calls.append(number)
        return loop(lambda it: it[0] > 1, halve_or_triple, (jnp.int32(starts[number]), total))[1]

    found = list(run_ahead(step, 0, range(len(starts))))
    collatz_steps = {1: 0, 2: 1, 3: 7, 6: 8}
    assert found == list(enumerate(np.cumsum([collatz_steps[it] for it in starts])))
    assert len(calls) <= len(starts) + 6  # Wrong guesses soon end the guessing.


@pytest.mark.parametrize(("gigabytes", "batch"), [(None, 512), (4, 2048), (80, 8192)])
def test_a_levels_states_are_one_batch_where_they_fit(gigabytes, batch, monkeypatch):
    stats = {"bytes_limit": gigabytes * 2**30} if gigabytes else None
    device = SimpleNamespace(platform="gpu" if gigabytes else "cpu", memory_stats=lambda: stats)
    monkeypatch.setattr(_device, "default_device", lambda: device)
    sim, states = SimpleNamespace(actions=rr.Ball(8), dim=8), jnp.zeros(8192)
    mapped = jax.make_jaxpr(lambda it: map_states(sim, jnp.sinh, Episodes(it, it, it, 0), False))
    assert f"[{batch}] = sinh" in str(mapped(states))
