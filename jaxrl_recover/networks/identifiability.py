"""Whether a network with a redundant unit is identifiable from its samples.

A kink with every sample on one side leaves no trace, and two with no sample between them look like
one. Either way the fitted network has a unit to spare. Some kink could always hide, so the test
measures the share of plausible kinks that would.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.networks.model import DeepNetwork, Network
from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.numerics.chunks import over_rows

_BLOCK, _BLOCKS = 32, 32  # Kinks that are tried.
_TOLERATED = 0.005  # The share of them that may hide.
_OFFSET = 1.5  # A plausible kink is within this many deviations of the inputs' mean.
_ON_KINK = 32  # Units in the last place.
_WIDE_GAP = 15  # It should have held this many samples. By chance, a gap holds two.


def from_kinks(model: Network | DeepNetwork, x: Float[Array, "n d"]) -> Float[Array, "n kinks"]:
    """Return how far each preactivation is past each kink of its unit."""
    z = model.preactivations(x)
    return jnp.hstack([z - kink for kink in model.act.kinks])


def has_spare_unit(model: Network | DeepNetwork, x: Float[Array, "n d"]) -> Bool[Array, ""]:
    """Return whether the units split the samples in fewer ways than there are units."""
    signs = _kink_signs(model, x)
    return jnp.triu(_split_alike(_compare(signs, signs)), 1).any()


@compiled(level=1)
def is_ambiguous(
    key: jax.Array,
    model: Network,
    x: Float[Array, "n d"],
    fresh: Float[Array, "m d"],
    needed: Bool[Array, ""],
) -> Bool[Array, ""]:
    """Return whether kinks could lie where `x` does not show them and `fresh` does, if `needed`."""
    mean, linear = fresh.mean(axis=0), model.b is None and not any(model.act.kinks)
    scale = nonzero(rms(fresh if linear else fresh - mean, axis=0))
    on_data, on_fresh = _kink_signs(model, x), _kink_signs(model, fresh)

    def add_hidden(block: jax.Array, count: jax.Array) -> jax.Array:
        normal_key, offset_key = jax.random.split(jax.random.fold_in(key, block))
        normals = jax.random.normal(normal_key, (len(scale), _BLOCK), x.dtype) / scale[:, None]
        offsets = jnp.zeros(_BLOCK, x.dtype)
        if not linear:
            shifts = jax.random.uniform(offset_key, (_BLOCK,), x.dtype, -_OFFSET, _OFFSET)
            offsets = mean @ normals + shifts * rms((fresh - mean) @ normals, axis=0)

        def agreement(x: jax.Array, signs: jax.Array) -> tuple[jax.Array, jax.Array]:
            return _compare(signs, jnp.sign(x @ normals - offsets))

        unseen = _split_alike(over_rows(agreement, x, on_data))
        harmless = _split_alike(agreement(fresh, on_fresh))
        return count + jnp.sum(unseen.any(axis=0) & ~harmless.any(axis=0), dtype=jnp.int32)

    hidden = jax.lax.fori_loop(0, jnp.where(needed, _BLOCKS, 0), add_hidden, jnp.int32(0))
    return needed & (
        (hidden > int(_TOLERATED * _BLOCK * _BLOCKS)) | _has_loose_kink(model, x, fresh)
    )


def _has_loose_kink(
    model: Network, x: Float[Array, "n d"], fresh: Float[Array, "m d"]
) -> Bool[Array, ""]:
    """Return whether the samples leave some kink's place open.

    A kink amid a wide gap may stand for two, and one beyond all the samples may be anywhere there.
    """
    seen, wanted = from_kinks(model, x), from_kinks(model, fresh)
    below = seen.max(axis=0, where=seen <= 0, initial=-jnp.inf)
    above = seen.min(axis=0, where=seen > 0, initial=jnp.inf)
    inside = jnp.sum((below < wanted) & (wanted < above), axis=0)
    slides = model.act.degree is None or (model.b is not None and model.act.degree == 1)
    wide = inside > int(_WIDE_GAP * (len(fresh) / len(x) + 0.5))
    return jnp.any(wide | slides & jnp.isinf(above - below) & (inside > 0))


def _kink_signs(model: Network | DeepNetwork, x: Float[Array, "n d"]) -> Float[Array, "n columns"]:
    """Return each input's sign at each kink, after a first column of ones for no kink.

    It is 0 on the kink, where the origin and other discrete inputs often lie.
    """
    z = from_kinks(model, x)
    margin = _ON_KINK * jnp.finfo(z.dtype).eps * jnp.abs(z).max(axis=0)
    signs = jnp.where(jnp.abs(z) > margin, jnp.sign(z), (margin == 0).astype(z.dtype))
    return jnp.pad(signs, ((0, 0), (1, 0)), constant_values=1)


def _compare(
    first: Float[Array, "n a"], second: Float[Array, "n b"]
) -> tuple[Float[Array, "a b"], Float[Array, "a b"]]:
    """Return for each pair of columns of signs their agreements less disagreements, and the sum."""
    return first.T @ second, jnp.abs(first).T @ jnp.abs(second)


def _split_alike(comparison: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Return whether each pair of compared kinks splits the samples alike, facing either way."""
    return jnp.abs(comparison[0]) >= comparison[1]
