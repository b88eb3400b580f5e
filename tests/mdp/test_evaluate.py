import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.planning.drift import drift, step
from tests.support import KEY


@pytest.mark.key
def test_mean_and_standard_error_of_a_noisy_return():
    def noisy(key, h, state, action):
        reward, following = step(key, h, state, action)
        return reward + jax.random.normal(key), following

    sim = drift(step=noisy, stochastic=True)
    value = rr.evaluate(KEY, sim, lambda h, state: jnp.ones(1), episodes=10_000)
    # Positions 0 + 1 + 2 + 3 less 4 x 1.5, with four independent unit noises.
    assert value.stderr == pytest.approx(2 / 100, rel=0.05)
    assert abs(value.mean) < 4 * value.stderr


def test_a_value_of_finite_returns_is_finite():
    value = rr.Value.of(jnp.float32([0, 1e30, 2e30, 3e30]))
    assert [value.mean, value.stderr] == pytest.approx([1.5e30, 1e30 * (5 / 12) ** 0.5], rel=1e-5)


@pytest.mark.parametrize(
    ("policy", "episodes", "error", "message"),
    [
        (lambda h, state: jnp.ones(2), 5, ValueError, r"policy's action must have shape \(1,\)"),
        (None, 5, TypeError, "policy must be a function"),
        (lambda h, state: jnp.ones(1), 0, ValueError, "episodes must be at least 1"),
    ],
)
def test_bad_arguments_are_named(policy, episodes, error, message):
    with pytest.raises(error, match=message):
        rr.evaluate(KEY, drift(), policy, episodes)


@pytest.mark.parametrize("actions", [rr.Box(-1, 1), rr.Ball(1), rr.Finite([[-1.0], [1.0]])])
def test_an_action_outside_the_set_earns_nothing(actions):
    def run(size):
        def policy(h, state):
            return jnp.where(h == 2, size, 1.0)[None]

        return rr.evaluate(KEY, drift(actions=actions), policy, episodes=2).mean

    assert run(1 + 1e-7) == pytest.approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="not in actions, at level 2"):
        run(1.01)
    assert jnp.isnan(jax.jit(run)(1.01))


def test_no_action_is_too_large_for_an_unbounded_set():
    sim = drift(actions=rr.Unbounded(1))
    assert jnp.isfinite(rr.evaluate(KEY, sim, lambda h, state: jnp.full(1, 1e50), 2).mean)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jax", "numpy", "python"])
def test_floats_pass_down_a_pipeline_that_starts_as_integers(kind):
    def step(key, h, pipeline, order):
        return 1.0 * pipeline[0], (*pipeline[1:], order)

    make, reset = {
        "jax": (rr.Simulator, lambda key: (0,) * 28),
        "numpy": (rr.envs.from_numpy, lambda rng, n: (np.zeros(n, int),) * 28),
        "python": (rr.envs.from_python, lambda rng: (0,) * 28),
    }[kind]
    sim = make(horizon=31, actions=rr.Finite([0.25, 0.5]), step=step, reset=reset)
    assert rr.evaluate(KEY, sim, lambda h, state: 0.5, 2).mean == 1.5


def test_a_simulator_names_the_field_that_it_lacks():
    with pytest.raises(TypeError, match=r"Simulator.* missing 1 required keyword-only .*'reset'"):
        rr.Simulator(horizon=1, actions=rr.Finite([0]), step=step)
