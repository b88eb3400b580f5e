"""The policy of a table. At a state that is not listed, it acts as at a near one that is."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import pytree, replace, static
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.simulator import State, as_level
from jaxrl_recover.solving.policy import LearnedPolicy, Reader
from jaxrl_recover.storage.files import CODECS, Codec, Fields, plain_fields


@pytree
class TablePolicy(LearnedPolicy):
    """It lists S states, with A actions. Tables have an axis L for the level, which may be 1.

    An action's score is its entry in `scores`, plus the weighted values of its `successors` on
    the next level. Those are listed (K > 0) only where Q itself would take more memory.

    Attributes:
        levels: The horizon, or None.
        keys: (m, n). The observations of the states that are not terminal, as columns in
            lexicographic order. If states are listed by level, the last row is the level.
        rows: (n,). The number of the state in each column.
        state_values: (L, S).
        scores: (L, S, A). They are -inf where an action is not allowed.
        successors: (S, A, K).
        weights: (K,). The chances of the scenarios, times the discount.
    """

    reader: Reader
    choices: Finite
    levels: int | None = static()
    keys: jax.Array
    rows: jax.Array
    state_values: jax.Array
    scores: jax.Array
    successors: jax.Array
    weights: jax.Array

    @property
    def horizon(self) -> int | None:
        return self.levels

    @property
    def action_set(self) -> Finite:
        return self.choices

    def actions(self, h: jax.Array, states: State) -> jax.Array:
        return self.choices.array[self._look_up(h, states)[1].argmax(axis=1)]

    def values(self, h: jax.Array, states: State) -> jax.Array:
        return self._look_up(h, states)[0]

    def q_values(self, h: jax.Array, states: State, action: jax.Array) -> jax.Array:
        values, scores = self._look_up(h, states)
        return values + (scores[:, self.choices.nearest(action)] - scores.max(axis=1))

    def _look_up(self, h: jax.Array, states: State) -> tuple[jax.Array, jax.Array]:
        """Return the values (n,) and the scores (n, A)."""
        h = as_level(h, self.horizon)
        seen = self.reader.observations(h, states)
        if len(self.keys) > seen.shape[1]:
            seen = jnp.column_stack([seen, jnp.full(len(seen), h, seen.dtype)])
        rows = self.rows[jax.vmap(nearest_column, (None, 0))(self.keys, seen)]
        last = len(self.state_values) - 1
        scores = self.scores[jnp.minimum(h, len(self.scores) - 1), rows]
        if len(self.weights):
            later = self.state_values[jnp.minimum(h + 1, last), self.successors[rows]]
            scores += jnp.where(h < last, jnp.sum(later * self.weights, axis=-1), 0)
        if self.reader.allowed is not None:
            # At a state that is not listed, an action may be allowed that is not at the near one.
            known = jnp.isfinite(scores)
            worst = jnp.min(scores, axis=1, keepdims=True, where=known, initial=jnp.inf)
            scores = jnp.where(known, scores, jnp.nextafter(worst, -jnp.inf) - 1e-30)
            scores = jnp.where(jnp.transpose(self.reader.masks(h, states)), scores, -jnp.inf)
        return self.state_values[jnp.minimum(h, last), rows].astype(self.reader.dtype), scores


def nearest_column(keys: jax.Array, target: jax.Array) -> jax.Array:
    """Return the number of the column of `keys` (m, n) that equals `target` (m,), if there is one.

    Entry by entry, it keeps the columns that come nearest, so it finds a near one otherwise.
    """

    def narrow(ends: tuple[jax.Array, jax.Array], entry: jax.Array) -> tuple[Any, None]:
        low, high = ends

        def first_from(value: jax.Array, strictly: jax.Array | bool) -> jax.Array:
            def halve(span: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                middle = (span[0] + span[1]) // 2
                key = keys[entry, middle]
                below = (key < value) | (strictly & (key == value))
                return jnp.where(below, middle + 1, span[0]), jnp.where(below, span[1], middle)

            return jax.lax.while_loop(lambda span: span[0] < span[1], halve, ends)[0]

        at = first_from(target[entry], False)
        before, after = (
            keys[entry, jnp.maximum(at - 1, low)],
            keys[entry, jnp.minimum(at, high - 1)],
        )
        upper = (at == low) | ((at < high) & (after - target[entry] <= target[entry] - before))
        other = first_from(jnp.where(upper, after, before), upper)
        return (jnp.minimum(at, other), jnp.maximum(at, other)), None

    ends = jnp.int32(0), jnp.int32(keys.shape[1])
    return jax.lax.scan(narrow, ends, jnp.arange(len(keys), dtype=jnp.int32))[0][0]


def _to_fields(policy: TablePolicy) -> Fields:
    fields = plain_fields(policy)
    return {"actions": fields.pop("choices").array, "horizon": fields.pop("levels"), **fields}


def _from_fields(fields: Fields, given: object) -> TablePolicy:
    choices, levels = (
        replace(Finite(jnp.zeros(1)), array=fields.pop("actions")),
        fields.pop("horizon"),
    )
    return TablePolicy(choices=choices, levels=levels, **fields)


CODECS["rr.TablePolicy"] = Codec(TablePolicy, _to_fields, _from_fields)
