"""What a small sample or a short path would miss: rare outcomes, and late rewards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from scripts.bench.certify_rare import EPSILON, Risk
from tests.support import KEY

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.filterwarnings("ignore:The policy could not"),
]
RISKS = [
    Risk(1e-3, -5e3, sure=-1, noise=0.5, delayed=False),
    Risk(1e-4, 4e4, sure=1, noise=0, delayed=True),
    Risk(3e-5, -1e5, sure=-1, noise=0, delayed=False),
]
ZERO = Partial(lambda h, state: 0.0)
ALWAYS = Partial(lambda action, h, state: action)


def always(action):
    return Partial(ALWAYS, jnp.int32(action))


@pytest.mark.parametrize("risk", RISKS)
def test_solve_certifies_the_action_with_the_best_mean(risk):
    ok, loss = risk.attempt("solve", 0, budget=4_000_000)
    assert loss < EPSILON and (ok or risk.chance < 1e-3)


def test_a_retry_does_not_forget_the_outcome_that_failed_the_first_test():
    """With a new sample of the same size, a retry would miss each of these, and pass."""
    for seed in (34, 53, 126):
        with jax.enable_x64(False):
            _, loss = Risk.random(seed).attempt("solve", seed, budget=8_000_000)
        assert loss < EPSILON


@pytest.mark.parametrize(("chance", "seed"), [(1e-4, 3), (1e-4, 7), (1e-2, 0)])
def test_a_retry_on_the_host_does_not_forget_it_either(chance, seed):
    def step(rng, h, states, safe):
        return np.where(safe, -1, -3 / chance * (rng.random(len(states)) < chance)), states

    def reset(rng, count):
        return rng.integers(0, 2, count)

    sim = rr.envs.from_numpy(horizon=3, actions=rr.Finite([0, 1]), step=step, reset=reset)
    result = rr.solve(jax.random.key(seed), sim, epsilon=EPSILON, budget=2_000_000)
    assert np.isclose(result.value.mean, -3) if result.ok else chance < 1e-3


def test_a_small_table_spends_its_budget_on_rare_outcomes():
    result = rr.solve(KEY, RISKS[0].simulator, epsilon=EPSILON, budget=8_000_000)
    assert result.ok and result.smallest_chance < 2e-4 and result.steps <= 8_000_000


@pytest.mark.parametrize("caller", ["solve", "backward", "certify"])
def test_a_slice_of_the_coverage_benchmark(caller):
    risks = list(map(Risk.random, range(4)))
    runs = [it.attempt(caller, seed, budget=4_000_000) for seed, it in enumerate(risks)]
    assert all(loss <= EPSILON for ok, loss in runs if ok) and sum(ok for ok, _ in runs) >= 2


@pytest.mark.parametrize("risk", RISKS)
def test_with_no_values_at_all_a_bound_meets_the_rare_outcome(risk):
    """The policy would be best if the outcome never came."""
    action = int(risk.sure > 0)
    found = rr.certify(KEY, risk.simulator, always(action), values=ZERO, budget=4_000_000)
    earned = risk.value(np.full((3, 2), action))
    assert abs(found.value.mean - earned) <= 4 * found.value.stderr + 1e-9
    assert found.bound.mean + 4 * found.bound.stderr > risk.value()
    assert found.gap.mean > (risk.value() - earned) / 2
    assert found.smallest_chance < 1e-4 and "chances down to" in repr(found)


def waiting(discount, delay, oldest, noise=0.0):
    """Stopping pays 1. Waiting pays a prize that is worth 15 at the start."""

    def step(key, h, age, wait):
        prize = 15 / discount**delay * (age == delay)
        luck = noise * jax.random.normal(key) if noise else 0
        return jnp.where(wait, prize, 1.0) + luck, jnp.where(wait, jnp.minimum(age + 1, oldest), -1)

    fields = {"actions": rr.Finite([0, 1]), "step": step, "reset": lambda key: 0}
    return rr.Simulator(discount=discount, terminal=lambda h, age: age < 0, **fields)


@pytest.mark.parametrize("noise", [0.0, 0.01])
@pytest.mark.usefixtures("no_rare_search")
def test_an_endless_bound_meets_a_prize_that_few_episodes_would_live_to(noise):
    sim = waiting(0.7, 30, 10**6, noise)
    found = rr.certify(KEY, sim, always(0), values=ZERO, epsilon=0.1, budget=1_000_000)
    # With noise most paths end early. They foresee that, and take the 1.
    assert not found.ok and found.bound.mean == pytest.approx(16 if noise else 15, rel=0.01)


def test_the_tail_of_states_that_lead_only_to_one_another_is_summed_exactly():
    def step(key, h, owned, buy):
        return 1.0 * owned - 750.0 * buy * (1 - owned), jnp.maximum(owned, buy)

    sim = rr.Simulator(discount=0.999, actions=rr.Finite([0, 1]), step=step, reset=lambda key: 0)
    found = rr.certify(KEY, sim, always(0), values=ZERO, budget=2_000_000)
    assert found.bound.mean == pytest.approx(249) and found.value.mean == found.smallest_chance == 0


def asset(growth, price=85.0):
    """Holding pays a growing dividend, and is worth 1 / (1 - 0.9 growth). Selling pays a price."""

    def step(key, h, age, hold):
        return jnp.where(hold, growth**age, price * (age == 0)), jnp.where(hold, age + 1, -1)

    fields = {"actions": rr.Finite([0, 1]), "step": step, "reset": lambda key: 0}
    return rr.Simulator(discount=0.9, terminal=lambda h, age: age < 0, **fields)


@pytest.mark.parametrize("x64", [False, True])
def test_growing_rewards_are_played_until_they_die_out(x64):
    with jax.enable_x64(x64):
        value = rr.evaluate(KEY, asset(1.1), always(1), episodes=2)
        assert float(value.mean) == pytest.approx(100, abs=0.005 if x64 else 0.03)


def test_rewards_that_outgrow_the_discount_have_no_value():
    with jax.enable_x64(False):
        sim = asset(1.2)
        with pytest.raises(ValueError, match="have not died out"):
            rr.evaluate(KEY, sim, always(1), episodes=2)
        assert np.isnan(jax.jit(lambda key: rr.evaluate(key, sim, always(1), 2).mean)(KEY))


def test_an_endless_return_has_a_gradient():
    def value(growth):
        return rr.evaluate(KEY, asset(growth), always(1), episodes=2).mean

    assert jax.grad(value)(0.5) == pytest.approx(0.9 / 0.55**2)


def test_a_bound_follows_growing_rewards():
    """Cut off at a millionth of the weight, holding would seem worth 34.9: less than selling."""
    found = rr.certify(KEY, asset(1.08, 35.2), always(0), values=ZERO, epsilon=0.1, budget=600_000)
    assert not found.ok and found.bound.mean == pytest.approx(1 / 0.028, abs=0.003)


@pytest.mark.filterwarnings("ignore:The result is in doubt")
def test_a_table_that_cuts_off_growing_rewards_gives_no_bound():
    found = rr.solve(KEY, asset(1.08, 35.2), method=rr.Tabular(), epsilon=0.1, budget=2_000_000)
    assert not found.ok and "not died out" in found.no_bound
    assert found.value.mean == pytest.approx(1 / 0.028, abs=0.003)


def test_short_episodes_go_on_to_a_prize_beyond_a_millionth_of_the_weight():
    sim = waiting(0.5, 22, 10**6)
    assert rr.evaluate(KEY, sim, always(1), episodes=2).mean == pytest.approx(15)
    found = rr.certify(KEY, sim, always(0), values=ZERO, epsilon=0.1, budget=200_000)
    assert not found.ok and found.bound.mean == pytest.approx(15)
    found = rr.solve(KEY, sim, epsilon=0.1, budget=1_000_000)
    assert found.ok and found.value.mean == pytest.approx(15)


def test_a_state_that_underflows_after_the_rewards_died_out_does_no_harm():
    def step(key, h, cake, action):
        return jnp.log(cake), 1e-6 * cake

    sim = rr.Simulator(discount=0.5, actions=rr.Finite([0, 1]), step=step, reset=lambda key: 1.0)
    assert rr.evaluate(KEY, sim, always(0), 2).mean == pytest.approx(2 * np.log(1e-6), rel=1e-4)
