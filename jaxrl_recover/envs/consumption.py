"""A household that saves against a fall in income, solved by the endogenous grid method."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Real

from jaxrl_recover.actions import Box
from jaxrl_recover.envs.paired import PairedProblem
from jaxrl_recover.inputs import FloatType, as_dtype
from jaxrl_recover.mdp.simulator import Simulator

_DISCOUNT, _RETURN, _STAY = 0.96, 1.03, 0.9
_INCOMES, _LARGEST_GIFT, _RICHEST = (0.5, 1.5), 5.0, 100.0
_SWEEPS = 600  # Each shrinks the error by the discount.


def savings(dtype: FloatType = None) -> PairedProblem:
    """Return a household that consumes c of its cash for a utility of -1 / c, without end.

    The discount is 0.96. The state is (cash, income), and `limits` keeps c within the cash. What
    is saved earns 3%. Income is 0.5 or 1.5, and stays with chance 0.9. The start has either income,
    and cash of that and an amount uniform on 0 to 5. In the long run the optimum saves about 7.7.

    Examples:
        >>> round(rr.envs.savings().optimal_return, 1)
        -25.9

    References:
        Carroll, "The Method of Endogenous Gridpoints for Solving Dynamic Stochastic Optimization
        Problems" (2006).
    """
    incomes = jnp.asarray(_INCOMES, as_dtype(dtype))
    simulator = Simulator(
        discount=_DISCOUNT,
        actions=Box(jnp.array([1e-3], incomes.dtype), jnp.array([_RICHEST], incomes.dtype)),
        step=Partial(_step),
        reset=Partial(_reset, incomes),
        limits=Partial(_limits),
        stochastic=True,
        concave=True,
    )
    value, *tables = _endogenous_grid()
    policy = Partial(_consume, *(jnp.asarray(table, incomes.dtype) for table in tables))
    return PairedProblem(simulator, value, policy)


def _reset(incomes: Float[Array, "2"], key: jax.Array) -> Float[Array, "2"]:
    which, gift = jax.random.uniform(key, (2,), incomes.dtype)
    income = jnp.where(which < 0.5, incomes[0], incomes[1])
    return jnp.stack([income + _LARGEST_GIFT * gift, income])


def _step(
    key: jax.Array, h: jax.Array, state: Real[Array, "2"], consumed: Real[Array, "1"]
) -> tuple[Float[Array, ""], Float[Array, "2"]]:
    cash, income = state
    income = jnp.where(jax.random.bernoulli(key, _STAY), income, sum(_INCOMES) - income)
    return -1 / consumed[0], jnp.stack([_RETURN * (cash - consumed[0]) + income, income])


def _limits(h: jax.Array, state: jax.Array) -> tuple[float, jax.Array]:
    return 0.0, state[0]


def _consume(
    cash: Float[Array, "2 points"],
    consumed: Float[Array, "2 points"],
    h: jax.Array,
    state: Real[Array, "2"],
) -> Float[Array, "1"]:
    row = (state[1] > sum(_INCOMES) / 2).astype(int)
    return jnp.minimum(jnp.interp(state[:1], cash[row], consumed[row]), state[0])


def _endogenous_grid() -> tuple[
    float, Float[np.ndarray, "2 points"], Float[np.ndarray, "2 points"]
]:
    """Return the optimal value, and for each income a grid of cash and what is consumed there."""
    saved, incomes = _RICHEST * np.linspace(0, 1, 2000) ** 2.5, np.array(_INCOMES)[:, None]
    law, following = np.array([[_STAY, 1 - _STAY], [1 - _STAY, _STAY]]), _RETURN * saved + incomes
    cash = consumed = following

    def policy(at: np.ndarray) -> np.ndarray:
        return np.minimum([np.interp(*row) for row in zip(at, cash, consumed, strict=True)], at)

    def value(at: np.ndarray) -> np.ndarray:
        left = at - (eaten := policy(at))
        return [np.interp(a, saved, b) for a, b in zip(left, later, strict=True)] - 1 / eaten

    later = np.zeros_like(following)  # The discounted value of what is saved.
    for _ in range(_SWEEPS):
        marginal, later = law @ policy(following) ** -2, _DISCOUNT * law @ value(following)
        consumed = (_DISCOUNT * _RETURN * marginal) ** -0.5
        cash = saved + consumed
    starts = incomes + _LARGEST_GIFT * (np.arange(4000) + 0.5) / 4000
    return float(value(starts).mean()), cash, consumed
