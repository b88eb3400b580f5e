"""A simulator's `terminal` as a list of array operations, which a file can hold as plain data.

Only the operations named here can be run, so that a file still brings no code of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.mdp.simulator import LEVEL, State, Terminal

Step: TypeAlias = tuple[str, tuple[int, ...], tuple[Any, ...]]
"""An operation's name, the numbers of the earlier steps that it takes, and its settings."""

_LARGEST_CONSTANT = 2**16
_PLAIN = (
    *("abs", "add", "atan2", "ceil", "clamp", "cos", "div", "eq", "exp", "floor", "ge", "gt"),
    *("is_finite", "le", "log", "lt", "max", "min", "mul", "ne", "neg", "pow", "rem", "select_n"),
    *("sign", "sin", "sqrt", "square", "sub", "tan", "tanh"),
)
_REDUCTIONS = ("and", "max", "min", "or", "prod", "sum")


def _gather(x: jax.Array, at: jax.Array, axes: Any, sizes: Any, mode: str, fill: Any) -> jax.Array:
    return lax.gather(x, at, lax.GatherDimensionNumbers(*axes), sizes, mode=mode, fill_value=fill)


# Each operation's function, and the parameters of its primitive that follow the operands.
_OPERATIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    **{it: (getattr(lax, it), ()) for it in _PLAIN},
    **{it: (getattr(lax, f"bitwise_{it}"), ()) for it in ("and", "not", "or", "xor")},
    **{f"reduce_{it}": (getattr(lax, f"reduce_{it}"), ("axes",)) for it in _REDUCTIONS},
    "broadcast_in_dim": (lax.broadcast_in_dim, ("shape", "broadcast_dimensions")),
    "concatenate": (lambda *it: lax.concatenate(it[:-1], it[-1]), ("dimension",)),
    "convert_element_type": (lambda x, name: x.astype(_dtype(name)), ("new_dtype",)),
    "dot_general": (lax.dot_general, ("dimension_numbers",)),
    "dynamic_slice": (lambda x, *it: lax.dynamic_slice(x, it[:-1], it[-1]), ("slice_sizes",)),
    "gather": (_gather, ("dimension_numbers", "slice_sizes", "mode", "fill_value")),
    "integer_pow": (lax.integer_pow, ("y",)),
    "iota": (
        lambda name, *it: lax.broadcasted_iota(_dtype(name), *it),
        ("dtype", "shape", "dimension"),
    ),
    "reshape": (lax.reshape, ("new_sizes", "dimensions")),
    "rev": (lax.rev, ("dimensions",)),
    "slice": (lax.slice, ("start_indices", "limit_indices", "strides")),
    "squeeze": (lax.squeeze, ("dimensions",)),
    "stack": (lambda *it: jnp.stack(it[:-1], it[-1]), ("axis",)),
    "transpose": (lax.transpose, ("permutation",)),
    "unstack": (lambda x, axis, index: jnp.take(x, index, axis), ("axis",)),
}


@pytree
class Formula:
    """(h, state) -> bool. With no steps, it stands for a function that could not be listed.

    Attributes:
        arrays: Those that the function held as a pytree. They stack as a policy's do.
        shapes: Of the state's leaves.
        steps: The last gives the result. An "input" is one of h, the state's leaves and `arrays`.
    """

    arrays: tuple[jax.Array | None, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = static(default=())
    steps: tuple[Step, ...] = static(default=())

    @classmethod
    def of(
        cls,
        terminal: Terminal,
        held: Sequence[jax.ShapeDtypeStruct],
        state: State,
    ) -> "Formula":
        """Trace `terminal` on a state's shapes. `held` are those of its own leaves, unstacked."""
        arrays, structure = jax.tree.flatten(terminal)

        def call(h: jax.Array, state: State, arrays: list[jax.Array]) -> jax.Array:
            return jnp.asarray(jax.tree.unflatten(structure, arrays)(h, state), bool)

        shapes = tuple(it.shape for it in jax.tree.leaves(state))
        traced, steps = jax.make_jaxpr(call)(LEVEL, state, held), list[Step]()
        inputs = [("input", (), (at, str(it.dtype))) for at, it in enumerate(traced.in_avals)]
        try:
            _number(_expressions(traced, inputs)[0], steps, {})
        except (NotImplementedError, RecursionError):
            return cls()
        used = {settings[0] - 1 - len(shapes) for name, _, settings in steps if name == "input"}
        kept = tuple(jnp.asarray(it) if at in used else None for at, it in enumerate(arrays))
        return cls(kept, shapes, tuple(steps))

    def reads(self, state: State) -> bool:
        """Whether it can be applied to this state, or to all of its numbers as one vector."""
        sizes = [jnp.size(it) for it in jax.tree.leaves(state)]
        own = [int(np.prod(it)) for it in self.shapes]
        return bool(self.steps) and sizes in (own, [sum(own)])

    def __call__(self, h: jax.Array, state: State) -> jax.Array:
        leaves = jax.tree.leaves(state)
        if len(leaves) != len(self.shapes):
            ends = np.cumsum([np.prod(it, dtype=int) for it in self.shapes])
            leaves = jnp.split(leaves[0].ravel(), ends[:-1])
        inputs = [h, *(it.reshape(shape) for it, shape in zip(leaves, self.shapes, strict=True))]
        values: list[Any] = []
        for name, operands, settings in self.steps:
            if name in ("input", "constant"):
                source, dtype = settings
                found = [*inputs, *self.arrays][source] if name == "input" else source
                values.append(jnp.asarray(found, _dtype(dtype)))
            else:
                values.append(_OPERATIONS[name][0](*(values[it] for it in operands), *settings))
        return jnp.asarray(values[-1])


def _dtype(name: str) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(name))


def _expressions(traced: Any, inputs: Sequence[Any]) -> list[Any]:
    """Return each output of a closed jaxpr as a tree of (name, operands, settings)."""
    jaxpr = traced.jaxpr
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {
        it: _constant(value, it) for it, value in zip(jaxpr.constvars, traced.consts, strict=True)
    }

    def read(variable: Any) -> Any:
        return (
            _constant(variable.val, variable) if isinstance(variable, Literal) else known[variable]
        )

    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        operands, count = [read(it) for it in equation.invars], len(equation.outvars)
        if name in ("jit", "custom_jvp_call"):
            found = _expressions(parameters.get("jaxpr") or parameters["call_jaxpr"], operands)
        else:
            settings = _plain([parameters[it] for it in _OPERATIONS.get(name, (None, ()))[1]])
            found = [
                (name, operands, settings + (it,) * (name == "unstack")) for it in range(count)
            ]
        known.update(zip(equation.outvars, found, strict=True))
    return [read(it) for it in jaxpr.outvars]


def _constant(value: Any, variable: Any) -> Any:
    dtype = variable.aval.dtype
    if not isinstance(dtype, np.dtype) or np.size(value) > _LARGEST_CONSTANT:
        return "unlisted", (), ()
    return "constant", (), (_plain(np.asarray(value).tolist()), dtype.name)


def _plain(value: Any) -> Any:
    """Return a setting as nested tuples of what JSON holds."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, np.dtype | lax.GatherScatterMode):
        return value.name.lower()
    return value.item() if isinstance(value, np.generic) else value


def _number(expression: Any, steps: list[Step], numbers: dict[int, int]) -> int:
    """Append the steps that an expression needs, each once, and return the number of its own."""
    if id(expression) not in numbers:
        name, operands, settings = expression
        if name not in (*_OPERATIONS, "input", "constant"):
            raise NotImplementedError(name)
        steps.append((name, tuple([_number(it, steps, numbers) for it in operands]), settings))
        numbers[id(expression)] = len(steps) - 1
    return numbers[id(expression)]
