"""The policy that is greedy for one recovered Q-function a level, and its argmax."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Real, Shaped, UInt32

from jaxrl_recover._jax import compiled, pytree, raises_host_errors, replace, static
from jaxrl_recover.actions import ActionSet, Box, Finite, Unbounded
from jaxrl_recover.inputs import check_aligned
from jaxrl_recover.mdp.answers import answer
from jaxrl_recover.mdp.backward import for_level
from jaxrl_recover.mdp.faults import Faults, is_broken, is_outside, is_past
from jaxrl_recover.mdp.layout import Layout
from jaxrl_recover.mdp.reading import read
from jaxrl_recover.mdp.rollouts import largest_chunk
from jaxrl_recover.mdp.simulator import (
    Features,
    Simulator,
    State,
    as_level,
    conform,
    find_signature,
    is_terminal,
    without_functions,
)
from jaxrl_recover.numerics.arrays import Tree, take
from jaxrl_recover.numerics.implicit import differentiable
from jaxrl_recover.numerics.maximize import climb_from
from jaxrl_recover.planning.argmax import follow_maximum
from jaxrl_recover.recovery.family import Family, Hooks, Maximum, Model

# An action that has climbed this far is taken to climb for ever. The keys are bytes of a float.
_ESCAPE_NORM = {4: 1e4, 8: 1e7}


class Families(tuple[Family, ...]):
    """A tuple of families that compares their types too, since named tuples compare only fields."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Families) and [*map(_typed, self)] == [*map(_typed, other)]

    __hash__ = tuple.__hash__


def _typed(family: Family) -> tuple[type, Family]:
    return type(family), family


def schedule_families(by_level: Sequence[Family]) -> tuple[Families, tuple[int, ...]]:
    """Return the distinct families, and each level's index into them."""
    distinct = list(dict.fromkeys(map(_typed, by_level)))
    schedule = tuple(distinct.index(_typed(family)) for family in by_level)
    return Families(family for _, family in distinct), schedule


def stack_by_family(by_level: Sequence[Tree], schedule: tuple[int, ...]) -> tuple[Tree, ...]:
    """Return a stack of H for each family, in which other families' levels repeat its first."""

    def stack(index: int) -> Tree:
        levels = [h if own == index else schedule.index(index) for h, own in enumerate(schedule)]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(by_level[h] for h in levels))

    return tuple(map(stack, range(max(schedule) + 1)))


@pytree
class GreedyPolicy:
    """A policy (h, state) -> the action that maximises the estimated Q. `h` may be traced.

    Level h uses `families[schedule[h]]`. Each distinct family has a stack of H models, so
    compile time grows with the number of families and not with the horizon.

    It takes one state, or a batch as an array, a pytree or a data frame, and so does `q`.
    A NaN state, a level outside the horizon, and for `q` an action outside the set raise
    `ValueError`. If traced, they give NaN, or for integer actions a value outside the set.
    """

    sim: Simulator
    models: tuple[Model, ...]
    key: UInt32[
        Array, "*batch 2"
    ]  # It fixes the starts of any ascent, so the policy is repeatable.
    families: Families = static()
    schedule: tuple[int, ...] = static()
    dtype: np.dtype = static()

    @raises_host_errors
    def __call__(self, h: Int[ArrayLike, ""], state: State) -> Shaped[Array, "..."]:
        level, states = self._level(h), read(_layouts(self.sim, self.dtype)[0], state)
        return answer(_act, self, level, states, chunk=largest_chunk(self.sim))

    @raises_host_errors
    def q(self, h: Int[ArrayLike, ""], state: State, action: ArrayLike) -> Float[Array, "*batch"]:
        """Return the estimated Q of a state and an action, or of batches."""
        check_aligned(state=state, action=action)
        level, given = self._level(h), map(read, _layouts(self.sim, self.dtype), (state, action))
        return answer(_q, self, level, *given)

    @property
    def action_set(self) -> ActionSet:
        return self.sim.actions

    def without_functions(self) -> "GreedyPolicy":
        """Return the policy without its simulator's code, for programs that simulators share."""
        return replace(self, sim=without_functions(self.sim))

    def model(self, index: int, h: Int[Array, ""]) -> Model:
        """Return level h's model from the stack of the family at `index`."""
        return take(self.models[index], h)

    def for_level(self, h: Int[Array, ""], function: Callable[[int], Tree]) -> Tree:
        """Return `function(index)`, with the index in `families` of level h's family."""
        return for_level(self.schedule, h, function)

    def by_level(self, by_family: Sequence[Array]) -> Shaped[Array, " horizon"]:
        """Return each level's entry from the array of its own family."""
        return jnp.stack(by_family)[jnp.asarray(self.schedule), jnp.arange(self.sim.horizon)]

    def maximize(self, h: Int[Array, ""], state: State) -> Maximum:
        """Return the greedy action at one state, and whether it is exact and bounded."""
        key = jax.random.wrap_key_data(self.key, impl="threefry2x32")
        sim, dtype = self.sim, self.dtype

        def under(index: int) -> Maximum:
            family, model = self.families[index], self.model(index, h)
            if isinstance(sim.actions, Finite):
                return best_action(key, sim, family, dtype, model, h, state)
            return differentiable(
                lambda key, sim, *at: best_action(key, sim, family, dtype, *at),
                partial(_follow, dtype),
                *(key, sim, model, h, state),
            )

        return self.for_level(h, under)

    def predict(
        self, h: Int[Array, ""], state: State, action: Shaped[Array, "*action"]
    ) -> Float[Array, ""]:
        """Return the estimated Q of one state and action, with no check of them."""
        x = self.sim.features(h, state, action).astype(self.dtype)
        value = self.for_level(h, lambda index: self.model(index, h)(x))
        return jnp.where(is_terminal(self.sim, h, state), 0, value)

    def _level(self, h: ArrayLike) -> Array:
        if self.key.ndim > 1:
            raise ValueError("this is a batch of policies: call it under jax.vmap")
        return as_level(h, self.sim.horizon)


def _follow(
    dtype: np.dtype,
    found: Maximum,
    _: Array,
    sim: Simulator,
    model: Model,
    h: Array,
    state: State,
) -> Maximum:
    """Return the maximum that was `found`, as a differentiable function of the other arguments."""
    features = Partial(_features, sim.features, np.zeros(0, dtype), h, state)
    return found._replace(action=follow_maximum(found.action, model, features, sim.actions))


def _features(features: Features, like: Array, *arguments: State) -> Array:
    return features(*arguments).astype(like.dtype)


def _faults(sim: Simulator, h: Array, state: State) -> Faults:
    return Faults(is_past(h, sim.horizon), is_broken(state))


@compiled("dtype", level=0)  # It is compiled so that a call does not trace the simulator again.
def _layouts(sim: Simulator, dtype: np.dtype) -> tuple[Layout, Layout]:
    signature = find_signature(sim, dtype)
    return Layout.of(signature.state), Layout.of(signature.action, "action")


@compiled()
def _act(policy: GreedyPolicy, h: Array, state: State) -> tuple[Array, Faults]:
    state = conform("state", state, find_signature(policy.sim, policy.dtype).state)
    faults = _faults(policy.sim, h, state)
    return faults.mark(policy.maximize(h, state).action, policy.sim.actions), faults


@compiled()
def _q(policy: GreedyPolicy, h: Array, state: State, action: ArrayLike) -> tuple[Array, Faults]:
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    state = conform("state", state, signature.state)
    value = policy.predict(h, state, conform("action", action, signature.action))
    # `locate` makes queries beyond the set, so Q is known there too.
    outside = is_outside(sim.actions if sim.locate is None else Unbounded(1), jnp.asarray(action))
    faults = _faults(sim, h, state)._replace(action=outside)
    return faults.mark(value), faults


class AffineFeatures(NamedTuple):
    """The expansion `offset + slope @ action` of the features, or of `matrix` times them."""

    offset: Float[Array, " k"]
    slope: Float[Array, "k m"]
    matrix: Float[Array, "k d"] | None = None

    def matches(self, action: Float[Array, " m"], features: Real[Array, " d"]) -> Bool[Array, ""]:
        """Return whether the action's true `features` are as predicted, up to round-off."""
        size = jnp.abs(self.offset) + jnp.abs(self.slope) @ jnp.abs(action)
        largest, features = jnp.max(size), features.astype(size.dtype)
        if self.matrix is not None:  # Its sums may cancel.
            largest += jnp.abs(self.matrix) @ jnp.abs(features)
            features = self.matrix @ features
        round_off = jnp.finfo(self.slope.dtype).eps * (1000 * size + 32 * largest)
        return jnp.all(jnp.abs(self.offset + self.slope @ action - features) <= round_off)


def affine_features(
    sim: Simulator,
    h: Int[Array, ""],
    state: State,
    dtype: DTypeLike,
    matrix: Float[Array, "k d"] | None = None,
) -> AffineFeatures:
    """Return the features' first-order expansion at a point inside a continuous action set."""

    def features(action: Array) -> Array:
        x = sim.features(h, state, action).astype(dtype)
        return x if matrix is None else matrix @ x

    actions = sim.actions
    assert not isinstance(actions, Finite)
    # The point is off the centre, where a norm in the user's features would have no derivative.
    if isinstance(actions, Box):
        inside = 0.4375 * actions.low + 0.5625 * actions.high
    else:
        inside = jnp.full(actions.dim, getattr(actions, "radius", 1), dtype) / (8 * actions.dim)
    inside = inside.astype(dtype)
    try:  # Backwards, the features that no action moves cost nothing.
        slope = (jax.jacfwd if matrix is None else jax.jacrev)(features)(inside)
    except ValueError:  # A loop of unknown length has only forward derivatives.
        slope = jax.jacfwd(features)(inside)
    return AffineFeatures(features(inside) - slope @ inside, slope, matrix)


def best_action(
    key: Array,
    sim: Simulator,
    family: Family,
    dtype: DTypeLike,
    model: Model,
    h: Int[Array, ""],
    state: State,
) -> Maximum:
    """Return the action that maximises the model: by listing, the family's method, or ascent."""

    def features(action: Array) -> Array:
        return sim.features(h, state, action).astype(dtype)

    def q(action: Array) -> Array:
        return model(features(action))

    if isinstance(sim.actions, Finite):
        values = jax.vmap(q)(sim.actions.array)
        best = jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))
        return Maximum(sim.actions.array[best], ~jnp.isnan(values).any(), jnp.bool_(True))
    if sim.affine and hasattr(family, "maximize"):
        matrix, inner = Hooks(family).core(model) or (None, model)
        expansion = affine_features(sim, h, state, dtype, matrix)
        actions = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), sim.actions)
        if (found := _maximize_affine(Families([family]), inner, expansion, actions)) is not None:
            # The claim was tested at random states only, so test it where it is relied on.
            holds = expansion.matches(found.action, sim.features(h, state, found.action))
            return Maximum(found.action, found.exact & holds, jnp.asarray(found.bounded))
    # A slope this far below what the features could carry is round-off in the model.
    first, second = (sim.actions.sample(part, dtype) for part in jax.random.split(key))
    sensitivity = jnp.linalg.norm(features(first) - features(second)) / jnp.linalg.norm(
        first - second
    )
    flat = (
        100 * jnp.finfo(dtype).eps * sensitivity * jnp.linalg.norm(jax.grad(model)(features(first)))
    )
    return ascend(key, q, sim.actions, dtype, flat=jnp.nan_to_num(flat))


@compiled("family")  # It sees no simulator, so all of a plan's programs share one trace.
def _maximize_affine(
    family: Families, model: Model, expansion: AffineFeatures, actions: ActionSet
) -> Maximum | None:
    return cast(Any, family[0]).maximize(model, expansion.offset, expansion.slope, actions)


def ascend(
    key: Array,
    objective: Callable[[Array], Array],
    actions: ActionSet,
    dtype: DTypeLike,
    flat: Float[Array, ""] | float = 0.0,
    restarts: int = 32,
) -> Maximum:
    """Return the best of several local maxima, which is never marked exact.

    Slopes up to `flat` count as 0.
    """
    starts = jax.vmap(lambda key: actions.sample(key, dtype))(jax.random.split(key, restarts))
    limit = jnp.inf
    if isinstance(actions, Unbounded):
        # A peak near the origin must not hide a rise further out. Beyond these starts, round-off
        # in a recovered model's top degree could pass for one.
        scales = jnp.geomspace(2, jnp.finfo(dtype).eps ** -0.25, restarts // 4, dtype=dtype)
        far = starts[: len(scales)] * scales[:, None]
        starts, limit = jnp.vstack([starts, far, -far]), _ESCAPE_NORM[starts.dtype.itemsize]
    action, escaped = climb_from(
        starts, objective, lambda a: actions.project(a).astype(dtype), flat=flat, limit=limit
    )
    return Maximum(action, jnp.bool_(False), ~escaped)
