"""Order bread for a week, and certify that no other policy earns much more."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import binom

import jaxrl_recover as rr

SHELF, ORDERS, CUSTOMERS = 14, np.arange(9), 10
INTEREST = np.array([0.2, 0.2, 0.3, 0.3, 0.5, 0.7, 0.6])  # Each customer's chance of buying.


def step(key: jax.Array, day: jax.Array, stock: jax.Array, order: jax.Array) -> tuple:
    demand = jax.random.bernoulli(key, jnp.asarray(INTEREST)[day], (CUSTOMERS,)).sum()
    sold = jnp.minimum(stock, demand)
    return 3.0 * sold - order - 0.4 * (stock - sold), stock - sold + order


def habit(day: jax.Array, stock: jax.Array) -> jax.Array:
    """Fill the shelf up to 8 loaves."""
    return jnp.clip(8 - stock, 0, 8)


stall = rr.Simulator(
    horizon=7,
    actions=rr.Finite(ORDERS),
    step=step,
    reset=lambda key: 3,
    allowed=lambda day, stock: stock + ORDERS <= SHELF,
)
key = jax.random.key(0)
result = rr.solve(key, stall, epsilon=0.1)
result.check()  # This raises unless no policy earns 0.1 more, at 95% confidence.
print(result)

habit_gap = rr.certify(key, stall, habit, values=result).gap
print(f"The habit loses at most {habit_gap.mean:.2f} ± {habit_gap.stderr:.2f} a week.")

# The law of demand is known here, so backward induction by hand gives the answer.
stock, order, demand = np.ogrid[: SHELF + 1, : len(ORDERS), : CUSTOMERS + 1]
left = np.maximum(stock - demand, 0)
profit, optimum = 3 * (stock - left) - order - 0.4 * left, np.zeros(SHELF + 1)
for chance in INTEREST[::-1]:
    total = profit + optimum[np.minimum(left + order, SHELF)]
    q = np.sum(binom.pmf(demand, CUSTOMERS, chance) * total, axis=2, keepdims=True)
    optimum = np.where(stock + order <= SHELF, q, -np.inf).max(axis=(1, 2))
print(f"The exact optimum is {optimum[3]:.3f}.")
assert abs(result.value.mean - optimum[3]) < 0.1 < habit_gap.mean

figure, (orders, values) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
rr.plot.policy(result, orders, names=["Stock"]).set(title="Loaves to order", xlabel="Day")
rr.plot.value(result, values, names=["Stock"]).set(title="Profit still to come", xlabel="Day")
figure.savefig("inventory.png")
