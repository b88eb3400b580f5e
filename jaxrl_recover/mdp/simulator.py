"""The description of a problem, and the shapes and types that it works in."""

import abc
import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Real, Shaped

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
from jaxrl_recover.numerics.arrays import is_float, is_key, leaf_shapes, same_shapes

_OPTIONAL_FUNCTIONS = ("features", "locate", "probe", "terminal", "observe", "allowed", "limits")

LEVEL = jax.ShapeDtypeStruct((), jnp.int32)

State: TypeAlias = PyTree
"""Any pytree of arrays, with the same shapes at every level."""

Level: TypeAlias = Int[Array, ""]
Action: TypeAlias = Shaped[Array, "*action"]

Features = Callable[[Level, State, Action], Float[Array, " d"]]
"""(h, state, action) -> the input of the Q-function"""
Step = Callable[[PRNGKeyArray, Level, State, Action], tuple[Float[Array, ""], State]]
"""(key, h, state, action) -> (reward, next state)"""
Reset = Callable[[PRNGKeyArray], State]
"""key -> a start state"""
Locate = Callable[[Level, Float[Array, " d"]], tuple[State, Action]]
"""(h, x) -> a (state, action) whose features are x"""
Probe = Callable[[PRNGKeyArray, Level], tuple[State, Action]]
"""(key, h) -> a random (state, action)"""
Terminal = Callable[[Level, State], Bool[Array, ""]]
"""(h, state) -> whether the episode has ended"""
Observe = Callable[[Level, State], Real[Array, " m"]]
"""(h, state) -> what a network sees"""
Allowed = Callable[[Level, State], Bool[Array, " actions"]]
"""(h, state) -> which rows of the `Finite` actions may be taken"""
Policy = Callable[[Level, State], Action]
"""(h, state) -> action"""


@pytree
class Simulator:
    """A problem with levels h = 0, ..., horizon - 1, written for one state in JAX.

    `h` arrives as a traced integer. Each call of `solve`, `plan` or `evaluate` sees what the
    functions read at that time. A function may be a `jax.tree_util.Partial`: its arrays are then
    leaves, and other values of them need no recompilation.

    Fields are given by keyword. `solve` and `evaluate` need only `horizon`, `actions`, `step` and
    `reset`. `plan` and `plan_online` need `features` too.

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

    _: dataclasses.KW_ONLY
    # Code that reads these first checks that they were given, so their types leave out None.
    horizon: int = static(default=None)
    dim: int = static(default=None)
    actions: ActionSet
    features: Features = None  # type: ignore[assignment]
    step: Step
    reset: Reset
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
    def actions(self, h: Int[Array, ""], states: State) -> Shaped[Array, " n *action"]:
        """Return the action at each of n states."""


@pytree
class Shown:
    """An `observe` that gives what an outside environment shows, so a policy can do without it."""

    observe: Observe

    def __call__(self, h: jax.Array, state: State) -> jax.Array:
        return self.observe(h, state)


def as_discount(value: object) -> float:
    """Return a user's discount as a Python float in (0, 1]."""
    if is_traced(value):
        raise TypeError("discount must be known: it cannot be traced by jit or vmap")
    discount = as_numbers("discount", [value] if isinstance(value, np.generic) else value)
    if discount.size != 1 or not 0 < discount.item() <= 1:
        raise ValueError(f"discount must be one number in (0, 1], got {value!r}")
    return float(np.asarray(value).item())


def with_horizon(sim: Simulator, horizon: int) -> Simulator:
    """Return the problem that consists of the first steps of an endless one."""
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
    """Return the steps after which an endless problem has this share of its weight left."""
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
    """Refuse a problem that is endless, or whose actions are masked, limited or `Integers`."""
    if sim.horizon is None:
        raise ValueError(f"{caller} needs a horizon. rr.solve takes endless problems.")
    if sim.allowed is not None:
        raise ValueError(f"{caller} needs every action to be allowed. rr.solve takes allowed.")
    if sim.limits is not None:
        raise ValueError(f"{caller} needs the same actions in every state. rr.solve takes limits.")
    if isinstance(sim.actions, Integers):
        raise ValueError(f"{caller} takes no Integers. Give rr.Finite(actions.rows()).")


def check_features(sim: Simulator, caller: str) -> None:
    """Refuse a problem that the planners cannot take."""
    check_finite_and_unmasked(sim, caller)
    if sim.features is None:
        raise ValueError(
            f"{caller} needs the simulator's features, the input of its Q-function. "
            "rr.solve needs none."
        )


def as_policy(policy: object) -> Policy:
    """Return a user's policy in a form that compiled code can take as an argument."""
    if not callable(policy):
        raise TypeError(
            "policy must be a function (h, state) -> action, such as plan.policy; "
            f"got {type(policy).__name__}"
        )
    return as_pytree(policy)


def without_functions(sim: Simulator) -> Simulator:
    """Return the simulator without its functions, so that one program serves all like it."""
    return replace(sim, **dict.fromkeys(("step", "reset", *_OPTIONAL_FUNCTIONS)))


def count_threads(sim: Simulator) -> int:
    """Return how many threads may step it. An adapter, which sets a budget, gets only one."""
    return 1 if sim.default_budget else host_threads()


def is_terminal(sim: Simulator, h: Int[Array, ""], state: State) -> Bool[Array, ""]:
    """Return whether one state is terminal."""
    return jnp.asarray(False if sim.terminal is None else sim.terminal(h, state), bool)


def allowed_rows(sim: Simulator, h: Int[Array, ""], state: State) -> Bool[Array, "..."]:
    """Return the mask of the `Finite` actions that are allowed in one state."""
    assert isinstance(sim.actions, Finite)
    if sim.allowed is None:
        return jnp.ones(len(sim.actions.array), bool)
    return jnp.asarray(sim.allowed(h, state), bool)


def nothing_allowed(where: str, holder: Any = None) -> ValueError:
    """Return the error for a state with no action. `holder` has the `allowed` or the `limits`."""
    if holder and (holder.limits or isinstance(holder.allowed, Within)):
        return ValueError(
            f"limits are empty or NaN {where}. low must not exceed high, and both must lie within "
            "actions. Mend them, or mark such states terminal."
        )
    return ValueError(
        f"allowed permits no action {where}. Allow one, or mark such states terminal."
    )


def not_finite(where: str) -> ValueError:
    """Return the error for a reward, a state or an observation that is not finite."""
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
        """Return the size of one state and one action."""
        return sum(
            like.size * like.dtype.itemsize for like in jax.tree.leaves((self.state, self.action))
        )


def find_signature(sim: Simulator, dtype: DTypeLike) -> Signature:
    """Return the simulator's shapes and types, or raise an error that names the faulty function."""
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
        return [jnp.asarray(end) for end in (ends if isinstance(ends, tuple | list) else [ends])]

    found = [end.shape for end in result_of("limits", shapes, LEVEL, state)]
    if len(found) != 2 or not set(found) <= {(), (1,), shape}:
        start = sim.reset(jax.random.key(0))
        shown = leaf_shapes(state) if is_traced(start) else jax.tree.map(str, start)
        raise ValueError(
            f"limits must return (low, high), each a number or of shape {shape}, got shapes "
            f"{found} at level 0, in the state {shown!s:.300}"
        )


def as_level(h: object, horizon: int | None) -> Int[Array, ""]:
    """Return a user's level as an int32, which is 0 for an endless problem."""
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
    """Return `value` as arrays with the shapes of `like`, and its types unless digits are lost."""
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
    would_round = is_float(leaf) and not is_float(like)
    return leaf if is_key(leaf) or would_round else leaf.astype(like.dtype)


def result_of(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Return the shape structs of what the user's function `name` returns."""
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
