"""Derivatives that come from a solver's answer, and not from the steps that led to it.

`differentiable` wraps a public solver. To differentiate it, the solver runs as usual, and then a
second function follows its answer as the arguments move. That function calls `root`, which is the
implicit function theorem. Neither is traced unless a derivative is taken.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxrl_recover._jax import Anew, PyTree, as_pytree, is_eager, is_traced
from jaxrl_recover.numerics.arrays import Tree, flatten_floats, is_float
from jaxrl_recover.status import RecoveryError

VectorMap: TypeAlias = Callable[[jax.Array], jax.Array]
LinearSolver: TypeAlias = Callable[[VectorMap, jax.Array], jax.Array]
"""(A, b) -> z with A(z) = b. It is also given the transpose of A."""
Vet: TypeAlias = Callable[[Any, tuple[PyTree, ...], tuple[PyTree, ...]], jax.Array]
"""(result, arguments, whether each of their leaves moves) -> whether there is a derivative."""

_Push: TypeAlias = Callable[[Callable[..., PyTree]], PyTree]
"""Maps a function of the arguments to the tangents of its result."""


def differentiable(
    solve: Callable[..., Tree],
    follow: Callable[..., Tree],
    *arguments: PyTree,
    vet: Vet | None = None,
) -> Tree:
    """Return `solve(*arguments)`, with the derivatives of `follow(result, *arguments)`.

    `follow` is given the result as a constant, and returns it as a function of the arguments.
    Where `vet` gives False, the derivatives are NaN. No function may close over a traced value.
    """
    if is_eager():
        return solve(*arguments)
    if not is_traced(arguments):
        return refuse_derivative(solve(*arguments), _HIDDEN)

    def rule(result: Tree, arguments: tuple[PyTree, ...], moving: PyTree, push: _Push) -> PyTree:
        known, fixed = _stopped((result, arguments))
        with _on_host_if_known((known, fixed)):
            exists = True if vet is None else vet(known, fixed, moving)
        changes = push(partial(follow, known))
        if not is_traced(exists) and exists:
            return changes
        return jax.tree.map(
            lambda leaf: leaf * jnp.where(exists, 1, jnp.nan).astype(leaf.dtype), changes
        )

    return _with_rule(solve, rule, arguments)


def root(
    conditions: VectorMap, known: Float[Array, " size"], solver: LinearSolver
) -> Float[Array, " size"]:
    """Return `known`, a vector at which `conditions` vanish, as a function of their leaves.

    Both functions are pytrees. `solver` inverts the Jacobian of `conditions` at that vector.
    """

    def rule(found: jax.Array, arguments: tuple[PyTree, ...], _: PyTree, push: _Push) -> jax.Array:
        conditions, _, solver = arguments
        imbalance = push(lambda conditions, *_: conditions(found))
        jacobian = jax.linearize(conditions, found)[1]
        return jax.lax.custom_linear_solve(jacobian, -imbalance, solver, solver)

    return _with_rule(lambda *it: it[1], rule, (conditions, *_stopped((known, solver))))


def require(condition: jax.Array, cause: Callable[[], str]) -> jax.Array:
    """Return a condition for a derivative to exist. If it is known to fail, raise its cause."""
    if not is_traced(condition) and not condition:
        raise RecoveryError(f"there is no derivative here. {cause()}")
    return condition


def undefined(tree: Tree, source: PyTree) -> Tree:
    """Return floats that depend on `source` in an unknown way: a derivative that uses them is NaN.

    A plain factor of NaN would also spoil the gradients that do not use them.
    """
    vector, unravel = flatten_floats(tree)
    if vector.size == 0:
        return tree

    def solver(_: VectorMap, target: jax.Array) -> jax.Array:
        return jnp.where(target == 0, target, jnp.nan)

    total = sum(
        jnp.sum(leaf).astype(vector.dtype) for leaf in jax.tree.leaves(source) if is_float(leaf)
    )
    return unravel(root(Partial(jnp.subtract, total), vector, Partial(solver)))


def refuse_derivative(tree: Tree, message: str) -> Tree:
    """Return the tree. If it is being differentiated, raise `TypeError`."""

    def rule(*_: object) -> None:
        raise TypeError(message)

    leaves = jax.tree.leaves(tree)
    floats = [leaf for leaf in leaves if is_traced(leaf) and is_float(leaf)]
    guarded = iter(_with_rule(lambda *leaf: leaf, rule, tuple(floats)) if floats else ())
    return jax.tree.map(
        lambda leaf: next(guarded) if is_traced(leaf) and is_float(leaf) else leaf, tree
    )


def kinked_norm(vector: jax.Array, round_off: jax.Array | float) -> Float[Array, ""]:
    """Return the norm. Up to `round_off` it is at its minimum, a kink, and has the derivative 0."""
    flat = jnp.linalg.norm(_stopped(vector).ravel()) <= round_off
    return jnp.where(flat, 0, jnp.linalg.norm(jnp.where(flat, 1, vector).ravel()))


def closure_converted(function: Callable[[PyTree], PyTree], example: PyTree) -> Any:
    """Return the function as a pytree whose leaves hold every traced value that it reads.

    If it closes over any, it then takes only arguments with the shapes of `example`.
    """
    function = as_pytree(function)
    if is_eager() or is_closed(function):
        return function
    with jax.default_matmul_precision("highest"):
        trace = jax.make_jaxpr(lambda function, argument: function(argument), return_shape=True)
        closed, result = trace(function, example)
    if not is_traced(closed.consts):
        return function
    jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars + closed.jaxpr.invars)

    def evaluate(constants: list[jax.Array], argument: PyTree) -> PyTree:
        found = jax.core.eval_jaxpr(jaxpr, [], *constants, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(result), found)

    return Partial(Anew(evaluate), [*closed.consts, *jax.tree.leaves(function)])


_HIDDEN = (
    "a value that is being differentiated reaches the solver through a family or an optimizer. "
    "Derivatives are with respect to the data alone."
)


def is_closed(function: Any) -> bool:
    """Return whether a function reads only its leaves, as this package's top-level ones do."""
    code = function.func if isinstance(function, Partial) else type(function)
    own = getattr(code, "__module__", "").startswith("jaxrl_recover.")
    return own and "<locals>" not in getattr(code, "__qualname__", "<locals>")


def _stopped(tree: Tree) -> Tree:
    """Return the tree with `stop_gradient` on its traced leaves."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def _on_host_if_known(values: PyTree) -> contextlib.AbstractContextManager[object]:
    """Return a context in which, if no value is traced, a solver runs as in an eager call."""
    return contextlib.nullcontext() if is_traced(values) else jax.core.eval_context()


def _with_rule(
    function: Callable[..., Tree], rule: Callable[..., PyTree], arguments: tuple[PyTree, ...]
) -> Tree:
    """Call the function, with the custom tangents `rule(result, arguments, moving, push)`.

    Only the leaves that move are differentiated, so the others may be of any type, and may pass
    through operations that have no derivative.
    """
    leaves, structure = jax.tree.flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if is_traced(leaf)]
    traced = [leaves[place] for place in places]
    leaves = [None if is_traced(leaf) else leaf for leaf in leaves]

    precision = jax.config.values["jax_default_matmul_precision"]  # The rule may be traced later.

    def assembled(values: dict[int, Any]) -> tuple[PyTree, ...]:
        return jax.tree.unflatten(structure, [values.get(*entry) for entry in enumerate(leaves)])

    @jax.custom_jvp
    def call(*values: jax.Array) -> Tree:
        return function(*assembled(dict(zip(places, values, strict=True))))

    def jvp(values: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> tuple[Tree, PyTree]:
        given = dict(zip(places, values, strict=True))
        pairs = zip(places, tangents, strict=True)
        changes = {place: dot for place, dot in pairs if not isinstance(dot, SymbolicZero)}
        changes = {place: dot for place, dot in changes.items() if is_float(given[place])}

        def push(of_arguments: Callable[..., PyTree]) -> PyTree:
            def of_moving(moved: dict[int, jax.Array]) -> PyTree:
                found = of_arguments(*assembled(given | moved))
                return jax.tree.map(lambda leaf: leaf if is_float(leaf) else None, found)

            return jax.jvp(of_moving, ({place: given[place] for place in changes},), (changes,))[1]

        with _on_host_if_known(values), jax.default_matmul_precision(precision):
            result = call(*values)  # With its rule, for derivatives of higher order.
        moving = jax.tree.unflatten(structure, [place in changes for place in range(len(leaves))])
        with jax.default_matmul_precision("highest"):
            found = iter(jax.tree.leaves(rule(result, assembled(given), moving, push)))

        def tangent(leaf: jax.Array) -> Any:
            kind = jax.typeof(leaf).to_tangent_aval()
            return next(found).astype(kind.dtype) if is_float(leaf) else SymbolicZero(kind)

        return result, jax.tree.map(tangent, result)

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*traced)
