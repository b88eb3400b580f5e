"""How a maximiser moves with its objective and its set: the derivative of the KKT conditions.

It stays on the bounds and the kinks that it lies on. At a kink, the envelope theorem's shortcut of
holding the action still would be wrong, even for the value.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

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
        sides: For each entry, -1 or 1 if it is on the low or the high bound of a `Box`, else 0.
        scales: For each kink and for a `Ball`'s surface, 0 if the action is not on it. Otherwise
            it turns that constraint into a distance.
    """

    model: Model
    features: Callable[[jax.Array], jax.Array]
    actions: ActionSet
    sides: jax.Array
    scales: jax.Array

    def action(self, free: jax.Array) -> jax.Array:
        if not isinstance(self.actions, Box):
            return free
        bounds = jnp.where(self.sides < 0, self.actions.low, self.actions.high)
        return jnp.where(self.sides == 0, free, bounds.astype(free.dtype))

    def value(self, free: jax.Array) -> jax.Array:
        return self.model(self.features(self.action(free)))

    def constraints(self, free: jax.Array) -> jax.Array:
        parts = _kinks(self.model, self.features(self.action(free)))
        if isinstance(self.actions, Ball):
            parts.append((free @ free - jnp.asarray(self.actions.radius, free.dtype) ** 2)[None])
        return self.scales * jnp.concatenate([free[:0], *parts]).astype(free.dtype)

    def __call__(self, unknowns: jax.Array) -> jax.Array:
        """The Lagrangian's gradient, in the free entries and the multipliers."""

        def lagrangian(unknowns: jax.Array) -> jax.Array:
            free, multipliers = jnp.split(unknowns, [len(self.sides)])
            return self.value(free) - multipliers @ self.constraints(free)

        return jax.grad(lagrangian)(unknowns)


def _kinks(model: Model, x: jax.Array) -> list[jax.Array]:
    """The values whose sign changes the model's slope."""
    if isinstance(model, DeepNetwork):
        z = model.preactivations(x)
        return [z, *above] if (above := _kinks(model.top, model.act(z))) else []
    kinked = isinstance(model, Network) and model.act.kinked_part and model.act.degree == 1
    return [model.preactivations(x)] if kinked else []


def follow_maximum(
    best: jax.Array, model: Model, features: Callable[[jax.Array], jax.Array], actions: ActionSet
) -> jax.Array:
    """Return `best`, a local maximum of `model(features(action))`, as a function of the others.

    It does not move along a direction in which the objective is flat. Its derivative is NaN if it
    is not stationary, as at a kink that no built-in network accounts for.
    """
    known, solver, (sides, scales) = _examine(
        *jax.lax.stop_gradient((best, model, features, actions))
    )
    face = _Face(model, features, actions, sides, scales)
    return face.action(root(face, known, solver)[: len(best)])


def _examine(
    best: jax.Array, model: Model, features: Callable[[jax.Array], jax.Array], actions: ActionSet
) -> tuple[jax.Array, Partial, PyTree]:
    """Return the action with its multipliers, a solver for its KKT system, and its face."""
    resolution, sides = jnp.finfo(best.dtype).eps, jnp.zeros_like(best)
    radius = getattr(actions, "radius", 0 if isinstance(actions, Box) else 1)
    size = jnp.linalg.norm(best) + jnp.asarray(radius, best.dtype)
    one = jnp.ones((), best.dtype)
    if isinstance(actions, Box):
        margins = 8 * resolution * jnp.maximum(jnp.abs(actions.low), jnp.abs(actions.high))
        low, high = best <= actions.low + margins, best >= actions.high - margins
        uphill = jnp.sign(jax.grad(lambda it: model(features(it)))(best))
        sides = jnp.where(low & high, uphill > 0, high)
        sides = jnp.where(low | high, jnp.where(sides, one, -one), 0)
        size += jnp.linalg.norm((actions.high - actions.low).astype(best.dtype))
    size = nonzero(size).astype(best.dtype)
    near, every = resolution ** (2 / 3) * size, _Face(model, features, actions, sides, one)
    normals = jax.jacrev(every.constraints)(best)
    lengths = jnp.linalg.norm(normals, axis=1)
    active = jnp.abs(every.constraints(best)) < near * lengths
    scales = jnp.where(active, 1 / nonzero(lengths), 0)
    face, normals = _Face(model, features, actions, sides, scales), scales[:, None] * normals
    inverse = jnp.linalg.pinv(normals, rtol=resolution**0.5) if len(normals) else normals.T
    # A little to one side of each kink, so that round-off does not choose between its slopes.
    point = best + inverse @ (jnp.where(active, near, 0) - face.constraints(best))
    gradient, curve = jax.linearize(jax.grad(face.value), point)
    multipliers = gradient @ inverse

    probe = unit_rows(fixed_probes(best.shape, best.dtype))
    x, reach = jax.jvp(features, (point,), (probe,))
    slope = jnp.linalg.norm(reach) * jnp.linalg.norm(jax.grad(model)(x))
    slope += size * jnp.linalg.norm(curve(probe))
    stationary = jnp.linalg.norm(gradient - multipliers @ normals) <= resolution**0.25 * slope
    solver = Partial(_solve, normals, inverse, 100 * resolution * slope / size, stationary)
    return jnp.concatenate([point, multipliers]), solver, (sides, scales)


def _solve(
    normals: jax.Array,
    inverse: jax.Array,
    flat: jax.Array,
    stationary: jax.Array,
    system: VectorMap,
    target: jax.Array,
) -> jax.Array:
    """Meet the constraints, then find the best move along them, and then the multipliers."""
    count, dim = normals.shape
    forces, shifts = jnp.split(target, [dim])

    def curve(move: jax.Array) -> jax.Array:
        return system(jnp.pad(move, (0, count)))[:dim]

    def along(move: jax.Array) -> jax.Array:
        return move - inverse @ (normals @ move)

    move = -inverse @ shifts
    left = curve(move) - forces
    move += conjugate_gradients(
        lambda it: -along(curve(along(it))), along(left), scale=jnp.linalg.norm(left), flat=flat
    )
    solution = jnp.concatenate([move, (curve(move) - forces) @ inverse])
    return jnp.where(stationary | jnp.all(target == 0), solution, jnp.nan)
