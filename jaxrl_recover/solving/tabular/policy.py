"""The policy of a table. At a state that is not listed, it acts as at a near one that is."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import pytree, replace, static
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.simulator import State, as_level
from jaxrl_recover.solving.policy import LearnedPolicy, Reader
from jaxrl_recover.solving.tabular.lookup import Lookup
from jaxrl_recover.storage.files import CODECS, Codec, Fields, plain_fields


@pytree
class TablePolicy(LearnedPolicy):
    """It lists S states, with A actions. Tables have an axis L for the level, which may be 1.

    An action's score is its entry in `scores`, plus the weighted values of its `successors` on
    the next level. Those are listed (K > 0) only where Q itself would take more memory. A small
    table may end in repeats of its last state.

    Attributes:
        levels: The horizon, or None.
        lookup: Its keys are the observations of the n states that are not terminal. If states
            are listed by level, a key's last entry is the level.
        rows: (n,). The number of the state with each key.
        greedy: (L, S). The number of the best action.
        state_values: (L, S).
        scores: (L, S, A). They are -inf where an action is not allowed.
        successors: (S, A, K).
        weights: (K,). The chances of the scenarios, times the discount.
    """

    reader: Reader
    choices: Finite
    levels: int | None = static()
    lookup: Lookup
    rows: jax.Array
    greedy: jax.Array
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
        h, rows = self._locate(h, states)
        if self.reader.allowed is None:
            return self.choices.array[self.greedy[jnp.minimum(h, len(self.greedy) - 1), rows]]
        return self.choices.array[self._scores(h, states, rows).argmax(axis=1)]

    def values(self, h: jax.Array, states: State) -> jax.Array:
        h, rows = self._locate(h, states)
        values = self.state_values[jnp.minimum(h, len(self.state_values) - 1), rows]
        return values.astype(self.reader.dtype)

    def q_values(self, h: jax.Array, states: State, action: jax.Array) -> jax.Array:
        h, rows = self._locate(h, states)
        scores = self._scores(h, states, rows)
        return self.values(h, states) + (scores[:, self.choices.nearest(action)] - scores.max(1))

    def _locate(self, h: jax.Array, states: State) -> tuple[jax.Array, jax.Array]:
        """Return the level, and the number of each state."""
        h = as_level(h, self.horizon)
        seen = self.reader.observations(h, states)
        if len(self.lookup.keys) > seen.shape[1]:
            seen = jnp.column_stack([seen, jnp.full(len(seen), h, seen.dtype)])
        return h, self.rows[self.lookup.find(seen.T, self.reader.ended(h, states))]

    def _scores(self, h: jax.Array, states: State, rows: jax.Array) -> jax.Array:
        """(n, A)"""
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
        return scores


def _to_fields(policy: TablePolicy) -> Fields:
    fields = plain_fields(policy)
    named = {"actions": fields.pop("choices").array, "horizon": fields.pop("levels")}
    return {**named, "keys": fields.pop("lookup").keys, **fields}


def _from_fields(fields: Fields, given: object) -> TablePolicy:
    choices, levels = (
        replace(Finite(jnp.zeros(1)), array=fields.pop("actions")),
        fields.pop("horizon"),
    )
    lookup = Lookup.of(np.asarray(fields.pop("keys")))
    return TablePolicy(choices=choices, levels=levels, lookup=lookup, **fields)


CODECS["rr.TablePolicy"] = Codec(TablePolicy, _to_fields, _from_fields)
