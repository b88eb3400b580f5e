"""The policy of a table. At a state that is not listed, it acts as at a near one that is."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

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
        rows: The number of the state with each key.
        greedy: The number of the best action.
        scores: They are -inf where an action is not allowed.
        weights: The chances of the scenarios, times the discount.
        reached: How many of the first states have a true value on each level. If the horizon
            cut the table off, those are the states that can occur by then. None is all.
    """

    reader: Reader
    choices: Finite
    levels: int | None = static()
    lookup: Lookup
    rows: Int[Array, " n"]
    greedy: Shaped[Array, "L S"]
    state_values: Float[Array, "L S"]
    scores: Float[Array, "#L S A"]
    successors: Int[Array, "S A K"]
    weights: Float[Array, " K"]
    reached: Int[Array, " L"] | None = None

    @property
    def horizon(self) -> int | None:
        return self.levels

    @property
    def action_set(self) -> Finite:
        return self.choices

    def actions(self, h: jax.Array, states: State) -> Shaped[Array, "n ..."]:
        h, rows = self._locate(h, states)
        if self.reader.allowed is None:
            return self.choices.array[self.greedy[jnp.minimum(h, len(self.greedy) - 1), rows]]
        return self.choices.array[self._scores(h, states, rows).argmax(axis=1)]

    def values(self, h: jax.Array, states: State) -> Float[Array, " n"]:
        h, rows = self._locate(h, states)
        values = self.state_values[jnp.minimum(h, len(self.state_values) - 1), rows]
        return values.astype(self.reader.dtype)

    def q_values(self, h: jax.Array, states: State, action: jax.Array) -> Float[Array, " n"]:
        h, rows = self._locate(h, states)
        scores = self._scores(h, states, rows)
        advantages = scores[:, self.choices.nearest(action)] - scores.max(axis=1)
        return self.values(h, states) + advantages.astype(self.reader.dtype)

    def listed(
        self, h: int
    ) -> tuple[Float[np.ndarray, "n m"], Shaped[np.ndarray, "n ..."], Float[np.ndarray, " n"]]:
        """Return the observation of each live state on level h, its action and value."""
        keys, rows = np.asarray(self.lookup.keys).T, np.asarray(self.rows)
        distinct = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
        keys, rows = keys[distinct], rows[distinct]
        if keys.shape[1] > self.reader.entries:
            keys, rows = keys[keys[:, -1] == h, :-1], rows[keys[:, -1] == h]
        last = len(self.greedy) - 1
        if self.reached is not None:
            keys, rows = (it[rows < int(self.reached[min(h, last)])] for it in (keys, rows))
        best, values = (
            np.asarray(it)[min(h, last), rows] for it in (self.greedy, self.state_values)
        )
        if self.reader.allowed is not None:  # It breaks ties as `actions` does.
            best = np.asarray(self._listed_scores(jnp.int32(h), rows)).argmax(axis=1)
        return keys, np.asarray(self.choices.array)[best], values

    def _locate(self, h: jax.Array, states: State) -> tuple[jax.Array, jax.Array]:
        """Return the level, and the number of each state."""
        h = as_level(h, self.horizon)
        seen = self.reader.observations(h, states)
        if len(self.lookup.keys) > seen.shape[1]:
            seen = jnp.column_stack([seen, jnp.full(len(seen), h, seen.dtype)])
        return h, self.rows[self.lookup.find(seen.T, self.reader.ended(h, states))]

    def _listed_scores(
        self, h: jax.Array, rows: Int[Array | np.ndarray, " n"]
    ) -> Float[Array, "n A"]:
        """Return the scores of the listed states with these numbers."""
        last = len(self.state_values) - 1
        scores = self.scores[jnp.minimum(h, len(self.scores) - 1), rows]
        if len(self.weights):
            later = self.state_values[jnp.minimum(h + 1, last), self.successors[rows]]
            scores += jnp.where(h < last, jnp.sum(later * self.weights, axis=-1), 0)
        return scores

    def _scores(self, h: jax.Array, states: State, rows: Int[Array, " n"]) -> Float[Array, "n A"]:
        """Return the scores of states that act as those in `rows`, under their own masks."""
        scores = self._listed_scores(h, rows)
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
