"""A simulator's `terminal` as a list of array operations, which a file can hold as plain data.

A policy that is loaded with no simulator needs it, since Q is 0 at a terminal state. `jax.export`
would save a program that can call anything. Only the operations named here can be run, so a file
still brings no code of its own.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jaxtyping import Array, Bool, Int

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.mdp.simulator import LEVEL, State, Terminal

Step: TypeAlias = tuple[str, tuple[int, ...], tuple[Any, ...]]
"""An operation's name, the numbers of the earlier steps that it takes, and its settings."""

_MAX_CONSTANT_SIZE = 2**16
_ENTRYWISE = (
    *("abs", "add", "atan2", "ceil", "clamp", "cos", "div", "eq", "exp", "floor", "ge", "gt"),
    *("is_finite", "le", "log", "lt", "max", "min", "mul", "ne", "neg", "pow", "rem", "select_n"),
    *("sign", "sin", "sqrt", "square", "sub", "tan", "tanh"),
)
_REDUCTIONS = ("and", "max", "min", "or", "prod", "sum")


def _gather(x: jax.Array, at: jax.Array, axes: Any, sizes: Any, mode: str, fill: Any) -> jax.Array:
    return lax.gather(x, at, lax.GatherDimensionNumbers(*axes), sizes, mode=mode, fill_value=fill)


# Each operation's function, and the parameters of its primitive that follow the operands.
_OPERATIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    **{name: (getattr(lax, name), ()) for name in _ENTRYWISE},
    **{name: (getattr(lax, f"bitwise_{name}"), ()) for name in ("and", "not", "or", "xor")},
    **{f"reduce_{name}": (getattr(lax, f"reduce_{name}"), ("axes",)) for name in _REDUCTIONS},
    "broadcast_in_dim": (lax.broadcast_in_dim, ("shape", "broadcast_dimensions")),
    "concatenate": (lambda *args: lax.concatenate(args[:-1], args[-1]), ("dimension",)),
    "convert_element_type": (lambda x, name: x.astype(_dtype(name)), ("new_dtype",)),
    "dot_general": (lax.dot_general, ("dimension_numbers",)),
    "dynamic_slice": (lambda x, *args: lax.dynamic_slice(x, args[:-1], args[-1]), ("slice_sizes",)),
    "gather": (_gather, ("dimension_numbers", "slice_sizes", "mode", "fill_value")),
    "integer_pow": (lax.integer_pow, ("y",)),
    "iota": (
        lambda name, *args: lax.broadcasted_iota(_dtype(name), *args),
        ("dtype", "shape", "dimension"),
    ),
    "reshape": (lax.reshape, ("new_sizes", "dimensions")),
    "rev": (lax.rev, ("dimensions",)),
    "slice": (lax.slice, ("start_indices", "limit_indices", "strides")),
    "squeeze": (lax.squeeze, ("dimensions",)),
    "stack": (lambda *args: jnp.stack(args[:-1], args[-1]), ("axis",)),
    "transpose": (lax.transpose, ("permutation",)),
    "unstack": (lambda x, axis, index: jnp.take(x, index, axis), ("axis",)),
}


@pytree
class Formula:
    """A function (h, state) -> bool. With no steps, it stands for one that could not be listed.

    Attributes:
        arrays: The arrays that the function held as a pytree. They stack as a policy's do.
        shapes: The shapes of the state's leaves.
        steps: The operations in order, of which the last gives the result. An "input" is one of
            h, the state's leaves and `arrays`.
    """

    arrays: tuple[jax.Array | None, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = static(default=())
    steps: tuple[Step, ...] = static(default=())

    @classmethod
    def of(
        cls, terminal: Terminal, array_shapes: Sequence[jax.ShapeDtypeStruct], state: State
    ) -> "Formula":
        """Trace `terminal`, given the shapes of a state and of its own arrays before stacking."""
        arrays, structure = jax.tree.flatten(terminal)

        def call(h: Int[Array, ""], state: State, arrays: list[jax.Array]) -> Bool[Array, ""]:
            return jnp.asarray(jax.tree.unflatten(structure, arrays)(h, state), bool)

        traced = jax.make_jaxpr(call)(LEVEL, state, array_shapes)
        steps: list[Step] = [
            ("input", (), (number, str(like.dtype))) for number, like in enumerate(traced.in_avals)
        ]
        (output,) = _append_jaxpr(traced, range(len(steps)), steps)
        steps = _needed_steps(steps, output)
        if not {name for name, _, _ in steps} <= {*_OPERATIONS, "input", "constant"}:
            return cls()
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(state))
        used = {settings[0] - 1 - len(shapes) for name, _, settings in steps if name == "input"}
        kept = (jnp.asarray(array) if at in used else None for at, array in enumerate(arrays))
        return cls(tuple(kept), shapes, tuple(steps))

    def reads(self, state: State) -> bool:
        """Return whether the formula applies to this state, which may be flattened to a vector."""
        sizes = [jnp.size(leaf) for leaf in jax.tree.leaves(state)]
        expected = list(map(math.prod, self.shapes))
        return bool(self.steps) and sizes in (expected, [sum(expected)])

    def __call__(self, h: Int[Array, ""], state: State) -> Bool[Array, ""]:
        leaves = jax.tree.leaves(state)
        if len(leaves) != len(self.shapes):
            ends = np.cumsum(list(map(math.prod, self.shapes)))
            leaves = jnp.split(leaves[0].ravel(), ends[:-1])
        leaves = [leaf.reshape(shape) for leaf, shape in zip(leaves, self.shapes, strict=True)]
        inputs = [h, *leaves, *self.arrays]
        values: list[Any] = []
        for name, operands, settings in self.steps:
            if name in ("input", "constant"):
                source, dtype = settings
                value = jnp.asarray(inputs[source] if name == "input" else source, _dtype(dtype))
            else:
                value = _OPERATIONS[name][0](*(values[number] for number in operands), *settings)
            values.append(value)
        return jnp.asarray(values[-1])


def _dtype(name: str) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(name))


def _append_jaxpr(traced: Any, inputs: Sequence[int], steps: list[Step]) -> list[int]:
    """Append the operations of a closed jaxpr to `steps`, and return the numbers of its outputs."""

    def append(step: Step) -> int:
        steps.append(step)
        return len(steps) - 1

    def number_of(variable: Any) -> int:
        if isinstance(variable, Literal):
            return append(_constant(variable.val, variable))
        return numbers[variable]

    jaxpr = traced.jaxpr
    numbers = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, traced.consts, strict=True):
        numbers[variable] = append(_constant(value, variable))
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        operands = tuple(map(number_of, equation.invars))
        if name in ("jit", "custom_jvp_call"):
            inner = parameters.get("jaxpr") or parameters["call_jaxpr"]
            outputs = _append_jaxpr(inner, operands, steps)
        else:
            settings = _plain([parameters[key] for key in _OPERATIONS.get(name, (None, ()))[1]])
            outputs = [
                append((name, operands, (*settings, index) if name == "unstack" else settings))
                for index in range(len(equation.outvars))
            ]
        numbers.update(zip(equation.outvars, outputs, strict=True))
    return list(map(number_of, jaxpr.outvars))


def _needed_steps(steps: Sequence[Step], output: int) -> list[Step]:
    """Return only the steps on which the step numbered `output` depends, numbered anew."""
    needed = {output}
    for number in range(output, -1, -1):
        if number in needed:
            needed.update(steps[number][1])
    renumbered = {old: new for new, old in enumerate(sorted(needed))}
    return [
        (name, tuple(renumbered[number] for number in operands), settings)
        for name, operands, settings in (steps[number] for number in renumbered)
    ]


def _constant(value: Any, variable: Any) -> Step:
    """Return the step that gives a constant, or an unknown step if a file cannot hold it."""
    dtype = variable.aval.dtype
    if not isinstance(dtype, np.dtype) or np.size(value) > _MAX_CONSTANT_SIZE:
        return "unlisted", (), ()
    return "constant", (), (_plain(np.asarray(value).tolist()), dtype.name)


def _plain(value: Any) -> Any:
    """Return a setting as nested tuples of what JSON holds."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, np.dtype | lax.GatherScatterMode):
        return value.name.lower()
    return value.item() if isinstance(value, np.generic) else value
