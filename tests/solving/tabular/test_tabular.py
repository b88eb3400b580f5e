"""`Tabular` from end to end, against closed forms and dynamic programs written here."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

import jaxrl_recover as rr
from scripts.bench.decisions import Table
from scripts.bench.sweeps import pricing, pricing_loss
from tests.support import KEY, compilations

QUICK = rr.Tabular(draws=2**15, work=2**18)
TWO = rr.Finite([0, 1])


def solve(sim, method=QUICK, **options):
    return rr.solve(KEY, sim, method=method, **options)


def at_zero(key):
    return 0


def assert_bounds(result, optimum):
    assert result.method == "Tabular" and not result.doubts
    slack = 5 * result.bound.stderr + 1e-6 * abs(optimum)
    assert optimum - slack <= result.bound.mean <= optimum + slack + 0.002 * abs(optimum)


def shop_step(key, day, stock, order):
    sold = jnp.minimum(stock, jax.random.poisson(key, 3.0))
    return 4 * sold.astype(float) - (
        order.astype(float) + (stock - sold).astype(float) / 2
    ), stock - sold + order


def shop_q(horizon, policy=None):
    """(H, stock, order). Stock is cut off where no policy can take it from a stock under 20."""
    stock, demand, order = np.ogrid[:100, :40, :7]
    sold, chance = np.minimum(stock, demand), stats.poisson.pmf(demand, 3)
    tables, value = [], np.zeros(100)
    for h in reversed(range(horizon)):
        later = value[np.minimum(stock - sold + order, 99)]
        tables.insert(0, (chance * (4 * sold - order - 0.5 * (stock - sold) + later)).sum(axis=1))
        value = tables[0].max(axis=1) if policy is None else tables[0][range(100), policy[h]]
    return np.array(tables)


@pytest.fixture(scope="module")
def shop():
    sim = rr.Simulator(horizon=10, actions=rr.Finite(range(7)), step=shop_step, reset=lambda key: 2)
    return sim, rr.solve(KEY, sim)


def everywhere(function, levels, states):
    at = jax.vmap(jax.vmap(function, (None, 0)), (0, None))
    return np.asarray(jax.jit(at)(jnp.arange(levels), jnp.arange(states)))


@pytest.mark.key
def test_the_shop_is_solved_exactly_with_no_settings(shop):
    _, result = shop
    best, actions = shop_q(10), everywhere(result.policy, 10, 100)
    assert shop_q(10, actions)[0, 2, actions[0, 2]] > best[0, 2].max() * (1 - 1e-4)
    assert abs(result.value.mean - best[0, 2].max()) < 4 * result.value.stderr < 0.5
    assert_bounds(result, best[0, 2].max())
    q = everywhere(lambda h, s: jax.vmap(lambda a: result.q(h, s, a))(jnp.arange(7)), 10, 20)
    np.testing.assert_allclose(q, best[:, :20], atol=0.4)
    np.testing.assert_array_equal(q.argmax(axis=2), actions[:, :20])


def test_a_state_that_is_not_listed_acts_as_a_near_one_wherever_the_policy_goes(shop, tmp_path):
    _, result = shop
    rr.save(tmp_path / "shop", result)
    loaded = rr.load(tmp_path / "shop")
    exported = jax.export.export(jax.jit(loaded.policy))(jnp.int32(0), 0.0)
    for stock, listed in ((500.0, 40), (-3.0, 0), (2.2, 2), (3.0, 3)):
        assert exported.call(jnp.int32(1), stock) == result.policy(1, listed)
    assert repr(loaded) == repr(result) and loaded.q(2, 3, 1) == result.q(2, 3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("horizon", [4, None])
def test_random_tables_with_masks_are_solved(seed, horizon):
    allowed = np.random.default_rng(seed).random((6, 3)) < 0.7
    allowed[range(6), np.arange(6) % 3] = True
    table = Table.random(seed, 6, 3)._replace(horizon=horizon, discount=0.8, allowed=allowed)
    table = table._replace(rewards=np.where(allowed, table.rewards, np.nan))
    result, best = solve(table.simulator), table.values()[0, 0]
    assert table.values(result.policy)[0, 0] > 0.999 * best  # NaN if it breaks a mask.
    assert_bounds(result, best)


@pytest.mark.slow
def test_a_pytree_state_a_terminal_and_a_reward_on_one_level_in_float32():
    """Walking to 3 takes three steps. Stopping there pays 1, or 10 on level 5 alone."""

    def step(key, h, state, stop):
        place, pay = state["place"][0], jnp.where(h == 5, 10.0, 1.0)
        following = {"place": jnp.minimum(state["place"] + 1, 3), "over": stop == 1}
        return stop * (place == 3) * pay - 0.25, following

    with jax.enable_x64(False):
        start = {"place": jnp.zeros(2, jnp.int8), "over": False}
        sim = rr.Simulator(
            horizon=9,
            actions=rr.Finite([0, 1]),
            step=step,
            reset=lambda key: start,
            terminal=lambda h, s: s["over"],
        )
        result = rr.solve(KEY, sim, epsilon=1e-3)
        there = {"place": [3, 3], "over": False}
        assert [int(result.policy(h, there)) for h in (3, 4, 5, 6)] == [0, 0, 1, 1]
        assert result.q(5, there | {"over": True}, 1) == 0
    assert result.ok and result.value.mean == result.bound.mean == result.predicted == 8.5
    assert result.value.mean.dtype == np.float32


@pytest.mark.slow
@pytest.mark.parametrize("discount", [0.999, 1 - 1e-9])
def test_no_discount_loses_the_tail(discount):
    lasting = 1 / (1 - discount)

    def step(key, h, owned, buy):
        return 1.0 * owned - 0.75 * lasting * buy * (1 - owned), jnp.maximum(owned, buy)

    result = solve(rr.Simulator(discount=discount, actions=TWO, step=step, reset=at_zero))
    assert result.value.mean == pytest.approx(0.25 * lasting - 1, rel=1e-5)
    assert result.policy(0, 0) == 1 and result.q(0, 1, 0) == pytest.approx(lasting, rel=1e-6)


def test_the_long_run_average_chooses_among_periodic_cycles():
    """A toll of 100 leads to a cycle that pays 3 and 0. The free one pays 2, 1 and 1."""
    moves = jnp.array([[1, 4], [2, 2], [3, 3], [1, 1], [5, 5], [4, 4]])
    pays = jnp.array([[0, -100], [2, 2], [1, 1], [1, 1], [3, 3], [0, 0]], float)
    sim = rr.Simulator(
        average=True, actions=TWO, step=lambda k, h, s, a: (pays[s, a], moves[s, a]), reset=at_zero
    )
    result = solve(sim)
    assert result.policy(7, 0) == 1 and result.value.mean == 1.5
    assert result.predicted == pytest.approx(1.5, rel=1e-5)
    assert_bounds(result, 1.5)
    with pytest.raises(rr.Unsuitable, match=r"Backward cannot solve.*average"):
        solve(sim, rr.Backward())


def queue_step(cap, key, h, waiting, admit):
    """Arrivals come with chance 0.4 and pay 10 if admitted. Each job costs 1 a step."""
    arrives = jax.random.bernoulli(key, 0.4)
    joins = arrives & (admit == 1)
    return 10.0 * joins - waiting, jnp.clip(waiting + joins - ~arrives, 0, cap)


@pytest.mark.slow
@pytest.mark.parametrize("cap", [50, 10**9])
def test_a_queue_gets_naors_threshold_even_with_no_cap(cap):
    def gain(threshold):
        chances = (2 / 3) ** np.arange(threshold + 1)
        return (4 * chances[:-1].sum() - chances @ np.arange(threshold + 1)) / chances.sum()

    best = max(range(20), key=gain)
    sim = rr.Simulator(average=True, actions=TWO, step=Partial(queue_step, cap), reset=at_zero)
    result = solve(sim, rr.Tabular(states=300))
    assert everywhere(result.policy, 1, 10)[0].tolist() == [1] * best + [0] * (10 - best)
    assert abs(result.value.mean - gain(best)) < 4 * result.value.stderr < 0.05
    assert (result.bound is None) == (cap > 300) and not result.doubts
    assert cap < 300 or "Clip the state" in result.no_bound


def test_a_table_that_the_best_policy_leaves_is_refused_with_its_count():
    sim = rr.Simulator(
        discount=0.999, actions=TWO, step=lambda k, h, s, a: (s - 5.0 * a, s + a), reset=at_zero
    )
    with pytest.raises(rr.Unsuitable, match=r"found 201 states, and has room for 200.*rr.Backward"):
        solve(sim, rr.Tabular(states=200))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda k, h, s, a: (0.0, 2 * s + a)}, r"found [\d,]+ states, and has room"),
        ({"step": lambda k, h, s, a: (s * a, jax.random.normal(k))}, "step keeps giving new ones"),
        ({"reset": jax.random.normal}, "reset keeps giving new ones"),
        ({"actions": rr.Box(0, 1), "step": lambda k, h, s, a: (0.0, s)}, "needs Finite actions"),
    ],
)
def test_what_is_no_table_is_refused(changes, message):
    fields = {"horizon": 30, "actions": TWO, "step": lambda k, h, s, a: (0.0, s), "reset": at_zero}
    with pytest.raises(rr.Unsuitable, match=message):
        solve(rr.Simulator(**fields | changes), dataclasses.replace(QUICK, states=5000))


@pytest.mark.slow
def test_a_rare_outcome_that_one_distant_state_has_is_found():
    """At place 40 alone, a shortcut that gains 1 loses 5,000 with a chance of 1 in 1,000."""
    chances = jnp.zeros(50).at[40].set(1e-3)

    def step(key, h, place, shortcut):
        lost = jax.random.bernoulli(key, chances[place])
        return shortcut * (1.0 - 5000 * lost), (place + 1) % 50

    result = solve(rr.Simulator(horizon=50, actions=TWO, step=step, reset=at_zero))
    assert [int(result.policy(it, it)) for it in (39, 40, 41)] == [1, 0, 1]


@pytest.mark.slow
def test_many_classes_of_outcomes_are_stratified_and_problems_share_their_programs():
    """Four buyers and eight prices give 495 classes, which a part of the pool already shows."""
    method = rr.Tabular(draws=2**17, work=2**21)
    for seats, scale in ((9, 3.0), (14, 4.5), (11, 3.5)):
        with compilations() as names:
            result = solve(pricing(jnp.asarray(seats), jnp.asarray(scale)), method)
        assert pricing_loss(result.policy, seats, scale) < 1e-3
    assert "_step" not in names


@pytest.mark.slow
def test_a_demand_whose_law_depends_on_the_action_and_a_noisy_reward():
    rates, prices = np.array([1.5, 0.7]), np.array([1.0, 1.6])

    def step(key, h, stock, high):
        demand_key, noise_key = jax.random.split(key)
        sold = jnp.minimum(stock, jax.random.poisson(demand_key, jnp.asarray(rates)[high]))
        return jnp.asarray(prices)[high] * sold + 0.1 * jax.random.normal(noise_key), stock - sold

    def values(policy=None):
        stock, demand, value = *np.ogrid[:7, :30], np.zeros(7)
        sold = np.minimum(stock, demand)
        for h in reversed(range(4)):
            q = [
                (stats.poisson.pmf(demand, rate) * (price * sold + value[stock - sold])).sum(1)
                for rate, price in zip(rates, prices, strict=True)
            ]
            value = np.max(q, axis=0) if policy is None else np.choose(policy[h], q)
        return value[6]

    sim = rr.Simulator(horizon=4, actions=TWO, step=step, reset=lambda key: 6)
    result = solve(sim, dataclasses.replace(QUICK, work=2**20), budget=1_000_000)
    assert values(everywhere(result.policy, 4, 7)) > 0.995 * values()
    assert result.bound.mean + 4 * result.bound.stderr > values()


def wear_values(policy=None, start=0):
    wear, value = np.arange(6), np.zeros(6)
    for h in reversed(range(6)):
        q = 3 - wear + 0.6 * value[np.minimum(wear + 1, 5)] + 0.4 * value, value[0] - 1 + 0 * wear
        value = np.max(q, axis=0) if policy is None else np.choose(policy[h], q)
    return value[start]


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["python", "numpy"])
def test_host_simulators_are_solved_and_every_step_is_counted(adapter):
    taken = []

    def step(rng, h, wear, repair):
        taken.append(np.size(wear))
        worn = np.minimum(wear + (rng.random(np.shape(wear)) < 0.6), 5)
        return np.where(repair, -1.0, 3.0 - wear)[()], np.where(repair, 0, worn)[()]

    fields = {"horizon": 6, "actions": TWO, "step": step, "stochastic": True}
    if adapter == "python":
        sim = rr.envs.from_python(**fields, reset=lambda rng: 0)
    else:
        sim = rr.envs.from_numpy(**fields, reset=lambda rng, n: np.zeros(n, int))
    taken.clear()
    result = rr.solve(KEY, sim, budget=60_000)
    assert result.method == "Tabular" and sum(taken) == result.steps <= 60_000
    assert wear_values(everywhere(result.policy, 6, 6)) > 0.99 * wear_values()


@pytest.mark.slow
def test_an_observation_that_merges_states_is_set_aside(tmp_path):
    def observe(h, state):
        return state[:1]

    def step(key, h, state, guess):
        return 1.0 * (guess == state[1]), state

    def reset(key):
        return jax.random.randint(key, (2,), 0, 2)

    sim = rr.Simulator(horizon=1, actions=TWO, step=step, reset=reset, observe=observe)
    rr.save(tmp_path / "result", result := solve(sim))
    loaded = rr.load(tmp_path / "result", observe=observe)
    assert result.value.mean == 1 and [loaded.policy(0, [0, it]) for it in (0, 1)] == [0, 1]


@pytest.mark.slow
def test_a_large_policy_holds_its_model_in_place_of_q(monkeypatch):
    known = rr.envs.lost_sales(demand=1, horizon=30, largest_order=2, start=1, capacity=9)
    small = solve(known.simulator)
    monkeypatch.setattr("jaxrl_recover.solving.tabular.solution._SMALL", 0)
    large = solve(known.simulator)
    assert large.policy.scores.size < small.policy.scores.size / 10
    for h, order in ((0, 0), (12, 2), (29, 1)):
        assert large.q(h, [3, 1], order) == pytest.approx(
            float(small.q(h, [3, 1], order)), rel=1e-5
        )
    assert known.value(large.policy) == pytest.approx(known.optimal_return, rel=1e-3)


@pytest.mark.slow
def test_a_rare_loss_beside_continuous_noise_is_not_gambled_on_or_wrongly_certified():
    """Gambling gains 0.1, and loses 200 with a chance of 0.1% to 0.2%."""

    def step(key, h, state, gamble):
        noise_key, luck_key = jax.random.split(key)
        lost = jax.random.uniform(luck_key) < 0.001 * (1 + state / 500)
        return 100 + 0.01 * jax.random.normal(noise_key) + gamble * (0.1 - 200 * lost), state

    def reset(key):
        return jax.random.randint(key, (), 0, 500)

    sim = rr.Simulator(horizon=1, actions=TWO, step=step, reset=reset)
    result = solve(sim, rr.Tabular(draws=2**15, work=2**19))
    gambles = everywhere(result.policy, 1, 500)[0]
    earned = 100 + np.mean(gambles * (0.1 - 0.2 * (1 + np.arange(500) / 500)))
    assert earned > 99.99 and abs(result.value.mean - earned) < 4 * result.value.stderr + 1e-3


@pytest.mark.slow
def test_q_holds_on_levels_where_a_state_cannot_occur():
    def step(key, h, wear, repair):
        worn = jnp.minimum(wear + jax.random.bernoulli(key, 0.6), 5)
        return jnp.where(repair, -1.0, 3.0 - wear) + (h == 9), jnp.where(repair, 0, worn)

    sim = rr.Simulator(horizon=6, actions=TWO, step=step, reset=at_zero)
    result = rr.solve(jax.random.key(0, impl="rbg"), sim, method=QUICK)
    values = everywhere(lambda h, s: result.q(h, s, result.policy(h, s)), 1, 6)[0]
    np.testing.assert_allclose(values, [wear_values(start=it) for it in range(6)], rtol=0.01)


def test_a_long_run_average_of_zero_is_certified():
    def step(key, h, place, move):
        return -1.0 * jnp.abs(place), jnp.clip(place + move, -5, 5)

    sim = rr.Simulator(average=True, actions=rr.Finite([-1, 0, 1]), step=step, reset=lambda key: 3)
    result = solve(sim, epsilon=1e-3)
    assert result.ok and result.value.mean == result.bound.mean == 0 and not result.doubts


@pytest.mark.slow
def test_a_huge_penalty_that_can_be_avoided_costs_no_precision():
    """The far end of a corridor pays 10 a step, its near end 0.1, and a pit -1e20."""

    def step(key, h, place, move):
        reward = jnp.select([place < 0, place == 0, place == 399], [-1e20, 0.1, 10.0])
        return reward, jnp.where((place < 0) | (move == 2), -1, jnp.clip(place + move, 0, 399))

    sim = rr.Simulator(discount=0.999, actions=rr.Finite([-1, 1, 2]), step=step, reset=at_zero)
    assert solve(sim).value.mean == pytest.approx(0.1 + 1e4 * 0.999**399, rel=1e-4)


def test_a_state_is_right_on_a_level_before_it_can_occur():
    def step(key, h, place, move):
        return 1.0 * (move * (place == 1)), place + move

    sim = rr.Simulator(horizon=2, actions=rr.Finite([0, 1]), step=step, reset=lambda key: 0)
    # Only the move from place 1 pays, and it cannot be made twice.
    assert rr.solve(KEY, sim).q(0, 1, 1) == 1


def test_effort_draws_more_starts_up_to_a_limit():
    def reset(key):
        return jax.random.randint(key, (), 0, 2)

    sim = rr.Simulator(horizon=1, actions=TWO, step=lambda k, h, s, a: (s * a, s), reset=reset)
    results = [solve(sim, rr.Tabular(effort=effort)) for effort in (0, 1, 5)]
    np.testing.assert_allclose([it.value.mean for it in results], 0.5, atol=0.01)
    assert results[0].smallest_chance > results[1].smallest_chance > results[2].smallest_chance
