import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.optimize import minimize

import jaxrl_recover as rr
from tests.support import KEY, by_precision, gaussian
from tests.viol.watching import quiet

HILL = rr.envs.hill_mdp(KEY, 10, models=100)


def hill_return(forces):
    noise = 0.1 * gaussian(0, 5, 20_000)
    position = velocity = total = 0
    for force in forces[:, None] + noise - noise.mean(1, keepdims=True):
        velocity = 0.8 * velocity + np.tanh(force) - 0.3 * np.sin(position)
        position = position + 0.5 * velocity
        total -= np.mean((position - 2) ** 2)
    return total


@pytest.fixture(scope="module")
def best_return():
    return -minimize(lambda forces: -hill_return(forces), np.zeros(5), bounds=[(-1, 1)] * 5).fun


def learn(problem=HILL, key=KEY, **change):
    given = {"sim": problem.simulator, "learner": problem.learner, "policy": problem.policy}
    return rr.viol.rl(key, **{**given, "reward": problem.reward, "episodes": 8, **change})


@pytest.mark.key
def test_learns_the_return_that_scipy_finds_with_the_true_model(best_return):
    runs = jax.vmap(lambda key: learn(key=key))(jax.random.split(KEY, 3))
    theta = HILL.true_learner.thetas[0]
    assert runs.ok.all()
    assert runs.steps.tolist() == [40] * 3
    assert np.linalg.norm(runs.psis, axis=-1).max() <= 1 + by_precision(1e-12, 1e-6)
    for psi in runs.policy.psi:
        assert hill_return(np.asarray(psi @ theta)) == pytest.approx(best_return, abs=0.01)
        assert HILL.value(psi) == pytest.approx(best_return, abs=0.01)
    policy = jax.tree.map(lambda leaf: leaf[0], runs.policy)
    starts = jax.vmap(HILL.simulator.reset)(jax.random.split(KEY, 7))
    np.testing.assert_array_equal(policy(2, starts), np.tile(policy.psi[2], (7, 1)))
    with pytest.raises(ValueError, match="shape"):  # These are not states of the hill.
        policy(2, np.zeros((7, 3)))


@pytest.mark.slow
@quiet
def test_a_neural_model_closes_most_of_the_gap(best_return):
    problem = rr.envs.hill_mdp(KEY, 3, horizon=5, dtype="float32")
    run = learn(problem, learner=rr.viol.neural_dynamics(problem.simulator))
    first, last = problem.value(problem.policy.psi), problem.value(run.policy.psi)
    assert run.returns.dtype == np.float32
    assert last - first >= 0.8 * (best_return - first)


def drift(gain, state, action):
    return {"x": state["x"] + gain * action[0]}


def cost(h, state, action, following):
    return -(following["x"] ** 2) - action[0] ** 2


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_a_feedback_policy_on_a_numpy_like_simulator_matches_riccati():
    truth, seen = {}, []

    def on_host(x, action):
        seen.append(action[0])
        moved = x + truth["gain"] * action[0] if len(seen) < truth["fails_at"] else np.nan
        return np.float64(moved)

    def step(key, h, state, action):  # A callback cannot be differentiated.
        following = {"x": jax.pure_callback(on_host, state["x"], state["x"], action)}
        return cost(h, state, action, following), following

    sim = rr.Simulator(
        horizon=3,
        dim=1,
        actions=rr.Box(-5, 5),
        features=lambda h, state, action: action,
        step=step,
        reset=lambda key: {"x": jax.random.uniform(key, minval=1, maxval=2)},
        terminal=lambda h, state: h == 2,
    )
    policy = rr.viol.GaussianPolicy(
        lambda psi, h, state: psi[h] * state["x"][None], [0, 0, 0], 0.01
    )
    learner = rr.viol.ExponentialWeights(drift, [-2, -1, 1, 2])

    def run_with(gain, fails_at=np.inf):
        truth.update(gain=gain, fails_at=fails_at)
        seen.clear()
        return rr.viol.rl(KEY, sim, learner, policy, reward=Partial(cost), episodes=5)

    run = run_with(1)
    assert run.ok
    assert run.steps == 2 * 5
    np.testing.assert_allclose(run.policy.psi[:2], [-1.5 / 2.5, -1 / 2], atol=1e-3)

    with pytest.warns(rr.RecoveryWarning, match="MISFIT"):
        run_with(1.2)

    with pytest.warns(rr.RecoveryWarning, match="NON_FINITE") as caught:
        stopped = run_with(1, fails_at=7)
    assert caught[0].filename == __file__
    assert repr(stopped).startswith("PolicyRun(NON_FINITE, episodes=2,")
    np.testing.assert_array_equal(stopped.returns, [*run.returns[:2], *[np.nan] * 3])
    np.testing.assert_array_equal(stopped.policy.psi, run.psis[1])
    assert np.abs(seen).max() <= 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sim": HILL}, "sim must be a Simulator"),
        ({"sim": dataclasses.replace(HILL.simulator, actions=rr.Finite([0]))}, "Finite has none"),
        ({"sim": dataclasses.replace(HILL.simulator, sequential=True)}, "sequential"),
        ({"learner": rr.viol.SparseLinear(10, 3)}, "cannot learn dynamics"),
        ({"learner": rr.viol.ExponentialWeights(lambda t, s, a: a, [1])}, "result of eta"),
        ({"policy": jnp.zeros}, "policy must be"),
        ({"policy": rr.viol.open_loop(5, rr.Ball(3))}, "policy's action must have shape"),
        ({"policy": rr.viol.open_loop(4, rr.Ball(10))}, "horizon 4"),
        ({"reward": lambda h, s, a, following: following}, "reward must return a scalar"),
        ({"episodes": 0}, "episodes must be at least 1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learn(**change)


def test_a_policy_has_no_answer_past_its_horizon_or_in_a_nan_state():
    policy = rr.viol.open_loop(3, rr.Ball(2))
    for h, state, message in ((7, 0.0, "level"), (-1, 0.0, "level"), (0, [np.nan], "NaN")):
        with pytest.raises(ValueError, match=message):
            policy(h, state)
        assert np.isnan(jax.jit(policy)(h, state)).all()
    assert policy(2, 0.0).tolist() == [0, 0]
    assert rr.viol.GaussianPolicy(lambda psi, h, state: psi * h, [1.0])(7, 0.0) == 7
