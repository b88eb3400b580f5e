"""ViOL for bandits, with a reward function or through ask and tell."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Shaped

from jaxrl_recover import inputs
from jaxrl_recover._jax import compiled, is_traced, pytree, replace, static
from jaxrl_recover.actions import Box
from jaxrl_recover.inputs import FloatType, Numbers, Scalar
from jaxrl_recover.numerics.arrays import all_finite, choose, nonzero, rms
from jaxrl_recover.status import Status, first_status
from jaxrl_recover.viol import queries, region
from jaxrl_recover.viol.feedback import Probes
from jaxrl_recover.viol.learners import (
    Belief,
    Learner,
    as_learner,
    diverged,
    mean_gain,
    most_likely,
    snapshot_learner,
)
from jaxrl_recover.viol.queries import Reward, is_running, run_queries
from jaxrl_recover.viol.region import Region
from jaxrl_recover.viol.results import Run, warn_unless_ok

_VERIFYING_QUERIES = 8
_LONGEST_PROBE = 0.25  # Of the verification, in the units of `step`.


def bandit(
    key: jax.Array,
    reward: Reward,
    learner: Learner,
    actions: Region,
    *,
    rounds: int,
    curvature: bool = False,
    start: Shaped[ArrayLike, " d"] | Shaped[ArrayLike, ""] | Numbers | None = None,
    step: Scalar = 0.05,
    clip: Numbers | None = None,
    tolerance: Scalar = 0.01,
    dtype: FloatType = None,
) -> Run:
    """Find a local maximum of a deterministic reward, by ViOL (Dong, Yang and Ma, 2021).

    Round t plays a_t, the maximiser of the learner's mean reward. The learner then suffers

        e(a_t)^2 + e(a_{t-1})^2 + <grad e(a_{t-1}), u>^2,   e = eta(theta, .) - reward,

    with a Gaussian u and a finite difference. A round costs 2 queries, or 4 with `curvature`.
    After 8 rounds or more, 8 further queries check the answer.

    Args:
        key: A JAX random key.
        reward: action (d,) -> scalar. It is evaluated only in `actions`, and never
            differentiated. Outside `jit` and `vmap`, a plain function is called from Python
            with NumPy arrays, and a pytree such as a `Partial` is compiled into the loop.
        learner: An online learner whose class holds the reward.
        actions: `Ball`, `Box` or `Unbounded`.
        rounds: How many actions to play.
        curvature: Add (u^T hessian e(a_{t-1}) v)^2 to the loss, which leads off saddles.
        start: The first action. None is the centre of the set.
        step: A probe's length, in radii of the ball or half-sides of the box.
        clip: The size at which errors in a slope and in a curvature are clipped: one number
            for both, or a pair. None clips nothing.
        tolerance: What the check allows, as a share of the reward gained in the run.
        dtype: None is the coarsest float type in `learner`, `actions` and `start`.

    Examples:
        >>> problem = rr.envs.sparse_bandit(key, dim=20)
        >>> run = rr.viol.bandit(key, problem.reward, problem.learner, problem.actions, rounds=30)
        >>> bool(run.ok), round(float(run.reward), 2)
        (True, 1.0)

    References:
        Dong, Yang and Ma (2021).
    """
    inputs.check_function("reward", reward)
    viol = _Viol(learner, actions, rounds, curvature, start, step, clip, tolerance, dtype)
    state = run_queries(viol, viol.init(inputs.as_key(key)), reward)
    return warn_unless_ok(run_queries(*viol.verification(state), reward).run)


class AskTell:
    """`bandit` for rewards that come from elsewhere. It takes the same arguments but `reward`.

    Examples:
        >>> problem = rr.envs.sparse_bandit(key, dim=20)
        >>> search = rr.viol.AskTell(key, problem.learner, problem.actions, rounds=30)
        >>> while not search.done:
        ...     search.tell([problem.reward(action) for action in search.ask()])
        >>> round(float(search.result().reward), 2)
        1.0

    References:
        Dong, Yang and Ma (2021).
    """

    def __init__(
        self,
        key: jax.Array,
        learner: Learner,
        actions: Region,
        *,
        rounds: int,
        curvature: bool = False,
        start: Numbers | None = None,
        step: Scalar = 0.05,
        clip: Numbers | None = None,
        tolerance: Scalar = 0.01,
        dtype: FloatType = None,
    ) -> None:
        self._viol = _Viol(learner, actions, rounds, curvature, start, step, clip, tolerance, dtype)
        state = self._viol.init(inputs.as_key(key))
        if is_traced(state):
            raise TypeError("AskTell cannot run under jit or vmap; rr.viol.bandit can")
        self._querier: queries.Querier = self._viol
        self._state: _RoundState | _VerificationState = state
        self._asked = False

    @property
    def done(self) -> bool:
        """Return whether the rounds and the check are over, or a fault has stopped them."""
        return not self._state.active

    def ask(self) -> Float[np.ndarray, "points d"]:
        """Return the actions to evaluate, one a row. They stay the same until `tell`."""
        if self.done:
            raise RuntimeError("the run is over, so there is nothing to ask; see result()")
        self._asked = True
        return np.array(self._state.points)

    def tell(self, rewards: Numbers) -> None:
        """Give the rewards of the rows of `ask()`, in order. An error changes nothing."""
        if not self._asked:
            raise RuntimeError("no actions await their rewards: call ask() before each tell()")
        if any(entry is None for entry in jax.tree.leaves(rewards, lambda node: node is None)):
            raise TypeError("rewards must be numbers, but one is None")
        values, count = np.asarray(inputs.as_numbers("rewards", rewards)), len(self._state.points)
        if values.shape not in ((count,), (count, 1)):
            raise ValueError(
                f"rewards must hold one number for each of the {count} actions asked for, "
                f"got shape {values.shape}"
            )
        querier, state = self._querier, queries.tell(self._querier, self._state, values.ravel())
        if isinstance(state, _RoundState) and not state.active:
            querier, state = self._viol.verification(state)
        self._querier, self._state, self._asked = querier, state, False

    def result(self) -> Run:
        """Return the run so far. Once it is done, one that is not `ok` gives a warning."""
        if isinstance(self._state, _RoundState):
            return self._viol.report(self._state)
        return warn_unless_ok(self._state.run) if self.done else self._state.run

    def __repr__(self) -> str:
        run = self._state.run
        return f"AskTell(rounds={run.rounds}/{len(run.rewards)}, queries={run.queries})"


class _RoundState(NamedTuple):
    points: Float[Array, "points d"]  # a_t, and then the probes around a_{t-1}.
    active: Bool[Array, ""]
    run: Run
    key: jax.Array
    belief: Belief
    anchor: Float[Array, " d"]  # a_{t-1}
    anchor_reward: Float[Array, ""]
    baseline: Float[Array, ""]  # The lowest reward of the first round.


@pytree
class _Viol:
    """The rounds of ViOL. Its fields are the arguments of `bandit`, checked and converted."""

    learner: Learner
    actions: Region
    rounds: int = static()
    curvature: bool = static()
    start: Any
    step: Scalar
    clip: Any  # The limits on (slope, curvature) terms, or None.
    tolerance: Scalar
    dtype: Any = static()
    starts: int = static(default=6)  # Of each virtual ascent.

    def __post_init__(self) -> None:
        learner, actions = as_learner(self.learner), region.as_region("actions", self.actions)
        start = region.as_start(self.start, actions)
        region.check_step(self.step, actions)
        inputs.check_share("tolerance", self.tolerance)
        vars(self).update(
            learner=learner,
            start=start,
            clip=_as_clip(self.clip),
            rounds=inputs.as_count("rounds", self.rounds),
            curvature=inputs.as_flag("curvature", self.curvature),
            dtype=inputs.as_dtype(self.dtype, *inputs.dtypes_in(learner, actions, start)),
        )
        example = jax.eval_shape(lambda: self._example(jax.random.key(0)))
        action = jax.ShapeDtypeStruct((actions.dim,), self.dtype)
        vars(self).update(learner=snapshot_learner(learner, example, self.rounds, action))

    @property
    def inside(self) -> Region:
        """Return the action set in the working type, rounded inwards."""
        return region.tighten(self.actions, self.dtype)

    @property
    def alpha(self) -> Float[Array, ""]:
        """Return the multiple of a standard Gaussian that has length `step`."""
        return jnp.asarray(self.step / self.actions.dim**0.5, self.dtype)

    @compiled()
    def init(self, key: jax.Array) -> _RoundState:
        """Return the state that asks for the first round's rewards."""
        key, example_key, init_key, probe_key = jax.random.split(key, 4)
        action = region.nearest_member(self.inside, self.start, self.dtype)
        belief = self.learner.init(init_key, self._example(example_key), self.rounds)
        # A faulty eta must show now, and not after rewards have been paid for.
        jax.eval_shape(lambda: mean_gain(self.learner, belief, action)(action))
        points = self._queries(probe_key, action, action)
        run = queries.blank_run(action, self.rounds, len(points), Status.BUDGET_SPENT)
        return _RoundState(
            points, jnp.bool_(True), run, key, belief, action, run.reward, run.reward
        )

    def update(self, state: _RoundState, rewards: Float[Array, " points"]) -> _RoundState:
        """Record a round's rewards, update the learner, and choose the next round's queries."""
        key, update_key, ascent_key, probe_key = jax.random.split(state.key, 4)
        action, first = state.points[0], state.run.rounds == 0
        run = queries.record(state.run, action, rewards)
        feedback = self._feedback(
            jnp.vstack([state.anchor, state.points]),
            jnp.append(jnp.where(first, rewards[0], state.anchor_reward), rewards),
        )
        learned = self.learner.update(update_key, state.belief, feedback)
        next_action = self._best_action(ascent_key, learned, action)
        broken = diverged(self.learner, learned) | ~all_finite(next_action)
        status = first_status(
            (is_running(run) & broken, Status.NOT_CONVERGED),
            (is_running(run) & region.has_diverged(self.actions, next_action), Status.UNBOUNDED),
            otherwise=run.status,
        )
        run = replace(run, status=status)
        # Under vmap a run that has stopped is still queried, so its points must stay valid.
        belief, next_action = choose(
            is_running(run), (learned, next_action), (state.belief, action)
        )
        points = self._queries(probe_key, next_action, action)
        baseline = jnp.where(first, rewards.min(), state.baseline)
        active = queries.has_rounds_left(run)
        return _RoundState(points, active, run, key, belief, action, rewards[0], baseline)

    @compiled()
    def report(self, state: _RoundState) -> Run:
        """Return the run so far, with the learner's weights and its likeliest parameters."""
        weights, theta = most_likely(self.learner, state.belief)
        return replace(state.run, weights=weights, theta=theta)

    @compiled()
    def verification(self, state: _RoundState) -> tuple["_Verifier", "_VerificationState"]:
        """Return the final check, and its state, which asks for probes around the best action."""
        run, dim = self.report(state), self.actions.dim
        tolerance, progress = jnp.asarray(self.tolerance, self.dtype), run.reward - state.baseline
        # A box's corners are sqrt(d) half-sides away, where many small slopes add up.
        reach = dim**0.5 if isinstance(self.actions, Box) else 1
        limits = _Verifier(tolerance, tolerance / reach, tolerance**0.5)
        # The probes may have to be longer than the rounds', to rise above round-off.
        noise = 64 * _round_off(run) / nonzero(progress)
        needed = jnp.maximum(noise / limits.slope, jnp.sqrt(noise / limits.curvature))
        longest = jnp.full_like(tolerance, _LONGEST_PROBE * reach / dim**0.5)
        step = jnp.fmax(self.alpha, jnp.minimum(needed, longest))
        around = region.probes_and_corners(
            state.key, self.inside, run.action, step, _VERIFYING_QUERIES // 2
        )
        points, gain = jnp.vstack(around), mean_gain(self.learner, state.belief, run.action)
        rises = jax.vmap(gain)(jnp.vstack([run.action, state.points[0], points]))
        rises = rises[1:] - rises[0]
        # The check adds at most one query a round, and a shorter one would pass too easily.
        active = is_running(run) & (run.rounds >= _VERIFYING_QUERIES)
        return limits, _VerificationState(points, active, run, rises[1:], rises[0], progress, step)

    def _best_action(
        self, key: jax.Array, belief: Belief, current: Float[Array, " d"]
    ) -> Float[Array, " d"]:
        """Return the learner's own maximiser, or else the best of several gradient ascents."""
        if (maximize := getattr(self.learner, "maximize", None)) is None:
            gain = mean_gain(self.learner, belief, current)
            return region.ascend(key, gain, self.inside, current, self.starts)
        found = maximize(belief, region.within_reach(self.inside, current))
        return self.inside.project(jnp.asarray(found, current.dtype))

    def _queries(
        self, key: jax.Array, action: Float[Array, " d"], anchor: Float[Array, " d"]
    ) -> Float[Array, "points d"]:
        """Return a round's queries: the action, and then the probes around the anchor."""
        if not self.curvature:
            return jnp.stack([action, region.probe(key, self.inside, anchor, self.alpha)])
        near, corners = region.probes_and_corners(key, self.inside, anchor, self.alpha, 2)
        return jnp.vstack([action, near, corners[0]])

    def _feedback(
        self, points: Float[Array, "points d"], rewards: Float[Array, " points"]
    ) -> Probes:
        if self.clip is None:
            return Probes(points, rewards, self.alpha)
        slope, curvature = self.clip
        limits = jnp.array([jnp.inf, jnp.inf, slope, slope, curvature], self.dtype)
        return Probes(points, rewards, self.alpha, limits[: len(points)])

    @compiled()
    def _example(self, key: jax.Array) -> Probes:
        """Return a round of random actions, which shows the learner its shapes."""
        point_key, probe_key = jax.random.split(key)
        anchor, action = region.sample_points(point_key, self.inside, 2, self.dtype)
        points = jnp.vstack([anchor, self._queries(probe_key, action, anchor)])
        example = self._feedback(points, jnp.zeros(len(points), self.dtype))
        return replace(example, limits=jax.tree.map(lambda limit: limit * jnp.inf, example.limits))


class _VerificationState(NamedTuple):
    points: Float[Array, "points d"]
    active: Bool[Array, ""]
    run: Run
    rises: Float[Array, " points"]  # What the model expects there, above its value at the action.
    predicted_gain: Float[Array, ""]  # What it expects to gain at its own best action.
    progress: Float[Array, ""]  # How far the real reward has risen since the first round.
    step: Float[Array, ""]


class _Verifier(NamedTuple):
    """The final check. Its fields are the errors allowed, as shares of the reward's scale.

    The model has no higher point to offer. If it also has the real slope and curvature, then the
    action is a local maximum of the real reward. Gaussian directions measure the errors' norms in
    a number of queries that does not depend on the dimension.
    """

    gain: Float[Array, ""]
    slope: Float[Array, ""]
    curvature: Float[Array, ""]

    def update(
        self, state: _VerificationState, rewards: Float[Array, " points"]
    ) -> _VerificationState:
        """Compare the real rewards with the model's, and set the run's status."""
        run, step = state.run, state.step
        rises = rewards - run.reward
        # The first rewards may be far worse than any nearby, which must not loosen the check.
        scale = jnp.clip(state.progress, jnp.abs(rises).max(), rms(rises) / step**2)
        near, corners = jnp.split(state.rises - rises, 2)
        slope_limit, curvature_limit = self.slope * scale * step, self.curvature * scale * step**2
        curvatures = corners - near - jnp.roll(near, 1)
        best_gain = jnp.maximum(state.predicted_gain, rises.max())
        status = first_status(
            (~jnp.isfinite(rewards).all(), Status.NON_FINITE),
            (_round_off(run) >= jnp.minimum(slope_limit, curvature_limit), Status.UNDERDETERMINED),
            (~((rms(near) <= slope_limit) & (rms(curvatures) <= curvature_limit)), Status.MISFIT),
            (~(best_gain <= self.gain * scale), Status.BUDGET_SPENT),
            otherwise=Status.EXACT,
        )
        run = replace(run, status=status, queries=run.queries + len(rewards))
        return state._replace(run=run, active=jnp.bool_(False))


def _round_off(run: Run) -> jax.Array:
    return jnp.finfo(run.reward.dtype).eps * jnp.abs(run.reward)


def _as_clip(clip: Any) -> tuple[Scalar, Scalar] | None:
    if clip is None:
        return None
    several = isinstance(clip, list | tuple) or np.ndim(clip) == 1
    pair = tuple(clip) if several else (clip, clip)
    if len(pair) != 2:
        raise ValueError(f"clip must be a number or a pair (slope, curvature), got {clip!r}")
    for limit in pair:
        inputs.check_positive("clip", limit)
    return pair[0], pair[1]
