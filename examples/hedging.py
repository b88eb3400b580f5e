"""Hedge a call that we have sold, when every trade costs a fee."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from jax.scipy.stats import norm

import jaxrl_recover as rr

DATES, STRIKE, FEE, AVERSION = 10, 100.0, 0.01, 0.5
DEVIATION = 0.2 * (0.25 / DATES) ** 0.5  # Of the log price, from one date to the next.


class Book(NamedTuple):
    price: jax.Array
    held: jax.Array
    wealth: jax.Array


def step(key: jax.Array, date: jax.Array, book: Book, action: jax.Array) -> tuple:
    held = action[0]
    price = book.price * jnp.exp(DEVIATION * jax.random.normal(key) - DEVIATION**2 / 2)
    wealth = book.wealth + held * (price - book.price) - FEE * book.price * abs(held - book.held)
    utility = -jnp.exp(-AVERSION * (wealth - jnp.maximum(price - STRIKE, 0)))
    return jnp.where(date == DATES - 1, utility, 0), Book(price, held, wealth)


def delta_hedge(date: jax.Array, book: Book) -> jax.Array:
    """Hold the delta of Black and Scholes, which ignores the fee."""
    deviation = DEVIATION * jnp.sqrt(DATES - date)
    return norm.cdf(jnp.log(book.price / STRIKE) / deviation + deviation / 2)[None]


desk = rr.Simulator(
    horizon=DATES, actions=rr.Box(0, 1), step=step, reset=lambda key: Book(STRIKE, 0.0, 0.0)
)
solve_key, test_key = jax.random.split(jax.random.key(0))
result = rr.solve(solve_key, desk)
print(result)

policies = {"solve": result, "Delta hedge": delta_hedge}
comparison = rr.compare(test_key, desk, policies, episodes=20_000)
print(comparison)
gain = comparison.difference("solve", "Delta hedge")
assert gain.mean > 3 * gain.stderr

figure, (trades, costs) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
for name, policy in policies.items():  # With one key, both meet the same prices.
    paths = rr.simulate(test_key, desk, policy, episodes=1)
    trades.step(range(DATES), paths.actions[0], where="post", label=name)
trades.set(title="The hedge in one episode", xlabel="Date", ylabel="Shares held")
trades.legend()
for name, utilities in zip(comparison.names, comparison.returns, strict=True):
    premium = jnp.log(-utilities.mean()) / AVERSION  # At this price, selling the call breaks even.
    label = f"{name}: premium {premium:.2f}"
    costs.hist(jnp.log(-utilities) / AVERSION, bins=60, range=(0, 12), alpha=0.5, label=label)
costs.set(title="Cost of the call and its hedge", xlabel="Cost", ylabel="Episodes", ylim=(0, 2300))
costs.legend()
figure.savefig("hedging.png")
