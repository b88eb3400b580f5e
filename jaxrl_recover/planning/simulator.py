"""The description of a finite-horizon problem."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import ActionSet, check_set
from jaxrl_recover.inputs import as_count, as_flag, as_numbers, check_function, check_positive
from jaxrl_recover.tracing import as_pytree, is_traced, pytree, static

State = Any
"""Any pytree of arrays, with the same shapes at every level."""

Features = Callable[[jax.Array, State, jax.Array], jax.Array]
"""(h, state, action) -> (d,)"""
Step = Callable[[jax.Array, jax.Array, State, jax.Array], tuple[jax.Array, State]]
"""(key, h, state, action) -> (scalar reward, next state)"""
Reset = Callable[[jax.Array], State]
"""key -> a start state"""
Locate = Callable[[jax.Array, jax.Array], tuple[State, jax.Array]]
"""(h, x) -> a (state, action) whose features are x"""
Probe = Callable[[jax.Array, jax.Array], tuple[State, jax.Array]]
"""(key, h) -> a random (state, action)"""
Terminal = Callable[[jax.Array, State], jax.Array]
"""(h, state) -> scalar bool"""
Policy = Callable[[jax.Array, State], jax.Array]
"""(h, state) -> action"""


@pytree
class Simulator:
    """A problem with levels h = 0, ..., horizon - 1, written for one state in JAX.

    `h` arrives as a traced integer. A function may be a `jax.tree_util.Partial`: its arrays
    are then leaves, and a new instance of the same shape needs no recompilation.

    Attributes:
        horizon: H, the number of steps in an episode.
        dim: d, the length of the feature vector.
        actions: `Finite`, `Ball`, `Box` or `Unbounded`.
        features: (h, state, action) -> (d,), the input of the Q-function.
        step: (key, h, state, action) -> (reward, next_state).
        reset: key -> state.
        locate: (h, x) -> (state, action) whose features are x, for |x| <= radius.
        radius: How far from the origin `locate` works.
        probe: (key, h) -> (state, action), for features with no inverse. It is used in
            place of `locate` if both are given.
        terminal: (h, state) -> bool. From a terminal state, reward and value are 0.
        affine: The features are affine in the action, which allows the exact maximisers.
        stochastic: `step` depends on its key.
        value_range: (low, high). Backup labels clip the next state's estimated value to it.
        sequential: There is one live episode, and no way to set its state. Episodes then run
            one after another, and only `plan_online` and `evaluate` apply.
    """

    horizon: int = static()
    dim: int = static()
    actions: ActionSet
    features: Features
    step: Step
    reset: Reset
    locate: Locate | None = None
    radius: jax.Array | float = math.inf
    probe: Probe | None = None
    terminal: Terminal | None = None
    affine: bool = static(default=False)
    stochastic: bool = static(default=False)
    value_range: tuple[Any, Any] | None = None
    sequential: bool = static(default=False)

    def __post_init__(self) -> None:
        fields = vars(self)
        fields.update({name: as_count(name, fields[name]) for name in ("horizon", "dim")})
        flags = ("affine", "stochastic", "sequential")
        fields.update({name: as_flag(name, fields[name]) for name in flags})
        if self.value_range is not None:
            fields["value_range"] = _as_range(self.value_range)
        check_set("actions", self.actions)
        check_positive("radius", self.radius)
        for name in ("features", "step", "reset", "locate", "probe", "terminal"):
            if fields[name] is None and name in ("locate", "probe", "terminal"):
                continue
            check_function(name, fields[name])
            fields[name] = as_pytree(fields[name])


def _as_range(value: Any) -> tuple[Any, Any]:
    bounds = as_numbers("value_range", value)
    if bounds.shape != (2,) or not (is_traced(bounds) or bounds[0] <= bounds[1]):
        raise ValueError(f"value_range must be (low, high) with low <= high, got {value!r}")
    return bounds[0], bounds[1]


def check_simulator(sim: Any, name: str = "sim") -> None:
    if not isinstance(sim, Simulator):
        raise TypeError(f"{name} must be a Simulator, got {type(sim).__name__}")


def as_policy(policy: Any) -> Policy:
    if not callable(policy):
        raise TypeError(
            "policy must be a function (h, state) -> action, such as plan.policy; "
            f"got {type(policy).__name__}"
        )
    return as_pytree(policy)


def is_terminal(sim: Simulator, h: jax.Array, state: State) -> jax.Array:
    return jnp.asarray(False if sim.terminal is None else sim.terminal(h, state), bool)
