"""An upper bound on what any actions gain over the policy's on one path, after their penalty.

The gain is concave, so its tangent plane at any feasible sequence lies above it. The plane stays
above it when the slack of a limit is added, times a multiplier that is not negative. So does any
average of such planes, and a plane's maximum is easy to bound. The ascent only chooses where the
planes touch, so the bound holds however early it stops.

The ascent circles a kink. Its steps then add up to nearly nothing, and so do the slopes of the
planes that it met, weighted as in those steps.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Ball, Box
from jaxrl_recover.bounds.penalties import PolicyPaths
from jaxrl_recover.mdp.limits import ends, is_empty
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.rollouts import discount_over
from jaxrl_recover.mdp.simulator import Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import all_finite, choose, nonzero, take, unit_rows
from jaxrl_recover.solving.concavity import ROUND_OFF

STAGES = 8
# The first stage's step, in widths of the feasible intervals, and each later one's share of it.
_FIRST_STEP, _DECAY = 0.1, 0.5
_MOMENTUM = 0.85


class Gains(NamedTuple):
    """For each path."""

    most: jax.Array  # No sequence gains more. It is infinite if no plane was finite.
    reached: jax.Array  # Some sequence gains this.
    contradicted: jax.Array  # A sequence lay above a plane, so the gain is not concave.
    round_off: jax.Array


class _Plane(NamedTuple):
    """No feasible actions gain more than `offset + slopes . (actions - the policy's)`."""

    offset: jax.Array
    slopes: jax.Array  # (H, dim)

    def at(self, departures: jax.Array) -> jax.Array:
        return self.offset + jnp.sum(self.slopes * departures)


class _FeasiblePoint(NamedTuple):
    """A feasible sequence."""

    departures: jax.Array  # (H, dim). From the policy's actions.
    gain: jax.Array
    plane: _Plane
    size: jax.Array  # Of the terms that the gain and the plane add up.


class _Climb(NamedTuple):
    wanted: jax.Array  # (H, dim). The actions, before they are clipped to their limits.
    velocity: jax.Array
    last: _FeasiblePoint  # The latest that was finite.
    reached: jax.Array
    contradicted: jax.Array
    mean: _Plane  # Over the stage.
    weight: jax.Array


@compiled("dtype", level=1)
def bound_gains(
    key: jax.Array,
    sim: Simulator,
    own: PolicyPaths,
    prices: jax.Array,
    iterations: np.int32,
    dtype: np.dtype,
) -> Gains:
    """Climb on each path, for so many `iterations` in each of `STAGES` with ever smaller steps."""

    def one(key: jax.Array, own: PolicyPaths, prices: jax.Array) -> Gains:
        return _climb(key, _Path(sim, own, prices, dtype), iterations)

    return jax.vmap(one, (0, 1, 1))(jax.random.split(key, prices.shape[1]), own, prices)


def _climb(key: jax.Array, path: "_Path", iterations: np.int32) -> Gains:
    dtype, start, units = path.dtype, path.own.actions, path.widths()
    # At a tie, such as a clip's on the boundary, JAX's derivative need not be a supergradient.
    # So the planes touch at random points just inside the limits.
    margins = jnp.finfo(dtype).eps ** 0.6 * jax.random.uniform(key, start.shape, dtype, 0.25, 1)
    zero, earned = jnp.zeros((), dtype), jnp.abs(path.own.rewards).sum()
    floor = jnp.finfo(dtype).eps * earned + jnp.finfo(dtype).tiny ** 0.25

    def iterate(step: jax.Array, count: jax.Array, number: jax.Array, climb: _Climb) -> _Climb:
        point, last = path.visit(climb.wanted, margins), climb.last
        norm = jnp.linalg.norm(units * point.plane.slopes)
        finite = all_finite((point, norm))
        point = choose(finite, point, last)
        excess = jnp.maximum(
            point.gain - last.plane.at(point.departures),
            last.gain - point.plane.at(last.departures),
        )
        tolerance = ROUND_OFF * jnp.finfo(dtype).eps * (point.size + last.size + earned)

        rate = jnp.where(finite, 1 / (norm + floor), 0)
        velocity = _MOMENTUM * climb.velocity + step * rate * units**2 * point.plane.slopes
        wanted = jax.vmap(path.sim.actions.project)(climb.wanted + velocity).astype(dtype)
        # A taper keeps the ends of the stage, where the circling is cut off, out of the mean.
        weight = rate * jnp.sin(jnp.pi * (number.astype(dtype) + 0.5) / count.astype(dtype)) ** 2
        share = weight / nonzero(climb.weight + weight)
        mean = jax.tree.map(
            lambda old, new: (1 - share) * old + share * new, climb.mean, point.plane
        )
        return _Climb(
            jnp.where(finite, wanted, start + last.departures),
            jnp.where(finite, velocity, 0),
            point,
            jnp.fmax(climb.reached, point.gain),
            climb.contradicted | (excess > tolerance),
            choose(finite, mean, climb.mean),
            climb.weight + weight,
        )

    def stage(climb: _Climb, plan: tuple[jax.Array, jax.Array]) -> tuple[_Climb, jax.Array]:
        climb = climb._replace(mean=_Plane(zero, 0 * start), weight=zero)
        climb = jax.lax.fori_loop(jnp.int32(0), plan[1], partial(iterate, *plan), climb)
        most = path.highest(climb.mean, start + climb.last.departures, margins)
        return climb, jnp.where((climb.weight > 0) & jnp.isfinite(most), most, jnp.inf)

    blank = _FeasiblePoint(0 * start, zero, _Plane(zero + jnp.inf, 0 * start), zero)
    no = jnp.bool_(False)
    first = _Climb(start + margins * units, 0 * start, blank, zero, no, blank.plane, zero)
    # Before the stages comes the plane at the policy's own actions, which is flat if they are best.
    steps = jnp.append(zero, _FIRST_STEP * _DECAY ** jnp.arange(STAGES, dtype=dtype))
    end, bounds = jax.lax.scan(stage, first, (steps, jnp.where(steps > 0, iterations, 1)))
    round_off = jnp.finfo(dtype).eps * (end.last.size + earned)
    contradicted = end.contradicted | (end.reached > bounds.min() + ROUND_OFF * round_off)
    return Gains(jnp.maximum(bounds.min(), end.reached), end.reached, contradicted, round_off)


class _Path(NamedTuple):
    """One path's inner problem. `own` and `prices` are (H, ...)."""

    sim: Simulator
    own: PolicyPaths
    prices: jax.Array
    dtype: np.dtype

    def widths(self) -> jax.Array:
        """Return the usual width of each entry's feasible interval, (dim,)."""
        actions = self.sim.actions
        if isinstance(actions, Ball):
            return jnp.full(actions.dim, 2 * jnp.asarray(actions.radius, self.dtype))
        levels = jnp.arange(self.sim.horizon, dtype=jnp.int32)
        assert isinstance(actions, Box)
        low, high = jax.vmap(self._ends)(levels, self.own.states)
        whole = (actions.high - actions.low).astype(self.dtype)
        return jnp.maximum((high - low).mean(axis=0), whole / 100)

    def visit(self, wanted: jax.Array, margins: jax.Array) -> _FeasiblePoint:
        """Return the feasible sequence that `wanted` is clipped to, with its plane."""

        def gain(wanted: jax.Array, probe: jax.Array) -> PyTree:
            actions, rewards = self._play(wanted, margins, probe, anywhere=False)
            charges = self.prices * (actions - self.own.actions)
            return jnp.sum(rewards - self.own.rewards) - charges.sum(), (actions, rewards)

        differentiated = jax.value_and_grad(gain, (0, 1), has_aux=True)
        (value, (actions, rewards)), (slopes, slacks) = differentiated(wanted, 0 * margins)
        departures, sizes = actions - self.own.actions, jnp.abs(actions) + jnp.abs(self.own.actions)
        offset = value + slacks.sum() - jnp.sum(slopes * departures)
        size = jnp.abs(rewards).sum() + jnp.sum((jnp.abs(slopes) + jnp.abs(self.prices)) * sizes)
        return _FeasiblePoint(departures, value, _Plane(offset, slopes), size)

    def highest(self, plane: _Plane, near: jax.Array, margins: jax.Array) -> jax.Array:
        """Bound the plane's maximum, with the limits linearised at the feasible sequence `near`."""
        actions, slopes, origin = self.sim.actions, plane.slopes, self.own.actions
        if isinstance(actions, Ball):
            return plane.at(actions.radius * unit_rows(slopes) - origin).astype(self.dtype)
        assert isinstance(actions, Box)
        corner = jnp.where(slopes > 0, actions.high, actions.low).astype(self.dtype)
        if self.sim.limits is None:
            return plane.at(corner - origin)

        def height(probe: jax.Array) -> jax.Array:
            return plane.at(self._play(near, margins, probe, anywhere=True)[0] - origin)

        value, slacks = jax.value_and_grad(height)(0 * margins)
        return jnp.fmin(value + slacks.sum(), plane.at(corner - origin))

    def _play(
        self, wanted: jax.Array, margins: jax.Array, probe: jax.Array, anywhere: bool
    ) -> tuple[jax.Array, jax.Array]:
        """Return the clipped actions, and their rewards, which are NaN where limits are empty.

        The gradient in `wanted` is the Lagrangian's. That in `probe` is each multiplier times its
        limit's slack. A limit has a multiplier where it binds, or else `anywhere`.
        """
        sim, dtype = self.sim, self.dtype
        transition = split_step(sim, find_signature(sim, dtype)).transition

        def level(state: State, given: PyTree) -> PyTree:
            h, noise, wanted, margin, probe = given
            if isinstance(sim.actions, Ball):
                action = _in_ball(wanted, jnp.asarray(sim.actions.radius, dtype), margin[0], probe)
            else:
                action = _between(anywhere, wanted, *self._ends(h, state), margin, probe)
            reward, following = transition(noise, h, state, action)
            if sim.limits is not None and isinstance(sim.actions, Box):
                reward = jnp.where(is_empty(sim.actions, sim.limits, h, state), jnp.nan, reward)
            return following, (action, discount_over(sim, h, dtype) * reward.astype(dtype))

        given = jnp.arange(sim.horizon, dtype=jnp.int32), self.own.noise, wanted, margins, probe
        return jax.lax.scan(level, take(self.own.states, 0), given)[1]

    def _ends(self, h: jax.Array, state: State) -> tuple[jax.Array, jax.Array]:
        assert isinstance(self.sim.actions, Box)
        low, high = ends(self.sim.actions, self.sim.limits, h, state)
        return low.astype(self.dtype), high.astype(self.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _between(
    anywhere: bool,
    wanted: jax.Array,
    low: jax.Array,
    high: jax.Array,
    margin: jax.Array,
    probe: jax.Array,
) -> jax.Array:
    """Clip to just inside the limits. A slope that pushes against one is its multiplier."""
    return _between_forward(anywhere, wanted, low, high, margin, probe)[0]


def _between_forward(
    anywhere: bool, wanted: jax.Array, low: jax.Array, high: jax.Array, margin: jax.Array, _: object
) -> PyTree:
    width = jnp.maximum(high - low, 0)
    inset = jnp.minimum(margin * jnp.maximum(width, jnp.abs(wanted)), width / 3)
    action = jnp.maximum(jnp.minimum(wanted, high - inset), low + inset)
    binding = anywhere | (wanted <= low + inset), anywhere | (wanted >= high - inset)
    return action, (*binding, action - low, high - action)


def _between_backward(anywhere: bool, kept: PyTree, slope: jax.Array) -> PyTree:
    at_low, at_high, above_low, below_high = kept
    down = jnp.where(at_low, jnp.minimum(slope, 0), 0)
    up = jnp.where(at_high, jnp.maximum(slope, 0), 0)
    return slope - down - up, down, up, None, up * below_high - down * above_low


_between.defvjp(_between_forward, _between_backward)


@jax.custom_vjp
def _in_ball(
    wanted: jax.Array, radius: jax.Array, margin: jax.Array, probe: jax.Array
) -> jax.Array:
    """Project to just inside the ball. A slope's outward part there is its multiplier."""
    return _in_ball_forward(wanted, radius, margin, probe)[0]


def _in_ball_forward(wanted: jax.Array, radius: jax.Array, margin: jax.Array, _: object) -> PyTree:
    reach, normal = radius * (1 - margin), unit_rows(wanted)
    binding = jnp.linalg.norm(wanted) >= reach
    kept = jnp.where(binding, normal, 0), radius - reach
    return jnp.where(binding, reach * normal, wanted), kept


def _in_ball_backward(kept: PyTree, slope: jax.Array) -> PyTree:
    normal, slack = kept
    outward = jnp.maximum(slope @ normal, 0)
    return slope - outward * normal, None, None, outward * slack * normal**2


_in_ball.defvjp(_in_ball_forward, _in_ball_backward)
