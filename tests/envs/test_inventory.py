import functools

import jax
import jax.numpy as jnp
import pytest
from scipy.stats import poisson

import jaxrl_recover as rr
from tests.support import KEY

SMALL = dict(penalty=7, demand=1.5, holding=0.5, horizon=5, largest_order=3)


def brute_force(start, orders, capacity=99):
    """The best return of `SMALL` among the `orders(h, state)`, by recursion over all demands."""
    chances = poisson.pmf(range(22), 1.5)

    @functools.cache
    def value(h, state):
        return 0 if h == 5 else max(q(h, *state, order) for order in orders(h, state))

    def q(h, stock, arriving, *later):
        total = 0
        for demand, chance in enumerate(chances):
            kept, lost = max(stock - demand, 0), max(demand - stock, 0)
            following = min(kept + arriving, capacity), *later
            total += chance * (value(h + 1, following) - 0.5 * kept - 7 * lost)
        return total

    return value(0, start)


@pytest.mark.parametrize("start", [(0,), (2, 6), (1, 0, 2)])
def test_returns_agree_with_brute_force(start):
    problem = rr.envs.lost_sales(len(start), start=start, **SMALL)
    assert problem.optimal_return == pytest.approx(brute_force(start, lambda *_: range(4)), 1e-9)
    expected = brute_force(start, lambda h, state: [(h + state[0] + 2 * state[-1]) % 4])
    found = problem.value(lambda h, state: (h + state[0] + 2 * state[-1]) % 4)
    assert found == pytest.approx(expected, 1e-9)


def test_stock_above_the_capacity_is_thrown_away():
    problem = rr.envs.lost_sales(2, start=(2, 6), capacity=3, **SMALL)
    best, most = (brute_force((2, 6), lambda *_, it=it: it, 3) for it in (range(4), [3]))
    assert problem.optimal_return == pytest.approx(best, 1e-9)
    assert problem.value(lambda h, state: 3) == pytest.approx(most, 1e-9)
    assert problem.simulator.step(KEY, 0, problem.start, 1)[1].tolist() == [3, 1]
    with pytest.raises(ValueError, match="at most the capacity"):
        rr.envs.lost_sales(capacity=4)


@pytest.mark.parametrize(("lead", "penalty", "average"), [(2, 4, 4.3953), (3, 19, 8.3625)])
def test_a_further_period_costs_the_known_long_run_average(lead, penalty, average):
    short, long = (rr.envs.lost_sales(lead, penalty, horizon=it) for it in (40, 41))
    assert short.optimal_return - long.optimal_return == pytest.approx(average, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("lead", "dtype"), [(1, "float64"), (3, "float32")])
def test_episodes_earn_a_policys_value(lead, dtype):
    problem = rr.envs.lost_sales(lead, 9, horizon=10, dtype=dtype)

    def policy(h, state):
        return jnp.clip(6 * (lead + 1) - state.sum(), 0, 13)

    value = rr.evaluate(KEY, problem.simulator, policy, 20_000)
    assert abs(value.mean - problem.value(policy)) < 4 * value.stderr < 1.5
    assert value.mean.dtype == dtype and problem.simulator.reset(KEY).dtype == "int32"


def test_instances_of_one_shape_share_compilations():
    first, second = (rr.envs.lost_sales(2, it, demand=it).simulator for it in (4, 5))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert [it.shape for it in jax.tree.leaves(first.step)] == [
        it.shape for it in jax.tree.leaves(second.step)
    ]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="the limit is 50,000,000"):
        _ = rr.envs.lost_sales(6).optimal_return
    with pytest.raises(ValueError, match="policy returns 14 at level 0"):
        rr.envs.lost_sales().value(lambda h, state: 14)
    with pytest.raises(ValueError, match="start must hold whole numbers"):
        rr.envs.lost_sales(start=1.5)
    with pytest.raises(ValueError, match="demand must be positive"):
        rr.envs.lost_sales(demand=0)
