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
from jaxrl_recover.solving.swept import SolveReached
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.old_solve import swept_policy
from jaxrl_recover.sweeping.agreement import agree, conflict, sample_to_rerun, warn_unrepeatable

_EARLIER_SOLVE = "results come from an earlier solve, which found other policies, so they"


def old_outputs(
    store: Checkpoint,
    finished: list[int],
    solve: Callable[[int], PyTree],
    reach: Callable[[int], SolveReached | None],
) -> dict[int, PyTree]:
    """Return the outputs of the finished problems, after a few of them have been solved again."""
    reruns = {index: solve(index) for index in sample_to_rerun(np.array(finished)).tolist()}
    paths, structure = jax.tree.flatten_with_path(reruns[finished[0]], is_policy)
    likes = {jax.tree_util.keystr(path): like for path, like in paths}
    arrays = {name: as_plain_array(like) for name, like in likes.items() if not is_policy(like)}
    count = len(store.entry("stages"))
    stacks = {name: np.zeros((count, *leaf.shape), leaf.dtype) for name, leaf in arrays.items()}
    saved = store.completed(stacks)
    prefixes = tuple(f"{name}." for name in likes.keys() - arrays.keys())
    found = {name: stack for name, stack in saved.items() if not name.startswith(prefixes)}
    has_policies = all(f"{prefix}blend" in saved for prefix in prefixes)
    if not has_policies or jax.tree.map(jax.typeof, found) != jax.tree.map(jax.typeof, stacks):
        store.refuse("was made with another function or float type")

    def leaf(index: int, name: str, like: Any) -> Any:
        if not is_policy(like):
            return restore_like(jnp.asarray(saved[name][index]), like)
        return _policy(lambda path: saved[f"{name}.{path}"][index], reach(index))

    outputs = {
        index: jax.tree.unflatten(structure, [leaf(index, *pair) for pair in likes.items()])
        for index in finished
    }
    pairs = [(outputs[index], rerun) for index, rerun in reruns.items()]
    repeated = all(agree(*pair) for pair in pairs)
    if any(conflict(*pair) for pair in pairs) or not (repeated or store.first_version < 3):
        store.refuse("was made with another function")
    if not repeated:
        warn_unrepeatable(_EARLIER_SOLVE)
    return outputs


def _policy(leaf: Callable[[str], np.ndarray], call: SolveReached | None) -> NetworkPolicy:
    """Return the policy whose arrays `leaf` gives by path, for the simulator of a `solve`."""
    assert call is not None
    sim = snapshot(call.sim, as_dtype(call.dtype), swept=True)
    signature = find_signature(sim, as_dtype(call.dtype))
    choices = make_choices(sim.actions, signature.dtype)._asdict()
    arrays = jax.tree.leaves_with_path(sim.actions)
    saved = (leaf(f"choices.actions{jax.tree_util.keystr(at)}") for at, _ in arrays)
    choices["actions"] = jax.tree.unflatten(
        jax.tree.structure(sim.actions), map(jnp.asarray, saved)
    )
    fields = swept_policy(lambda path: jnp.asarray(leaf(path))) | choices
    fields |= {"reader": Reader.of(sim, signature), "discount": sim.discount}
    return NetworkPolicy(**policy_arguments(fields | {"endless": sim.horizon is None}))
