"""Results that a checkpoint holds only as arrays, as every sweep of `solve` did in format 2."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree
from jaxrl_recover.inputs import as_dtype
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.mdp.snapshot import snapshot
from jaxrl_recover.numerics.arrays import as_plain_array, restore_like
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.schema import policy_arguments
from jaxrl_recover.solving.policy import Reader
from jaxrl_recover.solving.stacked import is_policy
from jaxrl_recover.solving.swept import Reached
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.old_solve import swept_policy
from jaxrl_recover.sweeping.agreement import agree, conflict, spread, trust

_EXCUSE = "results come from an earlier solve, which found other policies, so they"


def old_outputs(
    store: Checkpoint,
    finished: list[int],
    solve: Callable[[int], PyTree],
    reach: Callable[[int], Reached | None],
) -> dict[int, PyTree]:
    """Return the outputs of the finished problems, after a few of them have been solved again."""
    replayed = {it: solve(it) for it in spread(np.array(finished)).tolist()}
    paths, structure = jax.tree.flatten_with_path(replayed[finished[0]], is_policy)
    likes = {jax.tree_util.keystr(at): it for at, it in paths}
    arrays = {name: as_plain_array(it) for name, it in likes.items() if not is_policy(it)}
    count = len(store.entry("stages"))
    stacks = {name: np.zeros((count, *it.shape), it.dtype) for name, it in arrays.items()}
    saved = store.completed(stacks)
    policies = tuple(f"{name}." for name in likes.keys() - arrays.keys())
    found = {name: it for name, it in saved.items() if not name.startswith(policies)}
    if jax.tree.map(jax.typeof, found) != jax.tree.map(jax.typeof, stacks) or not all(
        f"{it}blend" in saved for it in policies
    ):
        store.refuse("was made with another function or float type")

    def leaf(index: int, name: str, like: Any) -> Any:
        if not is_policy(like):
            return restore_like(jnp.asarray(saved[name][index]), like)
        return _policy(lambda path: saved[f"{name}.{path}"][index], reach(index))

    outputs = {
        it: structure.unflatten(leaf(it, *pair) for pair in likes.items()) for it in finished
    }
    pairs = [(outputs[index], it) for index, it in replayed.items()]
    repeated = all(agree(*pair) for pair in pairs)
    if any(conflict(*pair) for pair in pairs) or not (
        repeated or trust(_EXCUSE if store.first_version < 3 else None, stacklevel=7)
    ):
        store.refuse("was made with another function")
    return outputs


def _policy(leaf: Callable[[str], np.ndarray], call: Reached | None) -> NetworkPolicy:
    assert call is not None
    sim = snapshot(call.sim, as_dtype(call.dtype), swept=True)
    signature = find_signature(sim, as_dtype(call.dtype))
    choices = make_choices(sim.actions, signature.dtype)._asdict()
    arrays = jax.tree.leaves_with_path(sim.actions)
    saved = (leaf(f"choices.actions{jax.tree_util.keystr(at)}") for at, _ in arrays)
    choices["actions"] = jax.tree.structure(sim.actions).unflatten(map(jnp.asarray, saved))
    fields = swept_policy(lambda path: jnp.asarray(leaf(path))) | choices
    fields |= {"reader": Reader.of(sim, signature), "discount": sim.discount}
    return NetworkPolicy(**policy_arguments(fields | {"endless": sim.horizon is None}))
