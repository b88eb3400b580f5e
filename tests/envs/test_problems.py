import itertools
from functools import partial

import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY, gaussian

PROBLEMS = {
    **{f"budget {k}": partial(rr.envs.budget_mdp, KEY, 9, k, 3) for k in (1, 2, 3)},
    "tanh": partial(rr.envs.tanh_mdp, KEY, 5, 3, 3, num_actions=4),
    "wide tanh": partial(rr.envs.tanh_mdp, KEY, 2, 4, 3, num_actions=4),
}


def best_return(sim, actions, h, state):
    """Brute force over every sequence of the given actions."""
    if h == sim.horizon:
        return 0.0
    return jax.vmap(lambda action: q_by_search(sim, actions, h, state, action))(actions).max()


def q_by_search(sim, actions, h, state, action):
    reward, following = sim.step(KEY, h, state, action)
    return reward + best_return(sim, actions, h + 1, following)


@jax.jit
def stated_and_searched(problem, actions):
    """Return pairs that must be equal. One program is far cheaper than its operations apart."""
    sim = problem.simulator
    pairs = {"optimum": (problem.optimal_return, best_return(sim, actions, 0, sim.reset(KEY)))}
    for h in range(sim.horizon):
        x = gaussian(h, sim.dim)
        query = sim.locate(h, x)
        pairs[f"features {h}"] = sim.features(h, *query), x
        pairs[f"q {h}"] = problem.q(h, *query), q_by_search(sim, actions, h, *query)
    for name in ("optimal", "myopic"):
        state, total, policy = sim.reset(KEY), 0, getattr(problem, f"{name}_policy")
        for h in range(sim.horizon):
            rewards, _ = jax.vmap(sim.step, (None, None, None, 0))(KEY, h, state, actions)
            reward, state = sim.step(KEY, h, state, policy(h, state))
            total += reward
            if name == "myopic":
                pairs[f"myopic reward {h}"] = reward, rewards.max()
        pairs[f"{name} return"] = getattr(problem, f"{name}_return"), total
    return pairs


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_stated_answers_match_brute_force(name):
    problem = PROBLEMS[name]()
    if isinstance(actions := problem.simulator.actions, rr.Finite):
        tried = actions.array
    else:
        tried = np.array(list(itertools.product([-1.0, 0.0, 1.0], repeat=actions.dim)))
    for what, pair in stated_and_searched(problem, tried).items():
        np.testing.assert_allclose(*pair, atol=1e-14, err_msg=what)


def test_reference_instance():
    problem = rr.envs.budget_mdp(KEY)
    assert problem.optimal_return == pytest.approx(15.20, abs=0.005)
    assert problem.myopic_return == pytest.approx(1.18, abs=0.005)


@pytest.mark.slow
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
