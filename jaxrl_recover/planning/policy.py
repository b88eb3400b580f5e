"""The policy that is greedy for one recovered Q-function a level."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.host_errors import raises_host_errors
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.argmax import best_action
from jaxrl_recover.planning.signature import as_level, conform, find_signature
from jaxrl_recover.planning.simulator import Simulator, State, is_terminal
from jaxrl_recover.recovery.family import Family, Maximum
from jaxrl_recover.tracing import compiled, pytree, static


class Families(tuple[Family, ...]):
    """Compares types too: as tuples, two kinds of named tuple with equal fields are equal."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Families) and [*map(_typed, self)] == [*map(_typed, other)]

    __hash__ = tuple.__hash__


def _typed(family: Family) -> tuple[type, Family]:
    return type(family), family


def schedule_families(by_level: Sequence[Family]) -> tuple[Families, tuple[int, ...]]:
    """The distinct families, and each level's index into them."""
    distinct = list(dict.fromkeys(map(_typed, by_level)))
    schedule = tuple(distinct.index(_typed(family)) for family in by_level)
    return Families(family for _, family in distinct), schedule


def stack_by_family(by_level: Sequence[Any], schedule: tuple[int, ...]) -> tuple[Any, ...]:
    """For each family, a stack of H. Levels of another family repeat its first entry."""

    def stack(index: int) -> Any:
        levels = [h if it == index else schedule.index(index) for h, it in enumerate(schedule)]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(by_level[h] for h in levels))

    return tuple(map(stack, range(max(schedule) + 1)))


@pytree
class GreedyPolicy:
    """(h, state) -> the action that maximises the estimated Q. `h` may be traced.

    Level h uses `families[schedule[h]]`. Each distinct family has a stack of H models, so
    compile time grows with the number of families and not with the horizon.
    """

    sim: Simulator
    models: tuple[Any, ...]
    key: jax.Array  # Fixes the starts of any ascent, so that the policy is deterministic.
    families: Families = static()
    schedule: tuple[int, ...] = static()
    dtype: Any = static()

    @raises_host_errors
    def __call__(self, h: Any, state: State) -> jax.Array:
        return _act(self, self._level(h), state)

    @raises_host_errors
    def q(self, h: Any, state: State, action: Any) -> jax.Array:
        """The estimated Q at one level, state and action."""
        return _q(self, self._level(h), state, action)

    def model(self, index: int, h: jax.Array) -> Any:
        return take(self.models[index], h)

    def for_level(self, h: jax.Array, function: Callable[[int], Any]) -> Any:
        """`function(index)`, with the index in `families` of level h's family."""
        if len(self.families) == 1:
            return function(0)
        branches = [partial(function, index) for index in range(len(self.families))]
        return jax.lax.switch(jnp.asarray(self.schedule)[h], branches)

    def maximize(self, h: jax.Array, state: State) -> Maximum:
        key = jax.random.wrap_key_data(self.key, impl="threefry2x32")

        def under(index: int) -> Maximum:
            model = self.model(index, h)
            return best_action(key, self.sim, self.families[index], self.dtype, model, h, state)

        return self.for_level(h, under)

    def predict(self, h: jax.Array, state: State, action: jax.Array) -> jax.Array:
        x = self.sim.features(h, state, action).astype(self.dtype)
        value = self.for_level(h, lambda index: self.model(index, h)(x))
        return jnp.where(is_terminal(self.sim, h, state), 0, value)

    def _level(self, h: Any) -> jax.Array:
        if self.key.ndim > 1:
            raise ValueError("this is a batch of policies: call it under jax.vmap")
        return as_level(h, self.sim.horizon)


@compiled()
def _act(policy: GreedyPolicy, h: jax.Array, state: State) -> jax.Array:
    signature = find_signature(policy.sim, policy.dtype)
    return policy.maximize(h, conform("state", state, signature.state)).action


@compiled()
def _q(policy: GreedyPolicy, h: jax.Array, state: State, action: Any) -> jax.Array:
    signature = find_signature(policy.sim, policy.dtype)
    state = conform("state", state, signature.state)
    return policy.predict(h, state, conform("action", action, signature.action))
