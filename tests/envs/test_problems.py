import itertools

import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY, gaussian

CORNERS = {
    width: np.array(list(itertools.product([-1.0, 0.0, 1.0], repeat=width)))
    for width in (1, 2, 3, 4)
}


def problems():
    yield from ((rr.envs.budget_mdp(KEY, 9, k, 3), CORNERS[k]) for k in (1, 2, 3))
    for dim, width in ((5, 3), (2, 4)):
        problem = rr.envs.tanh_mdp(KEY, dim, width, 3, num_actions=4)
        yield problem, problem.simulator.actions.array


def best_return(sim, actions, h, state):
    """Brute force over every sequence of the given actions."""
    if h == sim.horizon:
        return 0.0
    return jax.vmap(lambda action: q_by_search(sim, actions, h, state, action))(actions).max()


def q_by_search(sim, actions, h, state, action):
    reward, following = sim.step(KEY, h, state, action)
    return reward + best_return(sim, actions, h + 1, following)


@pytest.mark.parametrize("index", range(5))
def test_stated_answers_match_brute_force(index):
    problem, actions = next(itertools.islice(problems(), index, None))
    sim = problem.simulator
    assert problem.optimal_return == pytest.approx(
        float(best_return(sim, actions, 0, sim.reset(KEY)))
    )
    for h in range(sim.horizon):
        x = gaussian(h, sim.dim)
        pair = sim.locate(h, x)
        np.testing.assert_allclose(sim.features(h, *pair), x, atol=1e-14)
        assert problem.q(h, *pair) == pytest.approx(
            float(q_by_search(sim, actions, h, *pair)), abs=1e-12
        )

    for policy, stated in (
        (problem.optimal_policy, problem.optimal_return),
        (problem.myopic_policy, problem.myopic_return),
    ):
        state, total = sim.reset(KEY), 0
        for h in range(sim.horizon):
            rewards, _ = jax.vmap(sim.step, (None, None, None, 0))(KEY, h, state, actions)
            reward, state = sim.step(KEY, h, state, policy(h, state))
            assert policy is problem.optimal_policy or reward == pytest.approx(float(rewards.max()))
            total += reward
        assert total == pytest.approx(float(stated))


def test_reference_instance():
    problem = rr.envs.budget_mdp(KEY)
    assert problem.optimal_return == pytest.approx(15.20, abs=0.005)
    assert problem.myopic_return == pytest.approx(1.18, abs=0.005)


@pytest.mark.parametrize("width", [2, 5, 8])
def test_myopic_policy_is_clearly_worse(width):
    problems = jax.vmap(lambda key: rr.envs.budget_mdp(key, 16, width))(jax.random.split(KEY, 20))
    assert np.all(problems.myopic_return <= problems.optimal_return / 2)


def test_too_few_dimensions_are_refused():
    with pytest.raises(ValueError, match=r"dim must be at least 2 \* width = 6"):
        rr.envs.budget_mdp(KEY, 5, 3)


def test_teacher_has_the_stated_spectrum():
    values = np.linalg.svd(rr.envs.teacher(KEY, 9, 3, kappa=5).w, compute_uv=False)
    np.testing.assert_allclose(values, [5, 3, 1])
