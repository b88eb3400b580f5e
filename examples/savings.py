"""Decide how much a household should spend when its income may fall and it cannot borrow."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import jaxrl_recover as rr

LOW, HIGH = 0.5, 1.5  # The two incomes.


def step(key: jax.Array, year: jax.Array, state: dict, spent: jax.Array) -> tuple:
    stays = jax.random.bernoulli(key, 0.9)
    income = jnp.where(stays, state["income"], LOW + HIGH - state["income"])
    cash = 1.03 * (state["cash"] - spent[0]) + income
    return -1 / spent[0], {"cash": cash, "income": income}


def reset(key: jax.Array) -> dict:
    luck, gift = jax.random.uniform(key, (2,))
    income = jnp.where(luck < 0.5, LOW, HIGH)
    return {"cash": income + 5 * gift, "income": income}


household = rr.Simulator(
    discount=0.96,  # There is no horizon, so the problem is endless.
    actions=rr.Box(0.001, 100),
    step=step,
    reset=reset,
    limits=lambda year, state: (0, state["cash"]),
)
solve_key, test_key = jax.random.split(jax.random.key(0))
result = rr.solve(solve_key, household)
print(result)

# `rr.envs.savings` is the same problem, solved by the endogenous grid method.
known = rr.envs.savings()


def optimal(year: jax.Array, state: dict) -> jax.Array:
    return known.optimal_policy(year, jnp.array([state["cash"], state["income"]]))


comparison = rr.compare(test_key, household, {"solve": result, "optimal": optimal})
print(comparison)
assert comparison.difference("optimal", "solve").mean < 0.002 * abs(known.optimal_return)

figure, (rule, wealth) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for income in (HIGH, LOW):
    cash = jnp.linspace(income, 15, 100)
    states = {"cash": cash, "income": jnp.full_like(cash, income)}
    spent = result.policy(0, states)[:, 0]
    assert jnp.all(spent <= cash)  # The household never borrows.
    rule.plot(cash, spent, linewidth=3, label=f"Income {income}")
    (exact,) = rule.plot(cash, jax.vmap(optimal, (None, 0))(0, states), "k--", linewidth=1)
exact.set_label("Optimal")
rule.set(title="What to spend", xlabel="Cash", ylabel="Spending")
rule.legend()
paths = rr.simulate(test_key, household, result, episodes=1000, steps=60)
rr.plot.fan(paths, wealth, y="cash").set(title="A buffer builds up", xlabel="Year", ylabel="Cash")
figure.savefig("savings.png")
