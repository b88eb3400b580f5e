"""How a maximiser moves with its objective and its set: the derivative of the KKT conditions.

It stays on the bounds and the kinks that it lies on. At a kink, the envelope theorem's shortcut of
holding the action still would be wrong, even for the value.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import PyTree, pytree
from jaxrl_recover.actions import ActionSet, Ball, Box
from jaxrl_recover.networks.model import DeepNetwork, Network
from jaxrl_recover.numerics.arrays import fixed_probes, nonzero, unit_rows
from jaxrl_recover.numerics.implicit import VectorMap, root
from jaxrl_recover.numerics.krylov import conjugate_gradients
from jaxrl_recover.recovery.family import Model


@pytree
class _Face:
    """The problem of maximising `model(features(action))`, with its active constraints fixed.

    Attributes:
        signs: For each entry, -1 or 1 if it is on the low or the high bound of a `Box`, else 0.
        scales: For each kink and for a `Ball`'s surface, 0 if the action is not on it. Otherwise
            it turns that constraint into a distance.
    """

    model: Model
    features: Callable[[Array], Array]
    actions: ActionSet
    signs: Float[Array, " m"]
    scales: Float[Array, " constraints"]

    def action(self, free: Float[Array, " m"]) -> Float[Array, " m"]:
        """Return the action with the entries that are on a bound put there."""
        if not isinstance(self.actions, Box):
            return free
        bounds = jnp.where(self.signs < 0, self.actions.low, self.actions.high)
        return jnp.where(self.signs == 0, free, bounds.astype(free.dtype))

    def value(self, free: Float[Array, " m"]) -> Float[Array, ""]:
        return self.model(self.features(self.action(free)))

    def constraints(self, free: Float[Array, " m"]) -> Float[Array, " constraints"]:
        """Return the scaled distance from each kink, and from a ball's surface."""
        parts = _kinks(self.model, self.features(self.action(free)))
        if isinstance(self.actions, Ball):
            parts.append((free @ free - jnp.asarray(self.actions.radius, free.dtype) ** 2)[None])
        return self.scales * jnp.concatenate([free[:0], *parts]).astype(free.dtype)

    def __call__(self, unknowns: Float[Array, " k"]) -> Float[Array, " k"]:
        """Return the Lagrangian's gradient, in the free entries and the multipliers."""

        def lagrangian(unknowns: Array) -> Array:
            free, multipliers = jnp.split(unknowns, [len(self.signs)])
            return self.value(free) - multipliers @ self.constraints(free)

        return jax.grad(lagrangian)(unknowns)


def _kinks(model: Model, x: Float[Array, " d"]) -> list[Array]:
    """Return the preactivations whose sign changes the model's slope."""
    if isinstance(model, DeepNetwork):
        z = model.preactivations(x)
        return [z, *above] if (above := _kinks(model.top, model.act(z))) else []
    kinked = isinstance(model, Network) and model.act.kinked_part and model.act.degree == 1
    return [model.preactivations(x)] if kinked else []


def follow_maximum(
    best: Float[Array, " m"], model: Model, features: Callable[[Array], Array], actions: ActionSet
) -> Float[Array, " m"]:
    """Return `best`, a local maximum of `model(features(action))`, as a function of the others.

    It does not move along a direction in which the objective is flat. Its derivative is NaN if it
    is not stationary, as at a kink that no built-in network accounts for.
    """
    known, solver, (signs, scales) = _find_face(
        *jax.lax.stop_gradient((best, model, features, actions))
    )
    face = _Face(model, features, actions, signs, scales)
    return face.action(root(face, known, solver)[: len(best)])


def _find_face(
    best: Float[Array, " m"], model: Model, features: Callable[[Array], Array], actions: ActionSet
) -> tuple[Float[Array, " k"], Partial, PyTree]:
    """Return the action with its multipliers, a solver for its KKT system, and its face."""
    resolution, signs = jnp.finfo(best.dtype).eps, jnp.zeros_like(best)
    radius = getattr(actions, "radius", 0 if isinstance(actions, Box) else 1)
    size = jnp.linalg.norm(best) + jnp.asarray(radius, best.dtype)
    one = jnp.ones((), best.dtype)
    if isinstance(actions, Box):
        margins = 8 * resolution * jnp.maximum(jnp.abs(actions.low), jnp.abs(actions.high))
        low, high = best <= actions.low + margins, best >= actions.high - margins
        uphill = jnp.sign(jax.grad(lambda it: model(features(it)))(best))
        on_high = jnp.where(low & high, uphill > 0, high)
        signs = jnp.where(low | high, jnp.where(on_high, one, -one), 0)
        size += jnp.linalg.norm((actions.high - actions.low).astype(best.dtype))
    size = nonzero(size).astype(best.dtype)
    near, unscaled = resolution ** (2 / 3) * size, _Face(model, features, actions, signs, one)
    normals = jax.jacrev(unscaled.constraints)(best)
    lengths = jnp.linalg.norm(normals, axis=1)
    active = jnp.abs(unscaled.constraints(best)) < near * lengths
    scales = jnp.where(active, 1 / nonzero(lengths), 0)
    face, normals = _Face(model, features, actions, signs, scales), scales[:, None] * normals
    inverse = jnp.linalg.pinv(normals, rtol=resolution**0.5) if len(normals) else normals.T
    # The point is a little to one side of each kink, so that round-off does not choose its slope.
    point = best + inverse @ (jnp.where(active, near, 0) - face.constraints(best))
    gradient, hessian_product = jax.linearize(jax.grad(face.value), point)
    multipliers = gradient @ inverse

    probe = unit_rows(fixed_probes(best.shape, best.dtype))
    x, sensitivity = jax.jvp(features, (point,), (probe,))
    slope = jnp.linalg.norm(sensitivity) * jnp.linalg.norm(jax.grad(model)(x))
    slope += size * jnp.linalg.norm(hessian_product(probe))
    stationary = jnp.linalg.norm(gradient - multipliers @ normals) <= resolution**0.25 * slope
    solver = Partial(_solve, normals, inverse, 100 * resolution * slope / size, stationary)
    return jnp.concatenate([point, multipliers]), solver, (signs, scales)


def _solve(
    normals: Float[Array, "constraints m"],
    inverse: Float[Array, "m constraints"],
    flat: Float[Array, ""],
    stationary: Bool[Array, ""],
    system: VectorMap,
    target: Float[Array, " k"],
) -> Float[Array, " k"]:
    """Solve the KKT system: meet the constraints, move along them, and find the multipliers."""
    count, dim = normals.shape
    forces, shifts = jnp.split(target, [dim])

    def hessian_product(move: Array) -> Array:
        return system(jnp.pad(move, (0, count)))[:dim]

    def project(move: Array) -> Array:
        return move - inverse @ (normals @ move)

    move = -inverse @ shifts
    left = hessian_product(move) - forces
    move += conjugate_gradients(
        lambda it: -project(hessian_product(project(it))),
        project(left),
        scale=jnp.linalg.norm(left),
        flat=flat,
    )
    solution = jnp.concatenate([move, (hessian_product(move) - forces) @ inverse])
    return jnp.where(stationary | jnp.all(target == 0), solution, jnp.nan)
