"""Gymnasium's toy text, whose steps are drawn in compiled code from the environment's own table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import pytree
from jaxrl_recover.envs.adapters.gym_driver import Transition

TOY_TEXT = "TaxiEnv", "FrozenLakeEnv", "CliffWalkingEnv"


@pytree
class TransitionTable:
    """An environment's `P`, with up to K outcomes of each of S states and A actions."""

    start: Float[Array, " S"]  # Cumulative chances.
    chances: Float[Array, "S A K"]  # Cumulative too.
    following: Int[Array, "S A K"]
    rewards: Float[Array, "S A K"]
    ended: Bool[Array, "S A K"]

    @classmethod
    def of(cls, env: Any, seen: list[Transition], dtype: DTypeLike) -> "TransitionTable":
        """Return an unwrapped environment's table, which must explain the steps `seen`."""
        for _, state, action, _, found, _ in seen:
            outcome = int(found.state[0]), found.reward, found.terminated
            if outcome not in [tuple(entry[1:]) for entry in env.P[int(state[0])][int(action)]]:
                raise ValueError(
                    f"restore=True draws steps from env's table P, which lacks the outcome "
                    f"{outcome} of action {action} in state {state[0]:.0f}. "
                    "Give get_state and set_state."
                )
        most = max(len(entry) for row in env.P.values() for entry in row.values())
        table = np.zeros((len(env.P), int(env.action_space.n), most, 4))
        for state, action in np.ndindex(table.shape[:2]):
            table[state, action, : len(env.P[state][action])] = env.P[state][action]
        chances, following, rewards, ended = np.moveaxis(table, -1, 0)
        return cls(
            start=jnp.asarray(_cumulative(env.initial_state_distrib), dtype),
            chances=jnp.asarray(_cumulative(chances), dtype),
            following=jnp.asarray(following.astype(np.int32)),
            rewards=jnp.asarray(rewards, dtype),
            ended=jnp.asarray(ended.astype(bool)),
        )

    @property
    def random(self) -> bool:
        return self.chances.shape[-1] > 1

    def first(self, key: jax.Array) -> Int[Array, ""]:
        """Draw a start state's number."""
        return _draw(key, self.start)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array
    ) -> tuple[Float[Array, ""], Int[Array, ""], Bool[Array, ""]]:
        """Draw the reward, the next state's number, and whether the episode has terminated."""
        pair = state.astype(jnp.int32), jnp.asarray(action, jnp.int32)
        at = *pair, _draw(key, self.chances[pair]) if self.random else 0
        return self.rewards[at], self.following[at], self.ended[at]


def _cumulative(chances: Float[np.ndarray, "*batch K"]) -> Float[np.ndarray, "*batch K"]:
    """Return cumulative chances that end at exactly 1, so that no impossible outcome is drawn."""
    sums = np.cumsum(chances, axis=-1)
    return sums / sums[..., -1:]


def _draw(key: jax.Array, cumulative: Float[Array, " K"]) -> Int[Array, ""]:
    return jnp.sum(jax.random.uniform(key, (), cumulative.dtype) >= cumulative, dtype=jnp.int32)
