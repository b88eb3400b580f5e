"""Results of `solve` in a stack, though their policies may differ in size and in kind."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, is_traced, replace
from jaxrl_recover.inputs import Numbers
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.simulator import State
from jaxrl_recover.numerics.arrays import stack_trees, take, tree_type
from jaxrl_recover.solving.policy import LearnedPolicy
from jaxrl_recover.solving.result import Certificate, SolveResult
from jaxrl_recover.storage.files import CODECS, Codec

_HISTORY = 24  # The latest looks and passes that are kept.


class _Members(tuple[LearnedPolicy, ...]):
    """They are part of a pytree's structure, and are not compared array by array."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]


@jax.tree_util.register_pytree_with_keys_class
class StackedPolicy:
    """The policies of a sweep. Its one leaf holds their numbers.

    A tree map that takes one number gives that policy itself. Under `vmap`, it acts as each.
    """

    def __init__(self, number: jax.Array, policies: Sequence[LearnedPolicy]) -> None:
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
        return self._ask(lambda policy: policy(h, state))

    def q(self, h: int | jax.Array, state: State, action: Numbers) -> jax.Array:
        return self._ask(lambda policy: policy.q(h, state, action))

    def _ask(self, question: Callable[[LearnedPolicy], jax.Array]) -> jax.Array:
        """Policies of one structure share a branch, since `vmap` takes every branch."""
        if jnp.ndim(self.number):
            raise TypeError(
                "this is a stack of policies. Call it under jax.vmap, or take one result by "
                "jax.tree.map(lambda leaf: leaf[i], results)."
            )
        groups, places = defaultdict(list), np.zeros((len(self.policies), 2), np.int32)
        for number, policy in enumerate(self.policies):
            group = groups[kind := tree_type(policy)]
            places[number] = list(groups).index(kind), len(group)
            group.append(policy)

        def answer(group: list[LearnedPolicy], place: jax.Array) -> jax.Array:
            return question(take(jax.tree.map(jnp.asarray, stack_trees(group)), place))

        branch, place = jnp.asarray(places)[self.number]
        return jax.lax.switch(branch, [partial(answer, it) for it in groups.values()], place)


CODECS["rr.StackedPolicy"] = Codec(
    StackedPolicy,
    lambda it: {"number": it.number, "policies": list(it.policies)},
    lambda fields, _: StackedPolicy(**fields),
)


def is_policy(node: object) -> bool:
    return isinstance(node, LearnedPolicy)


def _is_result(node: object) -> bool:
    return isinstance(node, Certificate) or is_policy(node)


def of_one_shape(output: PyTree) -> PyTree:
    """Return it with arrays for leaves, whose shapes do not depend on how any `solve` went."""

    def filled(node: Any) -> Any:
        if not isinstance(node, Certificate):
            return node
        missing = Value(*[np.full_like(node.value.mean, np.nan)] * 2)
        fields = {it: getattr(node, it) or missing for it in ("bound", "gap")}
        fields |= {
            it: _latest(vars(node)[it]) for it in ("looks", "pass_values") if it in vars(node)
        }
        return replace(node, **fields, steps=float(node.steps), no_bound=None)

    output = jax.tree.map(filled, output, is_leaf=_is_result)
    return jax.tree.map(
        lambda it: it if is_policy(it) else jnp.asarray(it), output, is_leaf=is_policy
    )


def _latest(history: jax.Array) -> np.ndarray:
    """The last entry is repeated to fill up."""
    if not len(history):
        return np.full((_HISTORY, *history.shape[1:]), np.nan, history.dtype)
    return np.asarray(history)[-_HISTORY:].take(np.arange(_HISTORY), axis=0, mode="clip")


def stack_outputs(outputs: Sequence[PyTree]) -> PyTree:
    """Stack outputs that are `of_one_shape`. A result's `method` then names all that were used."""

    def stack_leaves(*leaves: Any) -> Any:
        if is_policy(leaves[0]):
            return StackedPolicy(jnp.arange(len(leaves), dtype=jnp.int32), leaves)
        return jnp.asarray(stack_trees(leaves))

    def stack(*nodes: Any) -> Any:
        if isinstance(nodes[0], SolveResult):
            method = " or ".join(sorted({it.method for it in nodes}))
            nodes = tuple(replace(it, method=method) for it in nodes)
        return jax.tree.map(stack_leaves, *nodes, is_leaf=is_policy)

    return jax.tree.map(stack, *outputs, is_leaf=_is_result)
