import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.envs.complete import best_in_ball
from jaxrl_recover.envs.planted import GapState
from tests.support import KEY, gaussian

BUILDERS = [rr.envs.policy_complete_mdp, rr.envs.bellman_complete_mdp, rr.envs.gap_mdp]
KEYS = jax.random.split(KEY, 50_000)
compiled_best_in_ball = jax.jit(best_in_ball)


def wandering(sim):
    """A policy that depends on the level, and on the state and its scale."""

    def steer(h, state):
        action = jnp.sin(3 * state.position + 2 * state.budget + h + jnp.arange(sim.actions.dim))
        return action / jnp.linalg.norm(action)

    return steer if isinstance(sim.actions, rr.Ball) else lambda h, state: (h + state.decision) % 4


def sampled_labels(sim, x, following):
    """The mean and standard error of reward + following(next state) at each row of x."""

    def at(x):
        rewards, states = jax.vmap(lambda key: sim.step(key, 0, *sim.locate(0, x)))(KEYS)
        labels = rewards + jax.vmap(following)(states)
        return labels.mean(), labels.std() / len(KEYS) ** 0.5

    return map(np.asarray, jax.lax.map(at, x))


def in_unit_ball(count):
    x = gaussian(0, count, 8)
    return x / np.linalg.norm(x, axis=1, keepdims=True) * np.linspace(0.3, 1, count)[:, None]


def assert_is_a_network(problem, following):
    """Regress the labels on the units of the reward, and find nothing but noise left."""
    sim, x = problem.simulator, in_unit_ball(24)
    world = sim.step.args[0]
    y = np.maximum(x @ np.hstack([world.sensing, world.slopes[:, None] * world.steering]).T, 0)
    means, errors = sampled_labels(sim, x, following)
    errors = errors + 1e-12
    weights = np.linalg.lstsq(y / errors[:, None], means / errors)[0]
    assert np.all(np.abs(y @ weights - means) < 4 * errors)
    assert np.linalg.norm(y @ (weights - world.reward)) > 10 * np.linalg.norm(errors)


@given(st.integers(0, 10**6))
def test_best_in_ball_is_not_beaten_by_scipy(seed):
    weights, offsets, slopes, chance = gaussian(seed, 4, 4)
    offsets, slopes = offsets / 2, np.abs(slopes) * (chance > -1)

    def network(b):
        return np.maximum(offsets + slopes * b, 0) @ weights

    best = np.asarray(compiled_best_in_ball(weights, offsets, slopes))
    assert np.linalg.norm(best) <= 1 + 1e-12
    tries = gaussian(seed + 1, 5000, 4)
    tries /= np.linalg.norm(tries, axis=1, keepdims=True)
    ball = dict(type="ineq", fun=lambda b: 1 - b @ b)
    start = tries[np.argmax(network(tries))]
    found = scipy.optimize.minimize(lambda b: -network(b), start, constraints=ball, tol=1e-12).x
    assert network(best) >= network(found / max(1, np.linalg.norm(found))) - 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDERS)
def test_values_match_sampled_episodes(build):
    problem = build(KEY)
    sim = problem.simulator
    assert problem.value(problem.optimal_policy) == pytest.approx(float(problem.optimal_return))
    assert problem.value(problem.myopic_policy) == pytest.approx(float(problem.myopic_return))
    assert problem.myopic_return < problem.optimal_return
    for policy in (problem.optimal_policy, wandering(sim)):
        sampled = rr.evaluate(KEY, sim, policy, episodes=100_000)
        assert abs(problem.value(policy) - sampled.mean) < 4 * sampled.stderr


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDERS)
def test_q_solves_the_bellman_equation(build):
    problem, x = build(KEY), in_unit_ball(6)
    sim = problem.simulator
    pairs = jax.vmap(sim.locate, (None, 0))(0, x)
    np.testing.assert_allclose(jax.vmap(sim.features, (None, 0, 0))(0, *pairs), x, atol=1e-14)

    def value(state):
        return problem.q(1, state, problem.optimal_policy(1, state))

    means, errors = sampled_labels(sim, x, value)
    assert np.all(np.abs(jax.vmap(problem.q, (None, 0, 0))(0, *pairs) - means) <= 4 * errors)
    state, actions = sim.reset(KEY), jax.vmap(sim.actions.sample)(KEYS)
    assert jax.vmap(problem.q, (None, None, 0))(1, state, actions).max() <= value(state) + 1e-12


@pytest.mark.slow
def test_any_policy_has_a_network_q():
    problem = rr.envs.policy_complete_mdp(KEY)
    sim = problem.simulator
    # The last level's reward is certain, so this is Q of a policy with one step to follow.
    assert_is_a_network(problem, lambda state: sim.step(KEY, 1, state, wandering(sim)(1, state))[0])


@pytest.mark.slow
def test_the_backup_of_any_network_is_a_network():
    problem, network = rr.envs.bellman_complete_mdp(KEY), rr.envs.teacher(KEY, 8, 4)
    sim, actions = problem.simulator, jnp.vstack([jnp.eye(4), -jnp.eye(4)])
    features = jax.vmap(sim.features, (None, None, 0))
    assert_is_a_network(problem, lambda state: network(features(1, state, actions)).max())


@pytest.mark.slow
@pytest.mark.parametrize("gap", [0.3, 20.0])
def test_every_decision_state_has_the_gap(gap):
    problem = rr.envs.gap_mdp(KEY, gap=gap)
    for h, index in itertools.product(range(5), range(6)):
        state = GapState(jnp.int32(index), jnp.zeros(8))
        values = np.array([problem.q(h, state, action) for action in range(4)])
        assert np.argmax(values) == problem.optimal_policy(h, state)
        assert np.diff(np.sort(values))[-1] >= gap


def returns_of(build):
    problems = map(build, KEYS[:200])
    return np.array([(problem.optimal_return, problem.myopic_return) for problem in problems])


def test_policy_complete_returns_are_the_reference_ones():
    medians = np.median(returns_of(rr.envs.policy_complete_mdp), axis=0)
    np.testing.assert_allclose(medians, [1.29, 0.17], rtol=0.04)


def test_bellman_complete_returns_centre_on_those_without_scatter():
    optimal = 0  # From z = 0, the best action points along the positive coefficients.
    for _ in range(5):
        c = np.array([1, -0.1, -0.5]) + optimal * np.array([0.1, 1.5, 0.3])
        optimal = np.linalg.norm(np.maximum(c, 0))
    medians = np.median(returns_of(rr.envs.bellman_complete_mdp), axis=0)
    np.testing.assert_allclose(medians, [optimal, 1.1111], rtol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDERS)
def test_other_sizes_in_float32(build):
    problem = build(KEY, 11, 5, 3, dtype="float32")
    value = problem.value(problem.optimal_policy)
    assert value.dtype == problem.optimal_return.dtype == "float32"
    assert value == pytest.approx(float(problem.optimal_return), rel=1e-5)
    assert problem.myopic_return < value


@pytest.mark.slow
def test_long_horizons_need_a_policy_that_ignores_scale():
    problem = rr.envs.bellman_complete_mdp(KEY, horizon=12)
    assert problem.value(problem.optimal_policy) == pytest.approx(float(problem.optimal_return))
    assert np.isnan(problem.value(wandering(problem.simulator)))


@pytest.mark.slow
def test_value_is_compiled_once_for_all_instances_and_policies():
    traces = []

    def constant(action, h, state):
        traces.append(h)
        return action

    values = [rr.envs.gap_mdp(KEYS[action]).value(Partial(constant, action)) for action in range(5)]
    assert len(traces) == 1
    assert np.isfinite(values).tolist() == [True] * 4 + [False]  # 4 is not an action.


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rr.envs.policy_complete_mdp(KEY, 5), r"dim must be at least 2 \* width = 6"),
        (lambda: rr.envs.bellman_complete_mdp(KEY, 64, 17), "width must be at most 16"),
        (lambda: rr.envs.gap_mdp(KEY, gap=0), "gap must be positive"),
        (lambda: rr.envs.gap_mdp(KEY).value(3), "policy must be a function"),
        (lambda: rr.envs.gap_mdp(KEY).value(lambda h, s: s.point), "action must have shape"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
