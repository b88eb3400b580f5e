"""Stratified draws of any noise, by randomised quasi-Monte Carlo on the bits that it is made from.

A key gives random words, from which `step` makes its noise. Draw number k takes the exclusive or of
those words with a fixed mask, so it has the law of a plain draw. The masks are scrambled Sobol'
points and their complements. So a uniform is stratified, and a normal z is paired with -z.

The first 2^m masks are closed under exclusive or. So, given the set of the first 2^m draws, each of
them is as likely as any other to be draw number 0.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from jaxtyping import Array, Int, UInt32

from jaxrl_recover.mdp.noise import Noise
from jaxrl_recover.numerics.arrays import is_key

MOST_DRAWS = 2**16
_MOST_COLUMNS = 2**12  # Further words use the columns of the Sobol' points again.


class Seed(NamedTuple):
    """A key's random words, and the column of the masks that each word takes."""

    words: UInt32[Array, "... words"]
    columns: Int[Array, "... words"]


class QuasiRandom(NamedTuple):
    """The two halves of a draw: from a key to its words, and from words to the noise."""

    size: int
    words: Callable[[jax.Array], UInt32[Array, " words"]]
    noise: Callable[[UInt32[Array, " words"]], Noise]

    @classmethod
    def of(cls, draw: Callable[[jax.Array], Noise]) -> "QuasiRandom | None":
        """Divide the `draw` of `split_step`, or return None if some use of a key is out of reach.

        To mask only some of a key's uses, and not one in a loop, could change their joint law.
        """
        closed = jax.make_jaxpr(draw)(jax.random.key(0))
        jaxpr, drawn, others = closed.jaxpr, list[Any](), []
        keys, random = set(jaxpr.invars), set[Var]()  # What the key gives, and what its words give.
        for equation in jaxpr.eqns:
            inputs, outputs = (
                [it for it in equation.invars if isinstance(it, Var)],
                equation.outvars,
            )
            if keys.isdisjoint(inputs):
                others.append(equation)
                random.update([] if random.isdisjoint(inputs) else outputs)
            elif equation.primitive.name == "random_bits" and equation.params["bit_width"] >= 32:
                drawn += outputs
                random.update(outputs)
            elif all(is_key(it.aval) for it in outputs) and random.isdisjoint(inputs):
                keys.update(outputs)
            else:
                return None
        sizes = [it.aval.size * it.aval.dtype.itemsize // 4 for it in drawn]
        if not sum(sizes):
            return None
        first, second = jaxpr.replace(outvars=drawn), jaxpr.replace(invars=drawn, eqns=others)

        def words(key: jax.Array) -> jax.Array:
            found = jax.core.eval_jaxpr(first, closed.consts, key)
            return jnp.concatenate([_as_words(it).ravel() for it in found])

        def noise(words: jax.Array) -> Noise:
            parts = jnp.split(words, np.cumsum(sizes)[:-1])
            given = (_from_words(part, it.aval) for part, it in zip(parts, drawn, strict=True))
            return jax.core.eval_jaxpr(second, closed.consts, *given)

        return cls(sum(sizes), words, noise)

    def seed(self, key: jax.Array) -> Seed:
        """Return a key's words. Equal ones come from a key that is used twice, and stay equal."""
        words = self.words(key)
        if self.size == 1:
            return Seed(words, jnp.zeros(1, jnp.int32))
        order = jnp.argsort(words, stable=True).astype(jnp.int32)
        return Seed(words, order[jnp.searchsorted(words[order], words)])


def masks(number: Int[Array, ""], columns: int) -> UInt32[Array, " columns"]:
    """Return the mask of a draw. That of draw 0 changes nothing, and that of draw 1 inverts."""
    basis = _basis(min(columns, _MOST_COLUMNS))
    digits = (number.astype(jnp.int32) >> np.arange(len(basis), dtype=np.int32)) & 1
    mask = jnp.bitwise_xor.reduce(jnp.where(digits[:, None] == 1, basis, 0))
    return jnp.resize(mask, (columns,))


@functools.cache
def _basis(columns: int) -> UInt32[np.ndarray, "digits columns"]:
    """Return the mask for each binary digit of a draw's number."""
    from scipy.stats import qmc  # It takes half a second to import.

    # Scrambling also varies the low bits, which are those that decide a random integer.
    sobol, points = qmc.Sobol(columns, bits=32, seed=0), []
    for number in (0, *2 ** np.arange(MOST_DRAWS.bit_length() - 2)):
        if skipped := int(number) - sobol.num_generated:
            sobol.fast_forward(skipped)
        points.append((sobol.random(1)[0] * 2**32).astype(np.uint32))
    return np.vstack([np.full(columns, 2**32 - 1, np.uint32), np.array(points[1:]) ^ points[0]])


def _as_words(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.uint32)


def _from_words(words: jax.Array, like: Any) -> jax.Array:
    halves = (2,) if like.dtype.itemsize == 8 else ()
    return jax.lax.bitcast_convert_type(words.reshape(*like.shape, *halves), like.dtype)
