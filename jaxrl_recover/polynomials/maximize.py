"""The exact maximum of a polynomial of degree 1 or 2, on features affine in the action."""

import jax
import jax.numpy as jnp

from jaxrl_recover.actions import ActionSet, Ball, Box, Unbounded
from jaxrl_recover.numerics.arrays import nonzero
from jaxrl_recover.numerics.box_quadratic import maximize_on_box
from jaxrl_recover.numerics.quadratic import Quadratic, maximize_on_ball, maximize_unbounded
from jaxrl_recover.recovery.family import Maximum, Model
from jaxrl_recover.tracing import compiled

# By the float type's size: the share of a recovered model's size that may be round-off.
_ROUND_OFF = {4: 4e-6, 8: 1e-12}


@compiled("degree")
def maximize_polynomial(
    model: Model, degree: int, offset: jax.Array, slope: jax.Array, actions: ActionSet
) -> Maximum | None:
    """Maximise `model(offset + slope @ action)`. None for a degree that needs ascent."""
    if degree > 2:
        return None
    gradient, curve = jax.linearize(jax.grad(model), offset)
    hessian = jax.vmap(curve)(slope.T) @ slope
    quadratic = Quadratic(gradient @ slope, (hessian + hessian.T) / 2)
    finite = jnp.isfinite(quadratic.gradient).all() & jnp.isfinite(hessian).all()
    if isinstance(actions, Ball):
        return Maximum(maximize_on_ball(quadratic, actions.radius), finite, jnp.bool_(True))
    if isinstance(actions, Box):
        action, proved = maximize_on_box(quadratic, actions.low, actions.high)
        return Maximum(action, proved & finite, jnp.bool_(True))
    if not isinstance(actions, Unbounded):
        return None
    # In units that move the features by 1, so that one threshold serves every coordinate.
    units = 1 / nonzero(jnp.linalg.norm(slope, axis=0))
    scaled = Quadratic(quadratic.gradient * units, quadratic.hessian * units * units[:, None])
    # Where Q ignores an action, the recovered slope and curvature are round-off of the rest.
    across = jnp.cos(jnp.arange(len(offset), dtype=offset.dtype))
    size = jnp.abs(model(0 * offset)) + jnp.max(jnp.abs(gradient) + jnp.abs(curve(across)))
    point, bounded = maximize_unbounded(scaled, _ROUND_OFF[offset.dtype.itemsize] * size)
    return Maximum(units * point, bounded & finite, bounded | ~finite)
