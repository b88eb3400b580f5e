"""Results of `solve` in a stack, though their policies may differ in size and in kind."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import PyTree, is_traced, replace
from jaxrl_recover.inputs import Numbers
from jaxrl_recover.mdp.simulator import State
from jaxrl_recover.numerics.arrays import stack_trees, take, tree_type
from jaxrl_recover.solving.policy import LearnedPolicy
from jaxrl_recover.solving.result import Certificate, SolveResult
from jaxrl_recover.storage.files import CODECS, Codec

_HISTORY = 24  # A stacked result has so many entries in `looks` and `pass_values`.


class _Members(tuple[LearnedPolicy, ...]):
    """A tuple of policies that equals only itself, so it can be part of a pytree's structure."""

    __eq__, __hash__ = object.__eq__, object.__hash__


@jax.tree_util.register_pytree_with_keys_class
class StackedPolicy:
    """The policies of a sweep. Its one leaf holds their numbers.

    A tree map that takes one number gives that policy itself. Under `vmap`, it acts as each.
    """

    def __init__(self, number: Int[Array, "..."], policies: Sequence[LearnedPolicy]) -> None:
        self.number = number
        self.policies = policies if isinstance(policies, _Members) else _Members(policies)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, jax.Array]], _Members]:
        return [(jax.tree_util.GetAttrKey("number"), self.number)], self.policies

    @classmethod
    def tree_unflatten(cls, policies: _Members, leaves: Sequence[Any]) -> Any:
        (number,) = leaves
        known = isinstance(number, jax.Array | np.ndarray | np.integer) and not is_traced(number)
        single = known and not number.ndim and np.issubdtype(number.dtype, np.integer)
        return policies[int(number)] if single and number < len(policies) else cls(number, policies)

    def __call__(self, h: int | jax.Array, state: State) -> jax.Array:
        return self._dispatch(lambda policy: policy(h, state))

    def q(self, h: int | jax.Array, state: State, action: Numbers) -> jax.Array:
        return self._dispatch(lambda policy: policy.q(h, state, action))

    def _dispatch(self, method: Callable[[LearnedPolicy], jax.Array]) -> jax.Array:
        """Call `method` on the numbered policy.

        Policies of one structure share a branch, since `vmap` takes every branch.
        """
        if jnp.ndim(self.number):
            raise TypeError(
                "this is a stack of policies. Call it under jax.vmap, or take one result by "
                "jax.tree.map(lambda leaf: leaf[i], results)."
            )
        groups: dict[object, list[LearnedPolicy]] = defaultdict(list)
        places = np.zeros((len(self.policies), 2), np.int32)
        for number, policy in enumerate(self.policies):
            group = groups[kind := tree_type(policy)]
            places[number] = list(groups).index(kind), len(group)
            group.append(policy)

        def answer(group: list[LearnedPolicy], place: jax.Array) -> jax.Array:
            return method(take(jax.tree.map(jnp.asarray, stack_trees(group)), place))

        branch, place = jnp.asarray(places)[self.number]
        return jax.lax.switch(branch, [partial(answer, group) for group in groups.values()], place)


CODECS["rr.StackedPolicy"] = Codec(
    StackedPolicy,
    lambda stack: {"number": stack.number, "policies": list(stack.policies)},
    lambda fields, _: StackedPolicy(**fields),
)


def is_policy(node: object) -> bool:
    """Return whether a node is a policy, which a stack holds whole."""
    return isinstance(node, LearnedPolicy)


def _is_result(node: object) -> bool:
    return isinstance(node, Certificate) or is_policy(node)


def with_fixed_shapes(output: PyTree) -> PyTree:
    """Return the output with arrays for leaves, whose shapes do not depend on how a solve went."""

    def filled(node: Any) -> Any:
        if not isinstance(node, Certificate):
            return node
        missing = jax.tree.map(lambda it: np.full_like(it, np.nan), node.value)
        fields = {name: getattr(node, name) or missing for name in ("bound", "gap")}
        histories = [name for name in ("looks", "pass_values") if name in vars(node)]
        fields |= {name: _latest(vars(node)[name]) for name in histories}
        fields |= {"visited": None} if isinstance(node, SolveResult) else {}
        return replace(node, **fields, steps=float(node.steps), no_bound=None)

    output = jax.tree.map(filled, output, is_leaf=_is_result)
    return jax.tree.map(
        lambda leaf: leaf if is_policy(leaf) else jnp.asarray(leaf), output, is_leaf=is_policy
    )


def _latest(history: Float[Array, "n ..."]) -> Float[np.ndarray, "fixed ..."]:
    """Return a fixed number of the latest entries, with the last repeated to fill up."""
    if not len(history):
        return np.full((_HISTORY, *history.shape[1:]), np.nan, history.dtype)
    return np.asarray(history)[-_HISTORY:].take(np.arange(_HISTORY), axis=0, mode="clip")


def stack_outputs(outputs: Sequence[PyTree]) -> PyTree:
    """Stack outputs of fixed shapes. A result's `method` then names all that were used."""

    def stack_leaves(*leaves: Any) -> Any:
        if is_policy(leaves[0]):
            return StackedPolicy(jnp.arange(len(leaves), dtype=jnp.int32), leaves)
        return jnp.asarray(stack_trees(leaves))

    def stack(*nodes: Any) -> Any:
        if isinstance(nodes[0], SolveResult):
            method = " or ".join(sorted({node.method for node in nodes}))
            nodes = tuple(replace(node, method=method) for node in nodes)
        return jax.tree.map(stack_leaves, *nodes, is_leaf=is_policy)

    return jax.tree.map(stack, *outputs, is_leaf=_is_result)
