"""The best policy of a checkpoint in format 2, once it is shown to be of this problem.

`storage.old_solve` reads the file. This module rebuilds the policy and plays it, which takes
layers above `storage`.
"""

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin_at_reset, permitted
from jaxrl_recover.mdp.simulator import Signature, Simulator, find_signature, with_horizon
from jaxrl_recover.numerics.arrays import as_plain_array
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.schema import policy_arguments
from jaxrl_recover.solving.policy import Reader
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import same_answers
from jaxrl_recover.storage.old_solve import OldSolve, read_old_solve

_MAX_GUESSES = 4  # The most guesses at the policy's features that are tried. Each is compiled.
_ROUND_OFF = 1e-3  # The share of the returns that round-off may come to over an episode.


def best_old_policy(
    store: Checkpoint, sim: Simulator, signature: Signature, key: jax.Array, budget: int | None
) -> tuple[NetworkPolicy, int] | None:
    """Return the best policy of a checkpoint in format 2 and its steps, or None if it has none yet.

    The steps are those of the old run, and those taken here to play its saved episodes again.
    A file of another key or problem, or of a larger budget, raises `ValueError`.
    """
    old = read_old_solve(store)
    given = {"horizon": sim.horizon, "discount": sim.discount, "dtype": signature.dtype.name}
    for name, ours in {"key": as_plain_array(key).tolist(), **given}.items():
        if (theirs := old.settings[name]) != ours:
            store.refuse(f"was made with other settings: {name} was {theirs}, and is now {ours}")
    if (budget or math.inf) < (old.budget or math.inf):
        store.refuse(f"was made with a larger budget: it was {old.budget}, and is now {budget}")
    reader, choices = Reader.of(sim, signature), make_choices(sim.actions, signature.dtype)
    if not same_answers([old.tried], [choices.tried]):
        store.refuse("was made with other actions")
    if old.entries != reader.entries:
        store.refuse(f"was made with another simulator, whose observations had size {old.entries}")
    if old.learned is None:
        return None

    fields = old.learned | choices._asdict() | {"reader": reader}
    fields |= {"discount": sim.discount, "endless": sim.horizon is None}
    policies = (
        NetworkPolicy(**policy_arguments(fields | {"features": guess})) for guess in old.features
    )
    saved, steps, trials = old.returns[0].astype(float), old.steps, []
    for rank, policy, returns, taken in _replays(key, sim, signature, old, policies):
        error, steps = np.nan_to_num(np.abs(returns - saved).mean(), nan=np.inf), steps + taken
        trials.append((rank * error, policy, returns))  # A less likely one must be far closer.
        if error <= _ROUND_OFF**2 * np.abs(saved).mean():
            break
    if trials:
        _, policy, returns = min(trials, key=lambda trial: trial[0])
        if _earns_alike(saved, returns):
            return policy, steps
    store.refuse("was made with another simulator: on this one, its policy earns other returns")


def _replays(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    old: OldSolve,
    policies: Iterator[NetworkPolicy],
) -> Iterator[tuple[int, NetworkPolicy, Float[np.ndarray, " episodes"], int]]:
    """Play each likely policy on each likely key. Yield its rank, itself, its returns and steps."""
    sim = with_horizon(sim, old.levels) if sim.horizon is None else sim
    for rank, policy in enumerate(map(_on_device, itertools.islice(policies, _MAX_GUESSES)), 1):
        for keys in old.episode_keys(key):
            returns, steps = _play(keys, sim, policy, old.returns.shape[1], signature.dtype)
            yield rank, policy, np.asarray(returns, float), int(steps)


def _on_device(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, tree
    )


@compiled("count", "dtype", level=1)
def _play(
    keys: jax.Array, sim: Simulator, policy: NetworkPolicy, count: int, dtype: np.dtype
) -> tuple[Float[Array, " count"], Int[Array, ""]]:
    """Play episodes, using the keys as format 2 did, and return their returns and steps."""
    signature = find_signature(sim, dtype)

    def level(episodes: Episodes, h: Int[Array, ""]) -> tuple[Episodes, None]:
        actions = permitted(sim, h, episodes.states, policy.actions(h, episodes.states))
        return advance(keys[1], sim, signature, h, episodes, actions, since=0), None

    start = begin_at_reset(keys[0], sim, signature, count)
    end = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))[0]
    return end.returns, end.steps


def _earns_alike(
    saved: Float[np.ndarray, " episodes"], replayed: Float[np.ndarray, " episodes"]
) -> bool:
    """Return whether two sets of returns have one mean and one spread, within four standard errors.

    The test is sharp where the episodes are the same ones, and still holds where they are not:
    round-off may change a few, and another version of JAX may draw them all anew.
    """
    tolerance, median = _ROUND_OFF * np.abs(saved).mean(), np.median(saved)
    changes = replayed - saved, np.abs(replayed - median) - np.abs(saved - median)
    return all(
        abs(change.mean()) <= tolerance + 4 * change.std() / len(change) ** 0.5
        for change in changes
    )
