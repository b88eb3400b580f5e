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
Observe = Callable[[jax.Array, State], jax.Array]
"""(h, state) -> (m,)"""
Policy = Callable[[jax.Array, State], jax.Array]
"""(h, state) -> action"""

_ABSENT: Any = None
_OPTIONAL_FUNCTIONS = ("features", "locate", "probe", "terminal", "observe")


@pytree
class Simulator:
    """A problem with levels h = 0, ..., horizon - 1, written for one state in JAX.

    `h` arrives as a traced integer. A function may be a `jax.tree_util.Partial`: its arrays
    are then leaves, and a new instance of the same shape needs no recompilation.

    `solve` and `evaluate` need only `horizon`, `actions`, `step` and `reset`. `plan` and
    `plan_online` need `features` too.

    Attributes:
        horizon: H, the number of steps in an episode.
        dim: d, the length of the feature vector. None reads it from `features`.
        actions: `Finite`, `Ball`, `Box` or `Unbounded`.
        features: (h, state, action) -> (d,), the input of the Q-function.
        step: (key, h, state, action) -> (reward, next_state).
        reset: key -> state.
        locate: (h, x) -> (state, action) whose features are x, for |x| <= radius.
        radius: How far from the origin `locate` works.
        probe: (key, h) -> (state, action), for features with no inverse. It is used in
            place of `locate` if both are given, and `solve` also explores from its states.
        terminal: (h, state) -> bool. From a terminal state, reward and value are 0.
        affine: The features are affine in the action, which allows the exact maximisers.
        stochastic: `step` depends on its key.
        value_range: (low, high). Backup labels clip the next state's estimated value to it.
        sequential: There is one live episode, and no way to set its state. Episodes then run
            one after another, and only `plan_online` and `evaluate` apply.
        observe: (h, state) -> (m,), what the networks of `solve` see. None is the state's
            leaves, flattened.
        default_budget: The steps that `solve` may take when it is given no `budget`. The
            adapters set it, since their steps are slow.
    """

    horizon: int = static()
    # The required ones have defaults only because they stand after optional ones.
    dim: int = static(default=_ABSENT)
    actions: ActionSet = _ABSENT
    features: Features = _ABSENT
    step: Step = _ABSENT
    reset: Reset = _ABSENT
    locate: Locate | None = None
    radius: jax.Array | float = math.inf
    probe: Probe | None = None
    terminal: Terminal | None = None
    affine: bool = static(default=False)
    stochastic: bool = static(default=False)
    value_range: tuple[Any, Any] | None = None
    sequential: bool = static(default=False)
    observe: Observe | None = None
    default_budget: int | None = static(default=None)

    def __post_init__(self) -> None:
        fields = vars(self)
        fields["horizon"] = as_count("horizon", self.horizon)
        for name in ("dim", "default_budget"):
            if fields[name] is not None:
                fields[name] = as_count(name, fields[name])
        flags = ("affine", "stochastic", "sequential")
        fields.update({name: as_flag(name, fields[name]) for name in flags})
        if self.value_range is not None:
            fields["value_range"] = _as_range(self.value_range)
        check_set("actions", self.actions)
        check_positive("radius", self.radius)
        for name in ("step", "reset", *_OPTIONAL_FUNCTIONS):
            if fields[name] is None and name in _OPTIONAL_FUNCTIONS:
                continue
            check_function(name, fields[name])
            fields[name] = as_pytree(fields[name])
        if self.features is None and self.locate is not None:
            raise ValueError("locate inverts features, so features must be given too")
        if self.features is not None and self.dim is None:
            fields["dim"] = jax.eval_shape(self._first_features, jax.random.key(0)).size

    def _first_features(self, key: jax.Array) -> jax.Array:
        return jnp.asarray(self.features(jnp.int32(0), self.reset(key), self.actions.sample(key)))


def _as_range(value: Any) -> tuple[Any, Any]:
    bounds = as_numbers("value_range", value)
    if bounds.shape != (2,) or not (is_traced(bounds) or bounds[0] <= bounds[1]):
        raise ValueError(f"value_range must be (low, high) with low <= high, got {value!r}")
    return bounds[0], bounds[1]


def check_simulator(sim: Any, name: str = "sim") -> None:
    if not isinstance(sim, Simulator):
        raise TypeError(f"{name} must be a Simulator, got {type(sim).__name__}")


def check_features(sim: Simulator, caller: str) -> None:
    if sim.features is None:
        raise ValueError(
            f"{caller} needs the simulator's features, the input of its Q-function. "
            "rr.solve needs none."
        )


def as_policy(policy: Any) -> Policy:
    if not callable(policy):
        raise TypeError(
            "policy must be a function (h, state) -> action, such as plan.policy; "
            f"got {type(policy).__name__}"
        )
    return as_pytree(policy)


def is_terminal(sim: Simulator, h: jax.Array, state: State) -> jax.Array:
    return jnp.asarray(False if sim.terminal is None else sim.terminal(h, state), bool)
