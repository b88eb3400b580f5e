"""Rust's bus engine, whose simulator is plain Python."""

import bisect
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.adapters.python_functions import from_python
from jaxrl_recover.envs.exact import (
    ExactModel,
    TableProblem,
    check_table,
    point_mass_law,
    sparse_law,
)
from jaxrl_recover.envs.problem import as_constant
from jaxrl_recover.inputs import FloatType, Numbers, as_count, as_numbers


def bus_engine(
    *,
    bins: int = 90,
    upkeep: float = 0.01,
    replacement: float = 10.0,
    wear: Numbers = (0.35, 0.64, 0.01),
    discount: float = 0.99,
    dtype: FloatType = None,
) -> TableProblem:
    """Return the problem of when to replace an engine. Its simulator comes from `from_python`.

    The state is the mileage bin, from 0. Action 0 keeps the engine, and action 1 replaces it,
    which puts the bin back to 0. The bin then rises. A return is minus the total cost.

    Args:
        bins: The mileage stops at the last of this many bins.
        upkeep: Keeping the engine costs this times its bin.
        replacement: The cost of a new engine.
        wear: The chances that the bin rises by 0, 1, 2 and so on.
        discount: The weight of each period's cost beside the one before it.
        dtype: The rewards' type, float32 or float64. None is JAX's default.

    Examples:
        >>> bus = rr.envs.bus_engine()
        >>> bus.value(lambda h, mileage: 0) < bus.optimal_return
        True

    References:
        Rust, "Optimal Replacement of GMC Bus Engines" (1987), without its shocks to the costs.
    """
    last = as_count("bins", bins) - 1
    costs = float(as_constant("upkeep", upkeep)), float(as_constant("replacement", replacement))
    chances = as_constant("wear", wear, as_numbers("wear", wear).size)
    if np.any(chances < 0) or abs(chances.sum() - 1) > 1e-6:
        raise ValueError(f"wear must hold chances that add up to 1, got {wear!r}")
    chances = chances / chances.sum()
    simulator = from_python(
        discount=discount,
        actions=Finite(jnp.arange(2, dtype=np.int32)),
        step=partial(_step, last, *costs, np.cumsum(chances)[:-1].tolist()),
        reset=lambda rng: 0,
        dtype=dtype,
    )
    return TableProblem(simulator, partial(_tabulate, last, *costs, chances))


def _step(
    last: int,
    upkeep: float,
    replacement: float,
    cumulative: list[float],
    rng: np.random.Generator,
    h: int,
    mileage: int,
    replace: int,
) -> tuple[float, int]:
    cost, mileage = (replacement, 0) if replace else (upkeep * mileage, mileage)
    return -cost, min(mileage + bisect.bisect(cumulative, rng.random()), last)


def _tabulate(
    last: int, upkeep: float, replacement: float, chances: Float[np.ndarray, " rises"]
) -> ExactModel:
    check_table(2 * (last + 1) * len(chances), "fewer bins")
    states = np.arange(last + 1, dtype=np.int32)
    costs = np.column_stack([upkeep * states, np.full(len(states), replacement)])
    following = np.minimum(np.outer(states, [1, 0])[..., None] + np.arange(len(chances)), last)
    return ExactModel(
        states, point_mass_law(0, len(states)), -costs, sparse_law(following, chances)
    )
