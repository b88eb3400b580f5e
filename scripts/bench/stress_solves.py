"""Awkward table MDPs for the certificates of `solve` and `certify`, and the exact losses."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxrl_recover as rr
from scripts.bench.certify_rare import Caller
from scripts.bench.decisions import Table
from scripts.bench.stress_fits import Outcome, draw, generator

STATES, OPTIONS, HORIZON, DISCOUNT = 12, 2, 3, 0.5
EPSILON, BUDGET = 0.2, 8_000_000  # So small that the rarest outcomes may go unseen.
SOLVE_KINDS = ("plain", "rare loss", "rare prize", "late prize")
_USUAL = 4  # States. The others are reached by a rare step, or along a corridor.


class SolveSetting(NamedTuple):
    """What is fixed at compile time."""

    caller: Caller
    dtype: str
    endless: bool = False

    group = "Certificates"
    noisy = True

    @property
    def kinds(self) -> tuple[str, ...]:
        return SOLVE_KINDS if self.endless else SOLVE_KINDS[:-1]

    def attempt(self, kind: str, inputs: str, seed: int) -> Outcome:
        """Right means within epsilon of the optimum. The rewards are drawn as the inputs are.

        `certify` gets the policy and the values that would be best without the fault.
        """
        plain, table = self._tables(generator(self, kind, inputs, seed), kind, inputs)
        key, options = jax.random.key(seed), {"epsilon": EPSILON, "budget": BUDGET}
        with (
            jax.enable_x64(self.dtype == "float64"),
            warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning),
        ):
            if self.caller == "certify":
                values = plain.values()
                later = np.vstack([values[1:], np.zeros(STATES)])
                q = plain.rewards + plain.discount * np.einsum("sat,ht->hsa", plain.moves, later)
                policy, worth = (Partial(_entry, jnp.asarray(it)) for it in (q.argmax(2), values))
                result = rr.certify(key, table.simulator, policy, values=worth, **options)
            else:
                method = rr.Backward() if self.caller == "backward" else None
                result = rr.solve(key, table.simulator, method=method, **options)
                policy = result.policy
            loss = float(table.values()[0, 0] - table.values(policy)[0, 0])
        return Outcome(bool(result.ok), loss <= EPSILON, loss / EPSILON)

    def _tables(self, rng: np.random.Generator, kind: str, inputs: str) -> tuple[Table, Table]:
        """Return a table without the fault, and with it. The fault is worth about 2."""
        rewards, moves = np.zeros((STATES, OPTIONS)), np.zeros((STATES, OPTIONS, STATES))
        rewards[:_USUAL] = np.tanh(draw(rng, inputs, _USUAL * OPTIONS, 3)[:, 0]).reshape(
            -1, OPTIONS
        )
        moves[..., :_USUAL] = rng.dirichlet(np.ones(_USUAL), (STATES, OPTIONS))
        plain = Table(rewards, moves, *((None, DISCOUNT) if self.endless else (HORIZON,)))
        rewards, moves, action = rewards.copy(), moves.copy(), rng.integers(OPTIONS)
        if kind.startswith("rare"):
            chance = 10 ** rng.uniform(-5, -2)
            moves[:_USUAL, action] = (1 - chance) * moves[:_USUAL, action]
            moves[:_USUAL, action, -1] = chance
            rewards[-1] = (2 if kind == "rare prize" else -2) / chance / plain.discount
        elif kind == "late prize":
            corridor = [0, *range(_USUAL, STATES)]
            moves[corridor[:-1], action] = np.eye(STATES)[corridor[1:]]
            rewards[-1] = 2 / DISCOUNT ** (len(corridor) - 1)
        # Shuffled, a rare state lies anywhere in the range of the uniform draw that picks it.
        order = np.append(0, 1 + rng.permutation(STATES - 1))

        def shuffled(rewards: np.ndarray, moves: np.ndarray) -> Table:
            return plain._replace(rewards=rewards[order], moves=moves[order][..., order])

        return shuffled(plain.rewards, plain.moves), shuffled(rewards, moves)


SOLVE_SETTINGS = [
    SolveSetting("solve", "float32"),
    SolveSetting("solve", "float64", endless=True),
    SolveSetting("certify", "float64"),
    SolveSetting("certify", "float32", endless=True),
    SolveSetting("backward", "float32"),
]


def _entry(table: jax.Array, h: jax.Array, state: jax.Array) -> jax.Array:
    return table[h, state]
