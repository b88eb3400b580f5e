"""The policy that `solve` returns. It holds networks, and never calls the simulator's `step`."""

import contextlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrl_recover._jax import compiled, is_traced, pytree, raises_host_errors, replace, static
from jaxrl_recover.actions import Ball, Box, Finite
from jaxrl_recover.inputs import Numbers, as_function
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.numerics.projection import Layers
from jaxrl_recover.planning.simulator import (
    Allowed,
    Observe,
    Shown,
    Simulator,
    State,
    Terminal,
    as_level,
    conform,
    nothing_allowed,
)
from jaxrl_recover.solving.choices import Choices, best_of, mix_at
from jaxrl_recover.solving.values import Level, Regressor
from jaxrl_recover.solving.view import View, observation
from jaxrl_recover.storage.files import CODECS, Codec, Fields, register

_REACH = 3


@pytree
class Reader:
    """What a policy takes from a state. It holds all of the user's code that a policy needs."""

    observe: Observe | None
    terminal: Terminal | None
    allowed: Allowed | None
    # A state's shapes and structure. None if they were not saved.
    layout: tuple[tuple[jax.ShapeDtypeStruct, ...], PyTreeDef] | None = static()
    entries: int = static()  # Of an observation.
    dtype: np.dtype = static()

    def observations(self, h: jax.Array, states: State) -> jax.Array:
        """(n, entries)"""
        seen = jax.vmap(partial(observation, self.observe, h, dtype=self.dtype))(states)
        if seen.shape[1] != self.entries:
            raise ValueError(
                f"the policy sees {self.entries} number(s) of a state, got {seen.shape[1]}. If an "
                "adapter made its simulator, pass the observation, or load it with simulator=."
            )
        return seen

    def masks(self, h: jax.Array, states: State) -> jax.Array | bool:
        """(K, n)"""
        if (allowed := self.allowed) is None:
            return True
        return jax.vmap(lambda state: jnp.asarray(allowed(h, state), bool))(states).T

    def one(self, state: State) -> tuple["Reader", State]:
        """A user's state, or bare observation, as a batch of one with the reader that suits it."""
        bare = self.observe is not None and self.allowed is None and self._is_seen(state)
        if self.layout is None:
            bare &= isinstance(self.observe, Shown)
            state = jax.tree.map(jnp.asarray, state, is_leaf=lambda it: isinstance(it, list))
        else:
            try:
                like = jax.tree.unflatten(self.layout[1], self.layout[0])
                state, bare = conform("state", state, like), False
            except ValueError:
                if not bare:
                    raise
        if bare:
            return replace(self, observe=None, terminal=None), jnp.asarray(state)[None]
        return self, jax.tree.map(lambda leaf: leaf[None], state)

    def _is_seen(self, state: State) -> bool:
        with contextlib.suppress(TypeError, ValueError):
            return jnp.asarray(state).size == self.entries
        return False


@pytree
class NetworkPolicy:
    """(h, state) -> the allowed action of the highest estimated advantage. `h` may be traced."""

    reader: Reader
    view: View
    choices: Choices
    levels: Level  # Each array's first axis is the level.
    blend: jax.Array  # The share in a score of each span for which an action is held.
    discount: float = static()
    endless: bool = static()  # The first level serves all.

    @raises_host_errors
    def __call__(self, h: int | jax.Array, state: State) -> jax.Array:
        action, free = _act(self, as_level(h, self.horizon), state)
        if self.reader.allowed is not None and not is_traced(free) and not free:
            raise nothing_allowed(f"at level {h}, in the state {state!s:.300}")
        return action

    @raises_host_errors
    def q(self, h: int | jax.Array, state: State, action: Numbers) -> jax.Array:
        """The estimated Q at one level, state and action. It is -inf if that is not allowed."""
        return _q(self, as_level(h, self.horizon), state, action)

    @property
    def horizon(self) -> int | None:
        return None if self.endless else self.depth

    @property
    def depth(self) -> int:
        """The levels that it holds."""
        return len(self.levels.knee)

    def finished(self, sim: Simulator) -> "NetworkPolicy":
        """Without the levels that only led up to an endless problem's."""
        if not self.endless:
            return self
        functions = {name: getattr(sim, name) for name in ("observe", "terminal", "allowed")}
        levels = jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)[:1]), self.levels)
        return replace(self, levels=levels, reader=replace(self.reader, **functions))

    def inputs(self, h: jax.Array, states: State) -> jax.Array:
        """What the networks see of n states, (inputs, n)."""
        return self.view(self.reader.observations(h, states))

    def scores(self, h: jax.Array, x: jax.Array) -> jax.Array:
        """(K, n)"""
        heads = take(self.levels.scores, h)(x).reshape(len(self.blend), -1, x.shape[1])
        return jnp.sum(self.blend[:, None, None] * heads, axis=0)

    def actions(self, h: jax.Array, states: State) -> jax.Array:
        h = as_level(h, self.horizon)
        scores = self.scores(h, self.inputs(h, states))
        return best_of(self.choices, scores, self.reader.masks(h, states)).action

    def values(self, h: jax.Array, states: State) -> jax.Array:
        """For the bound, whose paths go further than any episode that was fitted on."""
        h = as_level(h, self.horizon)
        return take(self.levels, h).worth(self.inputs(h, states), _REACH)


def _has_ended(reader: Reader, h: jax.Array, states: State) -> jax.Array:
    ended = False if reader.terminal is None else reader.terminal(h, take(states, 0))
    return jnp.asarray(ended, bool)


@compiled()
def _act(policy: NetworkPolicy, h: jax.Array, state: State) -> tuple[jax.Array, jax.Array]:
    """And whether there was one to take, or no need of one."""
    reader, states = policy.reader.one(state)
    free = reader.allowed is None or jnp.any(reader.masks(h, states)) | _has_ended(
        reader, h, states
    )
    return replace(policy, reader=reader).actions(h, states)[0], jnp.asarray(free)


@compiled()
def _q(policy: NetworkPolicy, h: jax.Array, state: State, action: Numbers) -> jax.Array:
    (reader, states), choices = policy.reader.one(state), policy.choices
    level, x = take(policy.levels, h), policy.view(reader.observations(h, states))
    advantages, masks = level.advantages(policy.scores(h, x)), reader.masks(h, states)
    mix = mix_at(choices, conform("action", action, choices.tried[0]))
    lead = best_of(choices, advantages, masks).mix[:, 0] - mix
    value = level.worth(x)[0] - jnp.maximum(lead @ advantages[:, 0], 0).astype(x.dtype)
    if reader.allowed is not None:
        value = jnp.where(jnp.ravel(masks)[jnp.argmax(mix)], value, -jnp.inf)
    return jnp.where(_has_ended(reader, h, states), 0, value)


def _to_fields(reader: Reader) -> Fields:
    """Code is not saved, so the file names what must be given again."""
    needs = [
        name
        for name in ("observe", "allowed")
        if not isinstance(getattr(reader, name), Shown | None)
    ]
    return {"needs": needs, "entries": reader.entries, "dtype": reader.dtype.name}


def _from_fields(fields: Fields, given: Any) -> Reader:
    functions = {it: getattr(given, it, None) for it in ("observe", "terminal", "allowed")}
    if missing := [name for name in fields["needs"] if functions[name] is None]:
        raise ValueError(
            f"the file holds a policy whose simulator had its own {' and '.join(missing)}, which "
            f"is code and was not saved. Call load(path, {'=..., '.join(fields['needs'])}=...)."
        )
    functions = {name: it and as_function(name, it) for name, it in functions.items()}
    dtype = jax.dtypes.canonicalize_dtype(fields["dtype"])
    return Reader(**functions, layout=None, entries=fields["entries"], dtype=dtype)


CODECS["rr.Reader"] = Codec(Reader, _to_fields, _from_fields)
for _saved in (NetworkPolicy, View, Choices, Level, Regressor, Layers, Finite, Box, Ball):
    register(_saved, f"rr.{_saved.__name__}")
