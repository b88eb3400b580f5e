import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.solving.backward.pilot import examine, is_periodic, is_symmetric, level_kinds
from jaxrl_recover.solving.backward.states import StateSampler
from jaxrl_recover.solving.diagnose import diagnose
from tests.solving.backward.support import FLOAT, model_of, rng, simulator


def rolled_out(sim):
    model = model_of(sim)
    return model, StateSampler().explore(rng(), model, 1)


def test_a_reward_on_one_level_is_seen_in_the_operations_though_no_episode_meets_it():
    sim = simulator(lambda key, h, x, a: (1.0 * ((h == 5) & (x > 1e6)), x + a))
    kinds = level_kinds(sim, FLOAT)
    np.testing.assert_array_equal(kinds != kinds[0], np.arange(8) == 5)


def test_a_terminal_level_counts_for_the_step_that_leads_to_it():
    sim = simulator(lambda key, h, x, a: (x, x + a), terminal=lambda h, x: (h == 4) & (x > 0))
    kinds = level_kinds(sim, FLOAT)
    assert np.flatnonzero(kinds != kinds[0]).tolist() == [3, 4]


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_host_simulator_is_replayed(noise):
    def step(rng, h, x, move):
        return x * (h == 3), x + move + noise * rng.normal(size=len(x))

    start = {"reset": lambda rng, n: rng.normal(size=n)}
    sim = rr.envs.from_numpy(horizon=16, actions=rr.Finite([-1.0, 1.0]), step=step, **start)
    model, trajectories = rolled_out(sim)
    pilot = examine(rng(), model, diagnose(sim, FLOAT), trajectories)
    assert pilot.noisy == bool(noise) and pilot.stationary and not pilot.proved
    assert np.flatnonzero(~pilot.usual).tolist() == [3, 15]


@pytest.mark.parametrize(("slope", "periodic"), [(0.0, True), (0.003, False)])
def test_an_angle_is_tested_by_whole_turns(slope, periodic):
    def step(key, h, x, push):
        return jnp.cos(x[0]) - slope * x[0] * (h == 6), x + jnp.stack([x[1], push])

    model, trajectories = rolled_out(simulator(step, lambda key: jax.random.normal(key, (2,))))
    assert is_periodic(rng(), model, trajectories, (0,)) == periodic


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scales", "served", "symmetric"),
    [([1, 1, 1], 0, True), ([1, 1, 1.2], 0, False), ([1, 1, 1], 1, False)],
)
def test_symmetry_takes_alike_noise_and_actions_that_pick_no_entry(scales, served, symmetric):
    def step(key, h, x, action):
        change = jnp.array(scales) * jax.random.normal(key, (3,))
        return x.max() * action, x + change - served * (jnp.arange(3) == action)

    model, trajectories = rolled_out(simulator(step, lambda key: jnp.zeros(3), range(3)))
    before = model.steps
    assert is_symmetric(rng(), model, trajectories, (0, 1, 2)) == symmetric
    assert model.steps - before <= 2 * 64 * 8
