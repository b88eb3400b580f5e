"""The problems and calls behind tests/data/released_2, which hold for that release and this one."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr

DATA = Path(__file__).parents[1] / "data" / "released_2"
KEY = jax.random.key(0)
OPTIONS = {"width": 4, "samples": 256, "budget": 100_000}
GOALS = np.array([-2.0, 0.0, 2.0])
# A frozen stream, rounded so that every number is exact in binary.
POINTS = np.round(64 * np.random.RandomState(0).normal(size=(12, 4))) / 64


def shelf(price=3.0):
    """Few observations, which the policy lists in a table. It has masks and a hidden entry."""

    def step(key, h, state, order):
        stock = state["stock"] + order
        sold = jnp.minimum(stock, jax.random.randint(key, (), 0, 3))
        return price * sold - order - 0.5 * stock, {"stock": stock - sold, "sold": sold}

    return rr.Simulator(
        horizon=4,
        actions=rr.Finite([0, 1, 2]),
        step=step,
        reset=lambda key: {"stock": 1, "sold": 0},
        observe=lambda h, state: jnp.array([h, state["stock"], 7]),
        allowed=lambda h, state: state["stock"] + jnp.arange(3) <= 4,
    )


def option(sizes, best):
    """Stop once, for the best of the entries. The state ends with a clock and a stop flag."""

    def step(key, h, state, stop):
        prices = 0.5 * state[:3] + np.array(sizes) * jax.random.normal(key, (3,))
        return stop * best(state[:3]), jnp.append(prices, jnp.array([h + 1, stop]))

    return rr.Simulator(
        horizon=3,
        actions=rr.Finite([0, 1]),
        step=step,
        reset=lambda key: jnp.append(np.array(sizes) * jax.random.normal(key, (3,)), jnp.zeros(2)),
        terminal=lambda h, state: state[4] > 0,
    )


def dial():
    """The second entry is an angle."""

    def step(key, h, state, push):
        speed = 0.5 * state[0] + push[0]
        angle = (state[1] + speed + np.pi) % (2 * np.pi) - np.pi
        return jnp.cos(angle), jnp.array([speed, angle])

    def reset(key):
        return jax.random.uniform(key, (2,), minval=-np.pi, maxval=np.pi)

    return rr.Simulator(horizon=8, actions=rr.Box(-1, 1), step=step, reset=reset)


def puck():
    """It is endless."""

    def step(key, h, place, push):
        return -jnp.sum((place + push) ** 2), 0.9 * (place + push)

    def reset(key):
        return jax.random.normal(key, (2,))

    return rr.Simulator(discount=0.5, actions=rr.Ball(2, 0.5), step=step, reset=reset)


def walk(goal):
    def step(key, h, place, move):
        return -jnp.abs(place + move - goal), place + move

    return rr.Simulator(horizon=4, actions=rr.Finite([-1, 0, 1]), step=step, reset=lambda key: 0)


def solve_walk(key, goal):
    return rr.solve(key, walk(goal), **OPTIONS)


def summarise_walk(key, goal):
    result = solve_walk(key, goal)
    return {
        "ok": jnp.isfinite(result.value.mean),
        "value": result.value.mean,
        "steps": result.steps,
    }


_PRICES = np.hstack([POINTS[:, :3], np.arange(12)[:, None] % 3, np.zeros((12, 1))])
# Each simulator, the states at which its policy is recorded, and whether it ran with x64.
PROBLEMS = {
    "table": (shelf, {"stock": np.arange(12) % 5, "sold": np.zeros(12, int)}, True),
    "largest": (lambda: option([1.0, 1.5, 2.0], jnp.max), _PRICES, True),
    "smallest": (lambda: option([1.0, 1.0, 1.0], lambda it: -jnp.min(it)), _PRICES, False),
    "angle": (dial, POINTS[:, :2], True),
    "endless": (puck, POINTS[:, :2], True),
}


@jax.jit
def behaviour(policy, levels, states, action):
    """The policy's action at each level and state, and its Q of one action."""

    def at(h, state):
        return {"action": policy(h, state), "q": policy.q(h, state, action)}

    return jax.vmap(at)(levels, states)


def record(policy, sim, states):
    finite = isinstance(sim.actions, rr.Finite)
    action = sim.actions.array[1] if finite else np.full(sim.actions.dim, 0.25)
    return behaviour(policy, np.arange(12) % (sim.horizon or 1), states, action)


def record_stack(policies):
    return jax.vmap(lambda it: record(it, walk(0), np.arange(12) % 5 - 2))(policies)


def record_logged(policy):
    found = behaviour(policy, np.zeros(12, int), POINTS[:, 0], 1)
    return found | {"coverage": jax.vmap(policy.coverage)(POINTS[:, 0])}
