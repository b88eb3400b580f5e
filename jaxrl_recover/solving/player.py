"""Playing episodes for `solve`, counting every step and refusing any that is not finite."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.signature import Signature
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.solving.choices import Choices
from jaxrl_recover.solving.labels import Cost
from jaxrl_recover.solving.policy import NetworkPolicy
from jaxrl_recover.solving.states import Trail, play
from jaxrl_recover.tracing import compiled


@dataclasses.dataclass
class Player:
    """Episodes run in batches of one size, so that they share one program."""

    sim: Simulator
    signature: Signature
    choices: Choices
    batch: int
    steps: int = 0

    def explore(
        self, key: jax.Array, policy: NetworkPolicy | None, batches: int, stray: float, refill: bool
    ) -> Trail:
        keys = jax.random.split(key, batches)
        return _side_by_side([self._play(it, policy, stray, refill) for it in keys])

    def returns(
        self, key: jax.Array, policy: NetworkPolicy, batches: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of whole episodes, and what the policy's own value expected of each."""
        keys = jax.random.split(key, batches)
        pairs = [_earned(policy, self._play(it, policy, 0.0, False)) for it in keys]
        earned, expected = np.concatenate(pairs, axis=1)
        return earned, expected

    def count(self, h: int, cost: Cost) -> None:
        self.steps += int(np.sum(np.asarray(cost.steps), dtype=np.int64))
        if not np.all(finite := np.asarray(cost.finite)):
            raise _not_finite(
                f"near level {h}, for the action {self.choices.tried[finite.argmin()]}"
            )

    def _play(
        self, key: jax.Array, policy: NetworkPolicy | None, stray: float, refill: bool
    ) -> Trail:
        trail = play(
            key, self.sim, self.choices, policy, stray, refill, self.batch, self.signature.dtype
        )
        self.steps += int(np.count_nonzero(trail.running))
        if not np.all(finite := np.asarray(trail.finite)):
            at = tuple(np.argwhere(~finite)[0].tolist())
            state, action = jax.tree.map(str, take((trail.states, trail.actions), at))
            raise _not_finite(
                f"at level {at[0]}, for the action {action} in the state {state!s:.300}"
            )
        return trail


def _not_finite(where: str) -> ValueError:
    return ValueError(
        f"a reward from step, a state or its observation is NaN or infinite {where}. "
        "solve tries every action in every state that it can reach: clip the state, "
        "mark such states terminal, or give a finite penalty."
    )


@jax.jit
def _side_by_side(trails: list[Trail]) -> Trail:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *trails)


@compiled()
def _earned(policy: NetworkPolicy, trail: Trail) -> jax.Array:
    expected = take(policy.levels, 0).worth(policy.view(trail.observations[0]))
    return jnp.stack([trail.rewards.sum(axis=0), jnp.where(trail.running[0], expected, 0)])
