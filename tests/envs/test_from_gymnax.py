import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.envs import GymnaxState, from_gymnax
from tests.support import KEY


@pytest.fixture(scope="module")
def make():
    # It is slow to import, and each worker would pay for that while it collects the tests.
    return pytest.importorskip("gymnax").make


@pytest.fixture
def single_precision():
    """Some of gymnax's own environments fail in 64 bits."""
    with jax.enable_x64(False):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields", "rule", "ends"),
    [
        ("CartPole-v1", "x x_dot theta theta_dot", lambda s: int(s[2] > 0), True),
        ("Pendulum-v1", "theta theta_dot", lambda s: np.array([np.sign(s[1])]), False),
        ("MountainCar-v0", "position velocity", lambda s: 2 * int(s[1] >= 0), True),
    ],
)
def test_each_step_is_that_of_gymnasium(make, name, fields, rule, ends):
    sim = from_gymnax(*make(name), stochastic=False)
    other = pytest.importorskip("gymnasium").make(name)
    assert sim.horizon == other.spec.max_episode_steps
    other.reset(seed=0)
    state, step, observe = jax.jit(sim.reset)(KEY), jax.jit(sim.step), jax.jit(sim.observe)
    for h in range(sim.horizon):
        vector = np.array([getattr(state.env_state, field) for field in fields.split()], float)
        other.unwrapped.state = vector
        observation, expected, terminated, _, _ = other.step(rule(vector))
        reward, state = step(KEY, h, state, rule(vector))
        np.testing.assert_allclose(observe(h + 1, state), observation, atol=1e-5)
        assert reward == pytest.approx(expected, abs=1e-5) and state.env_state.time == 0
        assert sim.terminal(h + 1, state) == terminated
        if terminated:
            reward, after = step(KEY, h + 1, state, rule(vector))
            assert reward == 0 and jax.tree.all(jax.tree.map(np.array_equal, after, state))
            break
    assert terminated == ends


def test_the_level_is_the_environments_clock(make, single_precision):
    env, params = make("DiscountingChain-bsuite")
    sim = from_gymnax(env, horizon=12, stochastic=False)
    # The first action picks a chain, which pays at one later time.
    observation, state = env.reset_env(KEY, params)
    step, own_step, ours, total = jax.jit(sim.step), jax.jit(env.step_env), sim.reset(KEY), 0
    for h in range(12):
        observation, state, expected, *_ = own_step(KEY, state, jnp.int32(2), params)
        reward, ours = step(KEY, h, ours, 2)
        np.testing.assert_allclose(sim.observe(h + 1, ours), observation)
        assert reward == expected
        total += reward
    assert total > 0
    np.testing.assert_allclose(sim.observe(0, GymnaxState(observation, state)), observation)


@pytest.mark.slow
def test_other_parameters_and_actions(make):
    env, params = make("Pendulum-v1")
    params = params.replace(m=2.0, g=0.0, max_steps_in_episode=7)
    sim = from_gymnax(env, params, actions=rr.Finite([-2.0, 0.0, 2.0]))
    assert sim.horizon == 7 and not sim.stochastic
    state = sim.reset(KEY)
    gain = jax.jit(sim.step)(KEY, 0, state, 2.0)[1].env_state.theta_dot - state.env_state.theta_dot
    assert gain == pytest.approx(0.05 * 3 * 2 / 2)
    assert np.isfinite(rr.evaluate(KEY, sim, lambda h, state: 2.0, 2).mean)


def test_randomness_is_found(make, single_precision):
    assert from_gymnax(*make("BernoulliBandit-misc"), horizon=5).stochastic


def test_bad_arguments_are_named(make):
    env, params = make("Pendulum-v1")
    for arguments, options, message in [
        ([(env, params)], {}, "env must be a gymnax environment"),
        ([env, {}], {}, "params must be the environment's EnvParams"),
        ([env], dict(actions=[0, 1]), "actions must be Finite, Ball"),
        ([env], dict(actions=rr.Finite([0, 3])), "must lie within env's own"),
        ([env], dict(actions=rr.Finite([[0, 1]])), "must hold 1 number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            from_gymnax(*arguments, **options)


def test_a_wrapper_that_changes_steps_is_refused_by_name(make):
    from gymnax.wrappers.purerl import LogWrapper, StickyActionWrapper

    env, params = make("CartPole-v1")
    with pytest.raises(ValueError, match="pass over the wrapper StickyActionWrapper"):
        from_gymnax(LogWrapper(StickyActionWrapper(env, 1.0)), params, stochastic=False)
    assert from_gymnax(LogWrapper(env), params, stochastic=False).horizon == 500


def test_a_step_of_its_own_is_refused_at_any_depth(make):
    from gymnax.wrappers.purerl import GymnaxWrapper, StickyActionWrapper

    env, params = make("CartPole-v1")

    class Passing(GymnaxWrapper):
        def step_env(self, *arguments):
            return self._env.step_env(*arguments)

    class Scaled(type(env)):
        def step(self, *arguments):
            return jax.tree.map(lambda it: 2 * it, super().step(*arguments))

    with pytest.raises(ValueError, match="pass over the wrapper StickyActionWrapper"):
        from_gymnax(Passing(StickyActionWrapper(env, 1.0)), params)
    with pytest.raises(ValueError, match=r"pass over Scaled\.step"):
        from_gymnax(Scaled(), params)


@pytest.mark.slow
@pytest.mark.parametrize(("tick", "limit", "steps"), [(3, None, 4), (1, 5, 5)])
def test_episodes_end_where_the_environment_truncates_them(make, tick, limit, steps):
    from gymnax.environments import environment, spaces

    class Counter(environment.Environment):
        def reset_env(self, key, params):
            return jnp.zeros(1), environment.EnvState(time=0)

        def step_env(self, key, state, action, params):
            rare = jax.random.bernoulli(key, 1e-9)
            return jnp.zeros(1), state.replace(time=state.time + tick), 1.0 + rare, False, {}

        def action_space(self, params):
            return spaces.Discrete(1)

    if limit:
        Counter.is_truncated = lambda self, state, params: state.time >= limit
    params = environment.EnvParams(max_steps_in_episode=10)
    sim = from_gymnax(Counter(), params)
    assert sim.stochastic and rr.evaluate(KEY, sim, lambda h, state: 0, 2).mean == steps
    with pytest.raises(ValueError, match=r"at most params\.max_steps_in_episode, 10,"):
        from_gymnax(Counter(), params, horizon=11)
