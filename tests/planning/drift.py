"""A linear problem that plans in a moment.

The state holds a position s and a budget b. With u = b a and |a| <= 1, the reward is s - 1.5 u
and s moves by u. Features are (s, u, b), so for b >= 0 and H = 4, with g_h = 1.5 - h,
Q_h = (4 - h) s + g_h u + b (|g_{h+1}| + ... + |g_3|). The optimum from (0, 1) is 4.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

import jaxrl_recover as rr

OPTIMUM = 4
WEIGHTS = [[4, 1.5, 2.5], [3, 0.5, 2], [2, -0.5, 1.5], [1, -1.5, 0]]


def features(h, state, action):
    return jnp.array([state["position"], state["budget"] * jnp.sum(action), state["budget"]])


def step(key, h, state, action):
    push = state["budget"] * jnp.sum(action)
    return state["position"] - 1.5 * push, {**state, "position": state["position"] + push}


def scaled_step(scale, *arguments):
    reward, following = step(*arguments)
    return scale * reward, following


def reset(key):
    return {"position": 0, "budget": 1}


def probe(key, h):
    position, budget, action = jax.random.uniform(key, (3,), minval=-1)
    return {"position": position, "budget": 1.5 + budget}, action[None]


def drift(**changes):
    """Its functions are `Partial`s, so that equal simulators share their compiled programs."""
    parts = {part.__name__: Partial(part) for part in (features, step, reset, probe)}
    sim = rr.Simulator(horizon=4, dim=3, actions=rr.Box(-1, 1), affine=True, **parts)
    return dataclasses.replace(sim, **changes)
