"""An upper bound on what any actions gain over the policy's on one path, after their penalty.

The gain is concave, so its tangent plane at any feasible sequence lies above it. The plane stays
above it when the slack of a limit is added, times a multiplier that is not negative. So does any
average of such planes, and a plane's maximum is easy to bound. The ascent only chooses where the
planes touch, so the bound holds however early it stops.

The ascent circles a kink. Its steps then add up to nearly nothing, and so do the slopes of the
planes that it met, weighted as in those steps.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Ball, Box
from jaxrl_recover.bounds.penalties import PolicyPaths
from jaxrl_recover.mdp.limits import ends, is_empty
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.rollouts import discount_over
from jaxrl_recover.mdp.simulator import Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import all_finite, choose, nonzero, take, unit_rows
from jaxrl_recover.solving.concavity import ROUND_OFF

_Sequence = Float[Array, "horizon dim"]
_Entries = Float[Array, " dim"]


@dataclasses.dataclass(frozen=True)
class AscentSettings:
    """Tuning of the ascent, which takes normalised supergradient steps with Nesterov's momentum.

    Attributes:
        first_step: The length of the first step, in widths of the feasible intervals.
        last_step: The length of the last. Those between fall geometrically.
        momentum: The share of each step that is carried into the next.
        adaptivity: An entry's step falls as this power of its slopes' mean square.
        windows: The planes are averaged over each of these last shares of the iterations.
    """

    first_step: float = 0.1
    last_step: float = 5e-4
    momentum: float = 0.85
    adaptivity: float = 0.5
    windows: tuple[float, ...] = (0.85, 0.6, 0.3, 0.1)


class Gains(NamedTuple):
    """What other actions can gain over the policy's, on each path."""

    most: Float[Array, "*paths"]  # No sequence gains more. It is infinite if no plane was finite.
    reached: Float[Array, "*paths"]  # Some sequence gains this.
    contradicted: Bool[Array, "*paths"]  # A sequence lay above a plane: the gain is not concave.
    round_off: Float[Array, "*paths"]


class _Plane(NamedTuple):
    """No feasible actions gain more than `offset + slopes . (actions - the policy's)`."""

    offset: Float[Array, "*planes"]
    slopes: Float[Array, "*planes horizon dim"]

    def at(self, departures: _Sequence) -> Float[Array, ""]:
        return self.offset + jnp.sum(self.slopes * departures)


class _FeasiblePoint(NamedTuple):
    """A feasible sequence of actions, with its gain and its tangent plane."""

    departures: _Sequence  # From the policy's actions.
    gain: Float[Array, ""]
    plane: _Plane
    size: Float[Array, ""]  # Of the terms that the gain and the plane add up.


class _AscentState(NamedTuple):
    wanted: _Sequence  # The actions, before they are clipped to their limits.
    velocity: _Sequence
    squares: _Sequence  # The mean square of each slope so far.
    last: _FeasiblePoint  # The latest that was finite.
    reached: Float[Array, ""]
    contradicted: Bool[Array, ""]
    means: _Plane  # The plane at the policy's own actions, and then the mean over each window.
    weights: Float[Array, " planes"]


@compiled("settings", "dtype", level=1)
def bound_gains(
    key: jax.Array,
    sim: Simulator,
    own: PolicyPaths,
    prices: Float[np.ndarray, "horizon paths dim"],
    iterations: np.int32,
    settings: AscentSettings,
    dtype: np.dtype,
) -> Gains:
    """Bound each path's gain, when a departure from the policy's actions is charged `prices`."""

    def one(key: jax.Array, own: PolicyPaths, prices: PyTree) -> Gains:
        return _ascend(key, _InnerProblem(sim, own, prices, dtype), iterations, settings)

    return jax.vmap(one, (0, 1, 1))(jax.random.split(key, prices.shape[1]), own, prices)


def _ascend(
    key: jax.Array, path: "_InnerProblem", iterations: np.int32, settings: AscentSettings
) -> Gains:
    dtype, start, widths = path.dtype, path.own.actions, path.widths()
    # At a tie, such as a clip's on the boundary, JAX's derivative need not be a supergradient.
    # So the planes touch at random points just inside the limits.
    margins = jnp.finfo(dtype).eps ** 0.6 * jax.random.uniform(key, start.shape, dtype, 0.25, 1)
    zero, earned = jnp.zeros((), dtype), jnp.abs(path.own.rewards).sum()
    floor = jnp.finfo(dtype).eps * earned + jnp.finfo(dtype).tiny ** 0.25
    windows, count = jnp.array(settings.windows, dtype), jnp.asarray(iterations, dtype)

    def iterate(number: Int[Array, ""], state: _AscentState) -> _AscentState:
        point, last = path.visit(state.wanted + state.velocity, margins), state.last
        slopes = widths * point.plane.slopes
        finite = all_finite((point, jnp.linalg.norm(slopes)))
        point, done = choose(finite, point, last), number.astype(dtype)
        excess = jnp.maximum(
            point.gain - last.plane.at(point.departures),
            last.gain - point.plane.at(last.departures),
        )
        tolerance = ROUND_OFF * jnp.finfo(dtype).eps * (point.size + last.size + earned)

        squares = state.squares + (slopes**2 - state.squares) / (done + 1)
        squares = jnp.where(finite, squares, state.squares)
        metric = (1e-3 + squares / nonzero(squares.mean())) ** -settings.adaptivity
        rate = jnp.where(finite, 1 / (jnp.sqrt(jnp.sum(metric * slopes**2)) + floor), 0)
        progress = (done + 0.5) / count
        step = settings.first_step * (settings.last_step / settings.first_step) ** progress
        velocity = settings.momentum * state.velocity + step * rate * widths * metric * slopes
        wanted = jax.vmap(path.sim.actions.project)(state.wanted + velocity).astype(dtype)

        # A taper keeps a window's ends, where the circling is cut off, out of its mean.
        tapers = jnp.sin(jnp.pi * (1 - progress) / windows) ** 2
        tapers = jnp.where(1 - progress < windows, tapers, 0)
        weights = rate * jnp.append((number == 0).astype(dtype), tapers)
        means = jax.vmap(_blend, (0, None, 0))(
            state.means, point.plane, weights / nonzero(state.weights + weights)
        )
        return _AscentState(
            jnp.where(finite, wanted, start + last.departures),
            jnp.where(finite, velocity, 0),
            squares,
            point,
            jnp.fmax(state.reached, point.gain),
            state.contradicted | (excess > tolerance),
            choose(finite, means, state.means),
            state.weights + weights,
        )

    still, weights = 0 * start, jnp.zeros(1 + len(windows), dtype)
    blank = _FeasiblePoint(still, zero, _Plane(zero + jnp.inf, still), zero)
    means = _Plane(weights, weights[:, None, None] * start)
    first = _AscentState(
        start + margins * widths, still, still, blank, zero, jnp.bool_(False), means, weights
    )
    end = jax.lax.fori_loop(jnp.int32(0), iterations, iterate, first)
    bounds = jax.vmap(path.highest, (0, None, None))(
        end.means, start + end.last.departures, margins
    )
    bound = jnp.where((end.weights > 0) & jnp.isfinite(bounds), bounds, jnp.inf).min()
    round_off = jnp.finfo(dtype).eps * (end.last.size + earned)
    contradicted = end.contradicted | (end.reached > bound + ROUND_OFF * round_off)
    return Gains(jnp.maximum(bound, end.reached), end.reached, contradicted, round_off)


def _blend(old: _Plane, new: _Plane, share: Float[Array, ""]) -> _Plane:
    return jax.tree.map(lambda old, new: (1 - share) * old + share * new, old, new)


class _InnerProblem(NamedTuple):
    """The choice of all actions on one path of noise, which is known in advance."""

    sim: Simulator
    own: PolicyPaths
    prices: _Sequence
    dtype: np.dtype

    def widths(self) -> _Entries:
        """Return the usual width of each entry's feasible interval."""
        actions = self.sim.actions
        if isinstance(actions, Ball):
            return jnp.full(actions.dim, 2 * jnp.asarray(actions.radius, self.dtype))
        levels = jnp.arange(self.sim.horizon, dtype=jnp.int32)
        assert isinstance(actions, Box)
        low, high = jax.vmap(self._ends)(levels, self.own.states)
        whole = (actions.high - actions.low).astype(self.dtype)
        return jnp.maximum((high - low).mean(axis=0), whole / 100)

    def visit(self, wanted: _Sequence, margins: _Sequence) -> _FeasiblePoint:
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

    def highest(self, plane: _Plane, near: _Sequence, margins: _Sequence) -> Float[Array, ""]:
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
        self, wanted: _Sequence, margins: _Sequence, probe: _Sequence, anywhere: bool
    ) -> tuple[_Sequence, Float[Array, " horizon"]]:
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
    wanted: _Entries,
    low: _Entries,
    high: _Entries,
    margin: _Entries,
    probe: _Entries,
) -> _Entries:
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
    wanted: _Entries, radius: Float[Array, ""], margin: Float[Array, ""], probe: _Entries
) -> _Entries:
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
