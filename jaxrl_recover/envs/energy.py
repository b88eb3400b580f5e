"""A battery that trades on a daily cycle of prices, solved by dynamic programming on a grid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jax.tree_util import Partial
from jaxtyping import Array, Float, Real

from jaxrl_recover.actions import Box
from jaxrl_recover.envs.paired import PairedProblem
from jaxrl_recover.inputs import FloatType, as_dtype, as_flag
from jaxrl_recover.mdp.simulator import Simulator

_HOURS, _CAPACITY, _EFFICIENCY, _WEAR = 48, 4.0, 0.92, 2.0
_MEMORY, _SHOCK = 0.8, 0.15
_SPREAD = _SHOCK / (1 - _MEMORY**2) ** 0.5
_CHARGE_NODES, _PRICE_NODES, _REACH = 20, 12, 5  # To a unit; to a deviation; and deviations.


def battery(*, limits: bool = True, dtype: FloatType = None) -> PairedProblem:
    """Return a battery of 4 that starts half full, and moves up to 1 an hour for 48 hours.

    The state is (charge, x), and the price is (50 + 15 sin(2 pi (h - 11) / 24)) exp(x). The next x
    is 0.8 x plus a normal shock of deviation 0.15. Each way loses 8%, and a move d wears 2 d^2.

    Args:
        limits: The simulator's `limits` keep the charge between 0 and 4. If not, `step` clips.
        dtype: float32 or float64. None is JAX's default.

    Examples:
        >>> round(rr.envs.battery().optimal_return, 1)
        263.7
    """
    one = jnp.ones(1, as_dtype(dtype))
    limited = as_flag("limits", limits)
    simulator = Simulator(
        horizon=_HOURS,
        actions=Box(-one, one),
        step=Partial(_step if limited else _clipping_step),
        reset=Partial(_reset, one),
        limits=Partial(_limits) if limited else None,
        stochastic=True,
        concave=limited,
    )
    value, moves = _best_moves()
    return PairedProblem(simulator, value, Partial(_move, jnp.asarray(moves, one.dtype)))


def _reset(one: Float[Array, "1"], key: jax.Array) -> Float[Array, "2"]:
    return jnp.append(one * _CAPACITY / 2, _SPREAD * jax.random.normal(key, dtype=one.dtype))


def _reward(h: Any, x: Any, move: Any, xp: Any) -> Any:
    """Return what a move earns at this hour and x. `xp` is NumPy or `jax.numpy`."""
    price = (50 + 15 * xp.sin(2 * np.pi * (h - 11) / 24)) * xp.exp(x)
    return -price * xp.maximum(move / _EFFICIENCY, move * _EFFICIENCY) - _WEAR * move**2


def _step(
    key: jax.Array, h: jax.Array, state: Real[Array, "2"], move: Real[Array, "1"]
) -> tuple[Float[Array, ""], Float[Array, "2"]]:
    charge, x = state
    later = _MEMORY * x + _SHOCK * jax.random.normal(key, dtype=state.dtype)
    reward = _reward(h.astype(state.dtype), x, move[0], jnp)
    return reward, jnp.stack([charge + move[0], later])


def _limits(h: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    return -state[0], _CAPACITY - state[0]


def _clipping_step(
    key: jax.Array, h: jax.Array, state: jax.Array, move: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return _step(key, h, state, jnp.clip(move, *_limits(h, state)))


def _move(
    moves: Float[Array, "H charges prices"], h: jax.Array, state: Real[Array, "2"]
) -> Float[Array, "1"]:
    place = [state[:1] * _CHARGE_NODES, (state[1:] / _SPREAD + _REACH) * _PRICE_NODES]
    return jnp.clip(map_coordinates(moves[h], place, 1, "nearest"), -1, 1)


def _best_moves() -> tuple[float, Float[np.ndarray, "H charges prices"]]:
    """Return the optimal value, and the best move at each hour, charge and x."""
    x = _SPREAD * np.linspace(-_REACH, _REACH, 2 * _REACH * _PRICE_NODES + 1)
    law = np.exp(-(((x - _MEMORY * x[:, None]) / _SHOCK) ** 2) / 2)
    law /= law.sum(axis=1, keepdims=True)
    full, steps = round(_CAPACITY * _CHARGE_NODES), np.arange(-_CHARGE_NODES, _CHARGE_NODES + 1)
    reached, moves = np.arange(full + 1)[:, None] + steps, steps / _CHARGE_NODES
    barred = np.where((reached < 0) | (reached > full), -np.inf, 0)[..., None]
    value = np.zeros((full + 1, len(x)))
    best: list[np.ndarray] = []
    for h in reversed(range(_HOURS)):
        q = (value @ law.T)[np.clip(reached, 0, full)] + barred + _reward(h, x, moves[:, None], np)
        value = q.max(axis=1)
        best.insert(0, moves[q.argmax(axis=1)])
    start = np.exp(-((x / _SPREAD) ** 2) / 2)
    return float(value[full // 2] @ start / start.sum()), np.stack(best)
