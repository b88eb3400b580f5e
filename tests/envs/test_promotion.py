"""Every known problem can be traced under strict dtype promotion, and keeps its own precision."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jaxrl_recover import envs
from tests.support import KEY

TRACEABLE = {
    "budget": lambda key, **dtype: envs.budget_mdp(key, 4, 2, 2, **dtype),
    "bellman_complete": partial(envs.bellman_complete_mdp, horizon=2),
    "policy_complete": envs.policy_complete_mdp,
    "tanh": envs.tanh_mdp,
    "gap": envs.gap_mdp,
    "online": envs.online_mdp,
    "hard": partial(envs.hard_mdp, dim=4, degree=2),
    "hill": partial(envs.hill_mdp, dim=3, models=2),
    "laplacian": lambda key, **dtype: envs.laplacian(2, 0.1, **dtype),
}
SOLVED_ON_THE_HOST = {
    "battery": envs.battery,
    "bermudan_put": envs.bermudan_put,
    "car_rental": envs.car_rental,
    "criss_cross": envs.criss_cross,
    "cross_dock": envs.cross_dock,
    "dual_sourcing": envs.dual_sourcing,
    "hedging": envs.hedging,
    "lost_sales": partial(envs.lost_sales, capacity=9),
    "max_call": partial(envs.max_call, 2),
    "noisy_lqr": partial(envs.noisy_lqr, KEY, 3, 2),
    "perishable_stock": envs.perishable_stock,
    "savings": envs.savings,
    "savings_goal": envs.savings_goal,
    "serial_chain": partial(envs.serial_chain, (2, 1), holding=(1, 0.5)),
    "whole_chain": partial(envs.serial_chain, (2, 1), holding=(1, 0.5), demand="poisson"),
}
BANDITS = ["linear", "sparse", "concave", "flat", "saddle", "needle", "lock"]


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_dtype_promotion("strict"):
        yield


def first_reward(problem, key):
    sim, h = problem.simulator, jnp.int32(0)
    state = sim.reset(key)
    if hasattr(problem, "optimal_policy"):
        action = problem.optimal_policy(h, state)
    else:
        action = sim.actions.array[0] if hasattr(sim.actions, "array") else problem.policy.psi[0]
    reward, following = sim.step(key, h, state, action)
    assert jax.tree.map(jnp.result_type, following) == jax.tree.map(jnp.result_type, state)
    for hook in (sim.limits, sim.allowed, sim.terminal):
        if hook is not None:
            hook(h, state)
    if hasattr(problem, "q"):
        reward += problem.q(h, state, action) + problem.optimal_return + problem.myopic_return
    if hasattr(problem, "policy_return") or hasattr(problem, "gains"):
        reward += problem.value(problem.myopic_policy)
    return reward


@pytest.mark.parametrize("name", TRACEABLE)
def test_a_problem_is_built_and_stepped(name):
    build = partial(TRACEABLE[name], dtype=jnp.float32)
    assert jax.eval_shape(lambda key: first_reward(build(key), key), KEY).dtype == jnp.float32


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVED_ON_THE_HOST)
def test_a_problem_is_stepped(name):
    problem = SOLVED_ON_THE_HOST[name](dtype=jnp.float32)
    assert jax.eval_shape(partial(first_reward, problem), KEY).dtype == jnp.float32


@pytest.mark.parametrize("name", BANDITS)
def test_a_bandit_is_built_and_played(name):
    def regret(key):
        problem = getattr(envs, f"{name}_bandit")(key, 6, dtype=jnp.float32)
        return problem.optimum - problem.reward(problem.best_action)

    assert jax.eval_shape(regret, KEY).dtype == jnp.float32
