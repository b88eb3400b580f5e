"""What a small sample or a short path would miss: rare outcomes, and late rewards."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from scripts.bench.certify_rare import EPSILON, Risk
from tests.support import KEY

pytestmark = [pytest.mark.optimized, pytest.mark.filterwarnings("ignore:The policy could not")]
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


@pytest.mark.slow
@pytest.mark.parametrize("caller", ["solve", "backward", "certify"])
def test_a_slice_of_the_coverage_benchmark(caller):
    risks = list(map(Risk.random, range(4)))
    runs = [it.attempt(caller, seed, budget=10**7) for seed, it in enumerate(risks)]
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
    assert found.smallest_chance < 1e-5 and "chances down to" in repr(found)


def waiting(discount, delay, oldest, noise=0.0):
    """Stopping pays 1. Waiting pays a prize that is worth 15 at the start."""

    def step(key, h, age, wait):
        prize = 15 / discount**delay * (age == delay)
        luck = noise * jax.random.normal(key) if noise else 0
        return jnp.where(wait, prize, 1.0) + luck, jnp.where(wait, jnp.minimum(age + 1, oldest), -1)

    fields = {"actions": rr.Finite([0, 1]), "step": step, "reset": lambda key: 0}
    return rr.Simulator(discount=discount, terminal=lambda h, age: age < 0, **fields)


@pytest.mark.parametrize("noise", [0.0, 0.01])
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
