"""The description of a problem, and the shapes and types that it works in."""

import abc
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike

from jaxrl_recover._device import host_threads
from jaxrl_recover._jax import PyTree, as_pytree, is_traced, pytree, replace, static
from jaxrl_recover.actions import ActionSet, Box, Finite, Integers, check_set
from jaxrl_recover.inputs import (
    as_count,
    as_flag,
    as_numbers,
    as_pair,
    check_function,
    check_positive,
    common_dtype,
    working_dtype,
)
from jaxrl_recover.mdp.limits import Limits, Within
from jaxrl_recover.mdp.trace_errors import explained
from jaxrl_recover.numerics.arrays import is_float, leaf_shapes, same_shapes

_OPTIONAL_FUNCTIONS = ("features", "locate", "probe", "terminal", "observe", "allowed", "limits")

LEVEL = jax.ShapeDtypeStruct((), jnp.int32)

State: TypeAlias = PyTree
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
Allowed = Callable[[jax.Array, State], jax.Array]
"""(h, state) -> (A,) of bool"""
Policy = Callable[[jax.Array, State], jax.Array]
"""(h, state) -> action"""

_ABSENT: Any = None


@pytree
class Simulator:
    """A problem with levels h = 0, ..., horizon - 1, written for one state in JAX.

    `h` arrives as a traced integer. Each call of `solve`, `plan` or `evaluate` sees what the
    functions read at that time. A function may be a `jax.tree_util.Partial`: its arrays are then
    leaves, and other values of them need no recompilation.

    `solve` and `evaluate` need only `horizon`, `actions`, `step` and `reset`. `plan` and
    `plan_online` need `features` too.

    Attributes:
        horizon: H, the number of steps in an episode. None, with a `discount` below 1 or
            `average`, is an endless problem for `solve` and `evaluate`. Its functions get h = 0.
        dim: d, the length of the feature vector. None reads it from `features`.
        actions: `Finite`, `Ball`, `Box`, `Integers` or `Unbounded`.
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
        allowed: (h, state) -> (A,) of bool, the `Finite` actions that may be taken. `step` is
            given no other. It is for `solve` and `evaluate`.
        discount: In (0, 1]. Each reward counts for this much of the one before it.
        average: The problem is endless, with no `horizon` or `discount`, and a policy's value is
            its long-run reward a step. It is for `solve` and `evaluate`.
        limits: (h, state) -> (low, high), bounds within the `Box` or `Integers`. `step` gets no
            action outside them: `evaluate` clips a rule's. It is for `solve` and `evaluate`.
        concave: On every path of noise, the return is concave in the sequence of actions, and
            `limits` are affine in earlier actions. With a `Box` or a `Ball` and a `horizon`,
            `solve` and `certify` test this claim, and use it to bound the optimum.

    Examples:
        >>> def step(key, h, place, push):
        ...     return -jnp.abs(place + push), place + push
        >>> pushes = rr.Finite([-1, 1])
        >>> sim = rr.Simulator(horizon=3, actions=pushes, step=step, reset=lambda key: 3)
        >>> float(rr.evaluate(key, sim, lambda h, place: -1).mean)
        -3.0
    """

    horizon: int = static(default=_ABSENT)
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
    value_range: tuple[ArrayLike, ArrayLike] | None = None
    sequential: bool = static(default=False)
    observe: Observe | None = None
    default_budget: int | None = static(default=None)
    allowed: Allowed | None = None
    discount: float = static(default=1.0)
    average: bool = static(default=False)
    limits: Limits | None = None
    concave: bool = static(default=False)

    def __post_init__(self) -> None:
        fields = vars(self)
        fields["discount"] = as_discount(self.discount)
        fields["average"] = as_flag("average", self.average)
        if self.average and (self.horizon is not None or self.discount != 1):
            raise ValueError(
                "average=True is the long-run reward a step, so it takes no horizon or discount"
            )
        if self.horizon is None and self.discount == 1 and not self.average:
            raise ValueError(
                "horizon must be given, or else a discount below 1 or average=True: "
                "an endless return needs one"
            )
        for name in ("horizon", "dim", "default_budget"):
            if fields[name] is not None:
                fields[name] = as_count(name, fields[name])
        flags = ("affine", "stochastic", "sequential", "concave")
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
        if self.allowed is not None and not isinstance(self.actions, Finite):
            raise ValueError("allowed masks Finite actions. Give limits for the others.")
        check_limited(self.actions, self.limits)
        if self.features is None and self.locate is not None:
            raise ValueError("locate inverts features, so features must be given too")
        if self.features is not None and self.dim is None:
            fields["dim"] = jax.eval_shape(self._first_features, jax.random.key(0)).size

    def _first_features(self, key: jax.Array) -> jax.Array:
        with explained("reset"):
            state = self.reset(key)
        with explained("features"):
            return jnp.asarray(self.features(jnp.int32(0), state, self.actions.sample(key)))


class BatchPolicy(abc.ABC):
    """A policy that acts on a whole batch faster than `vmap` would make it."""

    @abc.abstractmethod
    def __call__(self, h: int | jax.Array, state: State) -> jax.Array: ...

    @abc.abstractmethod
    def actions(self, h: jax.Array, states: State) -> jax.Array:
        """Return the action at each of n states, (n, ...)."""


@pytree
class Shown:
    """An `observe` that gives what an outside environment shows, so a policy can do without it."""

    observe: Observe

    def __call__(self, h: jax.Array, state: State) -> jax.Array:
        return self.observe(h, state)


def as_discount(value: object) -> float:
    if is_traced(value):
        raise TypeError("discount must be known: it cannot be traced by jit or vmap")
    discount = as_numbers("discount", [value] if isinstance(value, np.generic) else value)
    if discount.size != 1 or not 0 < discount.item() <= 1:
        raise ValueError(f"discount must be one number in (0, 1], got {value!r}")
    return float(np.asarray(value).item())


def with_horizon(sim: Simulator, horizon: int) -> Simulator:
    """The first steps of an endless problem."""
    places = {"step": 1, "probe": 1, "terminal": 0, "observe": 0, "allowed": 0, "limits": 0}
    functions = {
        name: Partial(_AT_LEVEL_ZERO[place], getattr(sim, name))
        for name, place in places.items()
        if getattr(sim, name) is not None
    }
    return replace(sim, horizon=horizon, **functions)


def enumerated(sim: Simulator, most: int) -> Simulator:
    """Return the problem with `Finite` actions, if it has `Integers` with up to `most` members."""
    if not isinstance(sim.actions, Integers) or sim.actions.size > most:
        return sim
    allowed = sim.limits and Within(sim.actions, sim.limits)
    return replace(sim, actions=Finite(sim.actions.rows()), allowed=allowed, limits=None)


# By the place of h among the function's arguments.
_AT_LEVEL_ZERO: tuple[Callable[..., PyTree], ...] = (
    lambda function, h, *rest: function(jnp.zeros_like(h), *rest),
    lambda function, key, h, *rest: function(key, jnp.zeros_like(h), *rest),
)


def steps_until(sim: Simulator, weight: float) -> int:
    """After these, an endless problem's remaining rewards have this share of the weight."""
    return math.ceil(math.log(weight) / math.log(sim.discount))


def _as_range(value: object) -> tuple[ArrayLike, ArrayLike]:
    bounds = as_numbers("value_range", value)
    if bounds.shape != (2,) or not (is_traced(bounds) or bounds[0] <= bounds[1]):
        raise ValueError(f"value_range must be (low, high) with low <= high, got {value!r}")
    return bounds[0], bounds[1]


def check_limited(actions: ActionSet, limits: object) -> None:
    if limits is not None and not isinstance(actions, Box | Integers):
        raise ValueError("limits bounds a Box or Integers. For Finite actions, give allowed.")


def check_simulator(sim: object, name: str = "sim") -> None:
    if not isinstance(sim, Simulator):
        raise TypeError(f"{name} must be a Simulator, got {type(sim).__name__}")


def check_finite_and_unmasked(sim: Simulator, caller: str) -> None:
    if sim.horizon is None:
        raise ValueError(f"{caller} needs a horizon. rr.solve takes endless problems.")
    if sim.allowed is not None:
        raise ValueError(f"{caller} needs every action to be allowed. rr.solve takes allowed.")
    if sim.limits is not None:
        raise ValueError(f"{caller} needs the same actions in every state. rr.solve takes limits.")
    if isinstance(sim.actions, Integers):
        raise ValueError(f"{caller} takes no Integers. Give rr.Finite(actions.rows()).")


def check_features(sim: Simulator, caller: str) -> None:
    check_finite_and_unmasked(sim, caller)
    if sim.features is None:
        raise ValueError(
            f"{caller} needs the simulator's features, the input of its Q-function. "
            "rr.solve needs none."
        )


def as_policy(policy: object) -> Policy:
    if not callable(policy):
        raise TypeError(
            "policy must be a function (h, state) -> action, such as plan.policy; "
            f"got {type(policy).__name__}"
        )
    return as_pytree(policy)


def outline(sim: Simulator) -> Simulator:
    """It has none of the user's code, so a program that takes it serves every such simulator."""
    return replace(sim, **dict.fromkeys(("step", "reset", *_OPTIONAL_FUNCTIONS)))


def count_threads(sim: Simulator) -> int:
    """One for the adapters, which set a budget: their steps on the host take turns anyway."""
    return 1 if sim.default_budget else host_threads()


def is_terminal(sim: Simulator, h: jax.Array, state: State) -> jax.Array:
    return jnp.asarray(False if sim.terminal is None else sim.terminal(h, state), bool)


def allowed_rows(sim: Simulator, h: jax.Array, state: State) -> jax.Array:
    """(A,) of bool, for `Finite` actions."""
    assert isinstance(sim.actions, Finite)
    if sim.allowed is None:
        return jnp.ones(len(sim.actions.array), bool)
    return jnp.asarray(sim.allowed(h, state), bool)


def nothing_allowed(where: str, holder: Any = None) -> ValueError:
    """`holder` is the simulator or a policy's reader, which shows whether limits are the cause."""
    if holder and (holder.limits or isinstance(holder.allowed, Within)):
        return ValueError(
            f"limits are empty or NaN {where}. low must not exceed high, and both must lie within "
            "actions. Mend them, or mark such states terminal."
        )
    return ValueError(
        f"allowed permits no action {where}. Allow one, or mark such states terminal."
    )


def not_finite(where: str) -> ValueError:
    return ValueError(
        f"a reward from step, a state or its observation is NaN or infinite {where}. "
        "solve tries every action in every state that it can reach: rule the action out with "
        "allowed or limits, clip the state, mark such states terminal, or give a finite penalty."
    )


class Signature(NamedTuple):
    """Shape structs of a state and an action, and the float type that labels are good to."""

    state: State
    action: jax.ShapeDtypeStruct
    dtype: np.dtype

    @property
    def bytes(self) -> int:
        """Of one state and one action."""
        return sum(it.size * it.dtype.itemsize for it in jax.tree.leaves((self.state, self.action)))


def find_signature(sim: Simulator, dtype: DTypeLike) -> Signature:
    """Raises an error that names the function, if one returns the wrong thing."""
    check_simulator(sim)
    key = jax.eval_shape(jax.random.key, 0)
    action = jax.eval_shape(lambda key: sim.actions.sample(key, dtype), key)
    state = result_of("reset", sim.reset, key)
    point = jax.ShapeDtypeStruct((sim.dim or 0,), dtype)
    for name, arguments in (("locate", (LEVEL, point)), ("probe", (key, LEVEL))):
        if (function := getattr(sim, name)) is not None:
            found, chosen = as_pair(name, "(state, action)", result_of(name, function, *arguments))
            state = _common_state(name, state, found)
            expect_shape(name, "an action", chosen, action.shape)
    rewards = []

    def step(state: State) -> State:
        result = result_of("step", sim.step, key, LEVEL, state, action)
        reward, following = as_pair("step", "(reward, next_state)", result)
        expect_shape("step", "a reward", reward, ())
        rewards.append(reward)
        return following

    state = settled_state(state, step)
    dtypes = [dtype, rewards[-1].dtype]
    if sim.features is not None:
        features = result_of("features", sim.features, LEVEL, state, action)
        expect_shape("features", "a vector", features, (sim.dim,))
        dtypes.append(features.dtype)
    if sim.terminal is not None:
        expect_shape("terminal", "a bool", result_of("terminal", sim.terminal, LEVEL, state), ())
    if isinstance(sim.actions, Finite) and sim.allowed is not None:
        mask = result_of("allowed", partial(allowed_rows, sim), LEVEL, state)
        expect_shape("allowed", "a mask", mask, (len(sim.actions.array),))
    if sim.limits is not None:
        _check_limits(sim, state, action.shape)
    return Signature(state, action, working_dtype(*dtypes))


def settled_state(state: State, step: Callable[[State], State]) -> State:
    """Widen the types of a state's shape structs, until they hold all that `step` makes of them.

    A float that enters a pipeline of integers moves one place a step.
    """
    while True:
        wider = _common_state("step", state, step(state))
        if jax.tree.leaves(wider) == jax.tree.leaves(state):
            return wider
        state = wider


def _check_limits(sim: Simulator, state: State, shape: tuple[int, ...]) -> None:
    def shapes(h: jax.Array, state: State) -> PyTree:
        assert sim.limits is not None
        ends = sim.limits(h, state)
        return [jnp.asarray(it) for it in (ends if isinstance(ends, tuple | list) else [ends])]

    found = [it.shape for it in result_of("limits", shapes, LEVEL, state)]
    if len(found) != 2 or not set(found) <= {(), (1,), shape}:
        start = sim.reset(jax.random.key(0))
        shown = leaf_shapes(state) if is_traced(start) else jax.tree.map(str, start)
        raise ValueError(
            f"limits must return (low, high), each a number or of shape {shape}, got shapes "
            f"{found} at level 0, in the state {shown!s:.300}"
        )


def as_level(h: object, horizon: int | None) -> jax.Array:
    if not isinstance(h, int | np.integer | np.ndarray | jax.Array) or (
        np.ndim(h) != 0 or not jnp.issubdtype(jnp.result_type(h), jnp.integer)
    ):
        raise TypeError(f"h must be one integer level, got {h!r}")
    if horizon is None:
        return jnp.zeros_like(h, jnp.int32)
    if not is_traced(h) and not 0 <= int(h) < horizon:
        raise ValueError(f"h must be a level from 0 to {horizon - 1}, got {h}")
    return jnp.asarray(h, jnp.int32)


def conform(name: str, value: object, like: PyTree) -> PyTree:
    """`value` as arrays of the shapes in `like`. Its types too, unless that would lose digits."""
    structs = jax.tree.leaves(like)
    structure: Any = jax.tree.structure(like)
    try:
        leaves = [jnp.asarray(leaf) for leaf in structure.flatten_up_to(value)]
    except (TypeError, ValueError):
        leaves = []
    if [leaf.shape for leaf in leaves] != [struct.shape for struct in structs]:
        raise ValueError(f"{name} must have shape {leaf_shapes(like)}, got {leaf_shapes(value)}")
    return structure.unflatten(map(_cast, leaves, structs))


def _cast(leaf: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return leaf if is_key or (is_float(leaf) and not is_float(like)) else leaf.astype(like.dtype)


def result_of(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    with explained(name):
        return jax.eval_shape(lambda *values: function(*values), *arguments)


def expect_shape(name: str, what: str, value: object, shape: tuple[int, ...]) -> None:
    if getattr(value, "shape", None) != shape:
        raise ValueError(f"{name} must return {what} of shape {shape}, got {leaf_shapes(value)}")


def _common_state(name: str, known: State, found: State) -> State:
    if not same_shapes(known, found):
        raise ValueError(
            f"{name} must return a state shaped like reset's, {leaf_shapes(known)}, "
            f"got {leaf_shapes(found)}"
        )
    return jax.tree.map(
        lambda a, b: jax.ShapeDtypeStruct(a.shape, common_dtype(a, b)), known, found
    )
