"""Reading from a function's operations whether its results are continuous in some arguments."""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

# Their results are floats, and can jump. So can any integer or bool that comes from a float.
_DISCONTINUOUS = frozenset({"floor", "ceil", "round", "sign", "rem", "atan2", "reduce_precision"})
_OWN_DERIVATIVE = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Dependence(enum.IntEnum):
    """How a value depends on the arguments. `jnp.where` may jump, even if its two sides meet."""

    NONE = 0
    CONTINUOUS = 1
    MAY_JUMP = 2


def propagate(jaxpr: Jaxpr, inputs: Sequence[Dependence]) -> list[Dependence]:
    """Return the dependence of each output, given that of each input.

    Code that sets its own derivative, by a custom rule or by `stop_gradient`, is taken at its word.
    """
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Dependence]:
        none = Dependence.NONE
        return [known.get(atom, none) if isinstance(atom, Var) else none for atom in atoms]

    for equation in jaxpr.eqns:
        strongest = max(read(equation.invars), default=Dependence.NONE)
        known.update(zip(equation.outvars, _through(equation, strongest), strict=True))
    return read(jaxpr.outvars)


def _through(equation: JaxprEqn, strongest: Dependence) -> list[Dependence]:
    """Return the dependence of an operation's results, given the strongest of its operands'."""
    name, results = equation.primitive.name, equation.outvars
    if name == "stop_gradient":
        return [Dependence.NONE] * len(results)
    if strongest != Dependence.CONTINUOUS:
        return [strongest] * len(results)
    bodies = [] if name in _OWN_DERIVATIVE else list(jaxprs_in_params(equation.params))
    # Within a loop or a branch, any float may be the one that depends on the arguments.
    inner = (propagate(body, _floats_only(body.invars)) for body in bodies)
    sorts_others = name == "sort" and len(results) > 1
    if (
        name in _DISCONTINUOUS
        or sorts_others
        or any(Dependence.MAY_JUMP in outputs for outputs in inner)
    ):
        return [Dependence.MAY_JUMP] * len(results)
    return _floats_only(results, Dependence.NONE if bodies else Dependence.MAY_JUMP)


def _floats_only(
    variables: Sequence[Any], others: Dependence = Dependence.NONE
) -> list[Dependence]:
    """Return CONTINUOUS for each variable that holds floats, and `others` for the rest."""
    dtypes = (getattr(variable.aval, "dtype", bool) for variable in variables)
    return [
        Dependence.CONTINUOUS if jnp.issubdtype(dtype, jnp.inexact) else others for dtype in dtypes
    ]
