"""A simulator's `step` in two parts: the noise that it draws from its key, and what follows.

`step(key, h, state, action) == transition(draw(key), h, state, action)`. The noise is whatever
`step` computes from the key alone, such as a demand, so it can be drawn once for many states, and
equal draws can be merged. A draw whose law depends on the state leaves its key in the noise.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

from jaxrl_recover._jax import PyTree
from jaxrl_recover.mdp.simulator import LEVEL, Signature, Simulator, State, conform
from jaxrl_recover.numerics.arrays import as_plain_array, restore_like

Noise: TypeAlias = list[jax.Array]
"""Plain arrays, with keys as their bits. It is empty if `step` does not use its key."""

_MAY_DRAW = ("random_bits", "random_gamma", "while", "scan", "cond")


class SplitStep(NamedTuple):
    """A step's two parts, for one state. Make them inside the program that calls them."""

    draw: Callable[[jax.Array], Noise]
    transition: Callable[[Noise, jax.Array, State, jax.Array], tuple[jax.Array, State]]
    draws_by_state: bool  # Some draw may need the state, so a batch of states cannot share it.


def split_step(sim: Simulator, signature: Signature) -> SplitStep:
    """Divide the operations of `sim.step` into those of the key alone, and the others."""
    key = jax.eval_shape(jax.random.key, 0)

    def step(key: jax.Array, h: jax.Array, state: State, action: jax.Array) -> PyTree:
        reward, following = sim.step(key, h, state, action)
        return jnp.asarray(reward, signature.dtype), conform("state", following, signature.state)

    jaxpr, constants = trace_flat(step, key, LEVEL, signature.state, signature.action)
    key_input, *inputs = jaxpr.invars
    situated = _downstream(jaxpr, inputs)
    random = _downstream(jaxpr, [key_input]) - situated
    early = [equation for equation in jaxpr.eqns if situated.isdisjoint(equation.outvars)]
    late = [equation for equation in jaxpr.eqns if random.isdisjoint(equation.outvars)]
    used = _variables([*(var for equation in late for var in equation.invars), *jaxpr.outvars])
    crossing = [var for var in used if var in random]
    shapes: list[Any] = [var.aval for var in crossing]
    first = jaxpr.replace(invars=[key_input], eqns=early, outvars=crossing)
    second = jaxpr.replace(invars=[*crossing, *inputs], eqns=late)

    def draw(key: jax.Array) -> Noise:
        return list(map(as_plain_array, jax.core.eval_jaxpr(first, constants, key)))

    def transition(noise: Noise, *arguments: PyTree) -> tuple[jax.Array, State]:
        drawn = map(restore_like, noise, shapes)
        given = map(_as_type_of, jax.tree.leaves(arguments), inputs)
        reward, *leaves = map(jnp.asarray, jax.core.eval_jaxpr(second, constants, *drawn, *given))
        return reward, jax.tree.unflatten(jax.tree.structure(signature.state), leaves)

    stateful = _downstream(jaxpr, inputs[1:-1])
    drawing = (equation for equation in late if equation.primitive.name in _MAY_DRAW)
    return SplitStep(
        draw, transition, any(not stateful.isdisjoint(equation.outvars) for equation in drawing)
    )


def reads_first(function: Callable[..., PyTree], *arguments: PyTree) -> bool:
    """Return whether the function's result may depend on its first argument, which is one array."""
    jaxpr = trace_flat(function, *arguments)[0]
    return not _downstream(jaxpr, jaxpr.invars[:1]).isdisjoint(_variables(jaxpr.outvars))


class _HostDraws:
    """Counts the steps on the host that drew a number, which traced operations cannot show."""

    count = 0

    @contextlib.contextmanager
    def watch(self, rng: np.random.Generator) -> Iterator[np.random.Generator]:
        before = rng.bit_generator.state
        yield rng
        self.count += rng.bit_generator.state != before


HOST_DRAWS = _HostDraws()


def trace_flat(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Jaxpr, list[Any]]:
    """Return the operations that the result needs, with inner `jit`s opened, and the constants."""
    nested = jax.make_jaxpr(lambda *given: function(*given))(*arguments)
    flat = jax.make_jaxpr(lambda *leaves: _inline(nested, leaves))(*jax.tree.leaves(arguments))
    needed, kept = set(_variables(flat.jaxpr.outvars)), []
    for equation in reversed(flat.jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            kept.append(equation)
            needed.update(_variables(equation.invars))
    return flat.jaxpr.replace(eqns=kept[::-1]), list(flat.consts)


def _inline(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atoms: Sequence[Var | Literal]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        if equation.primitive.name == "jit":
            results = _inline(equation.params["jaxpr"], read(equation.invars))
        else:
            inputs, outputs = _variables(equation.invars), equation.outvars
            alone = jaxpr.replace(constvars=[], invars=inputs, eqns=[equation], outvars=outputs)
            results = jax.core.eval_jaxpr(alone, [], *read(inputs))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _downstream(jaxpr: Jaxpr, sources: Sequence[Var]) -> set[Var]:
    """Return the sources and every variable that is computed from one."""
    found = set(sources)
    for equation in jaxpr.eqns:
        if not found.isdisjoint(_variables(equation.invars)):
            found.update(equation.outvars)
    return found


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def _as_type_of(leaf: jax.Array, variable: Any) -> jax.Array:
    return leaf if leaf.dtype == variable.aval.dtype else leaf.astype(variable.aval.dtype)
