"""Antithetic draws of any noise, by inverting the random bits that it is made from.

Inverted bits are as random as the original ones, so the law is the same. A uniform u becomes
1 - u and a normal z becomes -z, so a pair's mean has no error from terms that are odd in them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxrl_recover.mdp.noise import Noise

Draw = Callable[[jax.Array], Noise]
"""key -> noise, with no inner `jit`, as `split_step` gives it."""


def mirrored(draw: Draw) -> Draw | None:
    """Return the function that gives the antithetic noise for the same key.

    It is None if a key is also read out of reach, as in a loop. To invert only some of a key's
    uses could change their joint law.
    """
    closed, equations = jax.make_jaxpr(draw)(jax.random.key(0)), []
    for equation in closed.jaxpr.eqns:
        if equation.primitive.name == "random_bits":
            bits = Var(equation.outvars[0].aval)
            inversion = equation.replace(primitive=jax.lax.not_p, invars=[bits], params={})
            equations += [equation.replace(outvars=[bits]), inversion]
        elif any(map(_is_key, equation.invars)) and not all(map(_is_key, equation.outvars)):
            return None
        else:
            equations.append(equation)
    jaxpr = closed.jaxpr.replace(eqns=equations)
    return lambda key: jax.core.eval_jaxpr(jaxpr, closed.consts, key)


def _is_key(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)
