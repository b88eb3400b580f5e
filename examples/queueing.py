"""Decide when a busy server should turn jobs away, for the best long-run profit."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxrl_recover as rr

ARRIVAL, PAYMENT, WAITING_COST, PLACES = 0.45, 40.0, 1.0, 30


def step(key: jax.Array, h: jax.Array, jobs: jax.Array, admit: jax.Array) -> tuple:
    arrives = jax.random.bernoulli(key, ARRIVAL)  # Otherwise a job is finished, if there is one.
    joins = arrives & (admit == 1) & (jobs < PLACES)
    after = jnp.where(arrives, jnp.where(joins, jobs + 1, jobs), jnp.maximum(jobs - 1, 0))
    return jnp.where(joins, PAYMENT, 0) - WAITING_COST * jobs, after


server = rr.Simulator(average=True, actions=rr.Finite([0, 1]), step=step, reset=lambda key: 0)
result = rr.solve(jax.random.key(0), server)
print(result)
jobs = np.arange(16)
threshold = int(np.argmin(result.policy(0, jobs)))
print(f"The policy turns jobs away once {threshold} are waiting.")


def exact_profit(limit: int) -> float:
    """Return the profit a step of admitting up to `limit` jobs, from the stationary law."""
    law = (ARRIVAL / (1 - ARRIVAL)) ** np.arange(limit + 1)
    law /= law.sum()
    return ARRIVAL * PAYMENT * (1 - law[-1]) - WAITING_COST * law @ np.arange(limit + 1)


profits = [exact_profit(limit) for limit in jobs]
assert threshold == np.argmax(profits) and abs(result.value.mean - max(profits)) < 0.05

figure, (gains, limits) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
gain = result.q(0, jobs, 1) - result.q(0, jobs, 0)
gains.bar(jobs, gain, color=np.where(gain > 0, "C0", "C3"))
gains.set(title="What admitting gains", xlabel="Jobs waiting", ylabel="Difference in Q")
limits.plot(jobs[1:], profits[1:], "k.-", label="Exact")
limits.plot(threshold, result.value.mean, "*", markersize=15, label="solve")
limits.set(title="Every threshold policy", xlabel="Threshold", ylabel="Profit a step")
limits.legend()
for ax in (gains, limits):
    ax.set_xticks(jobs[::3])
figure.savefig("queueing.png")
