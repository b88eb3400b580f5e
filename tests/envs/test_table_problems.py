import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import jaxrl_recover as rr
from jaxrl_recover.envs.exact import ExactModel, TableProblem
from tests.support import KEY


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "published", "digits"),
    [
        (rr.envs.car_rental, 563.69, 2),
        (partial(rr.envs.dual_sourcing, 2), -22.824, 3),
        (partial(rr.envs.dual_sourcing, 3), -24.295, 3),
        (rr.envs.dual_sourcing, -25.022, 3),
        (partial(rr.envs.criss_cross, 0.3, cap=12), -0.843, 3),
        (rr.envs.criss_cross, -2.829, 3),
    ],
)
def test_the_optimum_is_the_published_one(build, published, digits):
    assert round(build().optimal_return, digits) == published


SMALL = {
    "rental": partial(rr.envs.car_rental, capacity=4, largest_move=2, returns=(1, 2)),
    "bus": partial(rr.envs.bus_engine, bins=5, wear=(0.2, 0.3, 0.5)),
    "perishable": partial(rr.envs.perishable_stock, 3, 2, largest_order=3, dtype="float32"),
    "perishable at once": partial(rr.envs.perishable_stock, 1, 1, variation=0.8),
    "sourcing": partial(rr.envs.dual_sourcing, 3, largest_demand=2),
    "sourcing at once": partial(rr.envs.dual_sourcing, 1, dtype="float32"),
    "queues": partial(rr.envs.criss_cross, cap=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_the_simulator_follows_the_table(name):
    problem, draws = SMALL[name](), 2000
    sim, (states, start, rewards, law) = problem.simulator, problem.table
    numbers = {state.tobytes(): row for row, state in enumerate(states)}

    def check_law(found, chances):
        rows = [numbers[state.tobytes()] for state in np.asarray(found, states.dtype)]
        shares = np.bincount(rows, minlength=len(states)) / draws
        assert np.all(np.abs(shares - chances) <= 5 * np.sqrt(chances / draws) + 2 / draws)
        assert not shares[chances == 0].any()

    keys = jax.random.split(KEY, draws)
    check_law(jax.jit(jax.vmap(sim.reset))(keys), start)
    if sim.allowed is not None:
        np.testing.assert_array_equal(
            jax.vmap(sim.allowed, (None, 0))(0, states), rewards > -np.inf
        )
    step = jax.jit(jax.vmap(sim.step, (0, None, None, None)))
    for row, choice in np.random.default_rng(0).permutation(np.argwhere(rewards > -np.inf))[:25]:
        earned, following = step(keys, 0, states[row], np.asarray(sim.actions.array)[choice])
        check_law(following, law[[row * rewards.shape[1] + choice]].toarray()[0])
        error = abs(np.mean(np.asarray(earned, float)) - rewards[row, choice])
        assert error <= 4.5 * np.std(np.asarray(earned)) / draws**0.5 + 1e-5
        assert earned.dtype == SMALL[name].keywords.get("dtype", "float64")


@pytest.mark.slow
def test_values_with_a_closed_form():
    bus = rr.envs.bus_engine()
    assert bus.value(lambda h, mileage: 1) == pytest.approx(-10 / 0.01, 1e-9)
    thresholds = [bus.value(lambda h, mileage, at=at: mileage >= at) for at in range(40, 48)]
    assert max(thresholds) == pytest.approx(bus.optimal_return, 1e-9)
    # Express orders up to 4 buy the mean demand of 2, and leave 2 on average.
    express = rr.envs.dual_sourcing().value(lambda h, state: [0, jnp.clip(4 - state[0], 0, 4)])
    assert express == pytest.approx(-(2 * 20 + 2 * 5), 1e-9)
    assert rr.envs.criss_cross(cap=5).value(lambda h, jobs: 0) == pytest.approx(-10, 1e-9)


def random_problem(seed, **kind):
    """Sparse rows give chains that are periodic, or have several closed classes."""
    rng = np.random.default_rng(seed)
    law = np.zeros((4, 2, 4))
    for row in law.reshape(8, 4):
        np.add.at(row, rng.integers(4, size=(count := rng.integers(1, 3))), 1 / count)
    rewards, start = rng.normal(size=(4, 2)), rng.dirichlet(np.ones(4))
    table = ExactModel(np.arange(4), start, rewards, sparse.csr_array(law.reshape(8, 4)))
    sim = rr.Simulator(actions=rr.Finite([0, 1]), step=print, reset=print, **kind)
    return TableProblem(sim, lambda: table), start, rewards, law


def look_up(choices, h, state):
    return choices[state]


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_answers_agree_with_dense_algebra_over_all_policies(seed):
    discounted, start, rewards, law = random_problem(seed, discount=0.8)
    average, best = random_problem(seed, average=True)[0], -np.inf
    for choices in map(np.array, itertools.product(range(2), repeat=4)):
        earned, chain = rewards[range(4), choices], law[range(4), choices]
        policy = jax.tree_util.Partial(look_up, choices)
        value = start @ np.linalg.solve(np.eye(4) - 0.8 * chain, earned)
        limit = np.linalg.matrix_power((np.eye(4) + chain) / 2, 2**14)
        assert discounted.value(policy) == pytest.approx(value, abs=1e-8)
        assert average.value(policy) == pytest.approx(start @ limit @ earned, abs=1e-8)
        best = max(best, value)
    assert discounted.optimal_return == pytest.approx(best, abs=1e-8)


def test_a_horizon_lets_a_policy_depend_on_the_level():
    problem, start, rewards, law = random_problem(0, horizon=2, discount=0.5)
    assert problem.value(lambda h, state: h) == pytest.approx(
        start @ (rewards[:, 0] + 0.5 * law[:, 0] @ rewards[:, 1])
    )
    best = start @ (rewards + 0.5 * law @ rewards.max(axis=1)).max(axis=1)
    assert problem.optimal_return == pytest.approx(best)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="an action that allowed masks"):
        SMALL["rental"]().value(lambda h, cars: 1)
    with pytest.raises(ValueError, match=r"policy must return shape \(2,\)"):
        SMALL["sourcing"]().value(lambda h, state: 1)
    with pytest.raises(ValueError, match="the limit is 50,000,000"):
        _ = rr.envs.perishable_stock(5, 3).optimal_return
    with pytest.raises(ValueError, match="wear must hold chances"):
        rr.envs.bus_engine(wear=(0.5, 0.6))
