"""ViOL for bandits, with a reward function or through ask and tell.

The model has no higher point to offer. If it also has the real slope and curvature, then the
action is a local maximum of the real reward. Gaussian directions measure the errors' norms in a
number of queries that does not depend on the dimension.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, is_traced, pytree, replace, static
from jaxrl_recover.actions import Box
from jaxrl_recover.inputs import as_count, as_flag, as_key, as_numbers, check_function
from jaxrl_recover.numerics.arrays import all_finite, choose, nonzero, rms
from jaxrl_recover.status import Status, first_status
from jaxrl_recover.viol import region
from jaxrl_recover.viol.feedback import Probes
from jaxrl_recover.viol.learners.protocol import Learner, as_learner, diverged, leader
from jaxrl_recover.viol.queries import Asker, answer, in_type, tell
from jaxrl_recover.viol.region import (
    Region,
    Reward,
    as_start,
    best_action,
    check_region,
    mean_gain,
    ring,
)
from jaxrl_recover.viol.results import (
    Run,
    blank_run,
    has_rounds_left,
    is_sound,
    record,
    warn_unless_ok,
)
from jaxrl_recover.viol.settings import as_clip, check_share, check_step, float_type

QUERIES = 8
_LONGEST_PROBE = 0.25

_STARTS = 6


class Audit(NamedTuple):
    points: jax.Array
    asking: jax.Array
    run: Run
    rises: jax.Array  # What the model expects at the points, above its value at the action.
    promise: jax.Array  # Likewise at its best action.
    progress: jax.Array  # How far the real reward has risen since the first round.
    step: jax.Array


class Auditor(NamedTuple):
    """The errors allowed, as shares of the reward's scale."""

    gain: jax.Array
    slope: jax.Array
    curvature: jax.Array
    longest_step: jax.Array

    @classmethod
    def build(cls, tolerance: jax.Array, actions: Region) -> "Auditor":
        # A box's corners are sqrt(d) half-sides away, where many small slopes add up.
        reach = actions.dim**0.5 if isinstance(actions, Box) else 1
        longest = jnp.full_like(tolerance, _LONGEST_PROBE * reach / actions.dim**0.5)
        return cls(tolerance, tolerance / reach, tolerance**0.5, longest)

    def prepare(
        self,
        key: jax.Array,
        run: Run,
        gain: Reward,
        rival: jax.Array,
        actions: Region,
        step: jax.Array,
        progress: jax.Array,
    ) -> Audit:
        """Probes around `run.action`. The model's `gain` over that is highest at `rival`."""
        # The probes may have to be longer than the rounds', to rise above round-off.
        noise = 64 * _round_off(run) / nonzero(progress)
        needed = jnp.maximum(noise / self.slope, jnp.sqrt(noise / self.curvature))
        step = jnp.fmax(step, jnp.minimum(needed, self.longest_step))
        points = jnp.vstack(ring(key, actions, run.action, step, QUERIES // 2))
        rises = jax.vmap(gain)(jnp.vstack([run.action, rival, points]))
        rises = rises[1:] - rises[0]
        # The check adds at most one query a round, and a shorter one would pass too easily.
        asking = is_sound(run) & (run.rounds >= QUERIES)
        return Audit(points, asking, run, rises[1:], rises[0], progress, step)

    def hear(self, state: Audit, rewards: jax.Array) -> Audit:
        run, step = state.run, state.step
        rises = rewards - run.reward
        # The first rewards may be far worse than any nearby, which must not loosen the check.
        scale = jnp.clip(state.progress, jnp.abs(rises).max(), rms(rises) / step**2)
        near, corners = jnp.split(state.rises - rises, 2)
        slope_limit, curvature_limit = self.slope * scale * step, self.curvature * scale * step**2
        bends = corners - near - jnp.roll(near, 1)
        status = first_status(
            (~jnp.isfinite(rewards).all(), Status.NON_FINITE),
            (_round_off(run) >= jnp.minimum(slope_limit, curvature_limit), Status.UNDERDETERMINED),
            (~((rms(near) <= slope_limit) & (rms(bends) <= curvature_limit)), Status.MISFIT),
            (~(jnp.maximum(state.promise, rises.max()) <= self.gain * scale), Status.BUDGET_SPENT),
            otherwise=Status.EXACT,
        )
        run = replace(run, status=status, queries=run.queries + len(rewards))
        return state._replace(run=run, asking=jnp.bool_(False))


def _round_off(run: Run) -> jax.Array:
    return jnp.finfo(run.reward.dtype).eps * jnp.abs(run.reward)


class Round(NamedTuple):
    points: jax.Array  # a_t, and then the probes around a_{t-1}.
    asking: jax.Array
    run: Run
    key: jax.Array
    belief: Any  # The learner's state.
    anchor: jax.Array  # a_{t-1}
    anchor_reward: jax.Array
    baseline: jax.Array  # The lowest reward of the first round.


@pytree
class Viol:
    """A run's settings. `step` is a probe's length, and `clip` bounds (slope, curvature) terms."""

    learner: Learner
    actions: region.Region
    step: Any
    clip: Any
    tolerance: Any
    rounds: int = static()
    curvature: bool = static()
    dtype: Any = static()

    @property
    def inside(self) -> region.Region:
        return region.tighten(self.actions, self.dtype)

    @property
    def alpha(self) -> jax.Array:
        """The multiple of a standard Gaussian that has length `step`."""
        return jnp.asarray(self.step / self.actions.dim**0.5, self.dtype)

    @compiled()
    def begin(self, key: jax.Array, start: jax.Array | None) -> Round:
        key, example_key, init_key, probe_key = jax.random.split(key, 4)
        action = region.first_action(self.inside, start, self.dtype)
        belief = self.learner.init(init_key, self._example(example_key), self.rounds)
        # A faulty eta must show now, and not after rewards have been paid for.
        jax.eval_shape(lambda: mean_gain(self.learner, belief, action)(action))
        points = self._queries(probe_key, action, action)
        run = blank_run(action, self.rounds, len(points), Status.BUDGET_SPENT)
        return Round(points, jnp.bool_(True), run, key, belief, action, run.reward, run.reward)

    def hear(self, state: Round, rewards: jax.Array) -> Round:
        key, update_key, ascent_key, probe_key = jax.random.split(state.key, 4)
        action, first = state.points[0], state.run.rounds == 0
        run = record(state.run, action, rewards)
        feedback = self._feedback(
            jnp.vstack([state.anchor, state.points]),
            jnp.append(jnp.where(first, rewards[0], state.anchor_reward), rewards),
        )
        learned = self.learner.update(update_key, state.belief, feedback)
        onward = best_action(ascent_key, self.learner, learned, self.inside, action, _STARTS)
        broken = diverged(self.learner, learned) | ~all_finite(onward)
        status = first_status(
            (is_sound(run) & broken, Status.NOT_CONVERGED),
            (is_sound(run) & region.escaped(self.actions, onward), Status.UNBOUNDED),
            otherwise=run.status,
        )
        run = replace(run, status=status)
        # Under vmap a run that has stopped is still queried, so its points must stay valid.
        belief, onward = choose(is_sound(run), (learned, onward), (state.belief, action))
        points = self._queries(probe_key, onward, action)
        baseline = jnp.where(first, rewards.min(), state.baseline)
        return Round(points, has_rounds_left(run), run, key, belief, action, rewards[0], baseline)

    @compiled()
    def report(self, state: Round) -> Run:
        weights, theta = leader(self.learner, state.belief)
        return replace(state.run, weights=weights, theta=theta)

    @compiled()
    def audit(self, state: Round) -> tuple[Auditor, Audit]:
        auditor = Auditor.build(jnp.asarray(self.tolerance, self.dtype), self.actions)
        run = self.report(state)
        gain, rival = mean_gain(self.learner, state.belief, run.action), state.points[0]
        rest = rival, self.inside, self.alpha, run.reward - state.baseline
        return auditor, auditor.prepare(state.key, run, gain, *rest)

    def _queries(self, key: jax.Array, action: jax.Array, anchor: jax.Array) -> jax.Array:
        if not self.curvature:
            return jnp.stack([action, region.probe(key, self.inside, anchor, self.alpha)])
        near, corners = region.ring(key, self.inside, anchor, self.alpha, 2)
        return jnp.vstack([action, near, corners[0]])

    def _feedback(self, points: jax.Array, rewards: jax.Array) -> Probes:
        if self.clip is None:
            return Probes(points, rewards, self.alpha)
        slope, curvature = self.clip
        limits = jnp.array([jnp.inf, jnp.inf, slope, slope, curvature], self.dtype)
        return Probes(points, rewards, self.alpha, limits[: len(points)])

    def _example(self, key: jax.Array) -> Probes:
        point_key, probe_key = jax.random.split(key)
        anchor, action = region.scatter(point_key, self.inside, 2, self.dtype)
        points = jnp.vstack([anchor, self._queries(probe_key, action, anchor)])
        example = self._feedback(points, jnp.zeros(len(points), self.dtype))
        return replace(example, limits=jax.tree.map(lambda limit: limit * jnp.inf, example.limits))


def bandit(
    key: jax.Array,
    reward: Reward,
    learner: Learner,
    actions: Region,
    *,
    rounds: int,
    curvature: bool = False,
    start: Any = None,
    step: Any = 0.05,
    clip: Any = None,
    tolerance: Any = 0.01,
    dtype: Any = None,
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
    """
    check_function("reward", reward)
    settings = rounds, curvature, start, step, clip, tolerance, dtype
    viol, state = _begin(key, learner, actions, *settings)
    run: Run = answer(*viol.audit(answer(viol, state, reward)), reward).run
    warn_unless_ok(run)
    return run


class AskTell:
    """`bandit` for rewards that come from elsewhere. It takes the same arguments but `reward`.

    while not search.done:
        search.tell([measure(action) for action in search.ask()])
    run = search.result()
    """

    def __init__(
        self,
        key: jax.Array,
        learner: Learner,
        actions: Region,
        *,
        rounds: int,
        curvature: bool = False,
        start: Any = None,
        step: Any = 0.05,
        clip: Any = None,
        tolerance: Any = 0.01,
        dtype: Any = None,
    ) -> None:
        settings = rounds, curvature, start, step, clip, tolerance, dtype
        self._viol, state = _begin(key, learner, actions, *settings)
        if is_traced(state):
            raise TypeError("AskTell cannot run under jit or vmap; rr.viol.bandit can")
        self._asker: Asker = self._viol
        self._state: Round | Audit = state
        self._asked = False

    @property
    def done(self) -> bool:
        """Whether the rounds and the check are over, or a fault has stopped them."""
        return not self._state.asking

    def ask(self) -> np.ndarray:
        """The actions to evaluate, one a row. Until `tell`, asking again gives the same ones."""
        if self.done:
            raise RuntimeError("the run is over, so there is nothing to ask; see result()")
        self._asked = True
        return np.array(self._state.points)

    def tell(self, rewards: Any) -> None:
        """Give the rewards of the rows of `ask()`, in order. An error changes nothing."""
        if not self._asked:
            raise RuntimeError("no actions await their rewards: call ask() before each tell()")
        points = self._state.points
        if any(entry is None for entry in jax.tree.leaves(rewards, lambda node: node is None)):
            raise TypeError("rewards must be numbers, but one is None")
        rewards = as_numbers("rewards", rewards)
        if rewards.shape not in ((len(points),), (len(points), 1)):
            raise ValueError(
                f"rewards must hold one number for each of the {len(points)} actions asked for, "
                f"got shape {rewards.shape}"
            )
        asker = self._asker
        state = tell(asker, self._state, in_type(rewards, points.dtype).ravel())
        if isinstance(state, Round) and not state.asking:
            asker, state = self._viol.audit(state)
        self._asker, self._state, self._asked = asker, state, False

    def result(self) -> Run:
        """The run so far. Once it is done, one that is not `ok` gives a warning."""
        if isinstance(self._state, Round):
            return self._viol.report(self._state)
        if self.done:
            warn_unless_ok(self._state.run)
        return self._state.run

    def __repr__(self) -> str:
        run = self._state.run
        return f"AskTell(rounds={run.rounds}/{len(run.rewards)}, queries={run.queries})"


def _begin(
    key: Any,
    learner: Any,
    actions: Any,
    rounds: Any,
    curvature: Any,
    start: Any,
    step: Any,
    clip: Any,
    tolerance: Any,
    dtype: Any,
) -> tuple[Viol, Round]:
    key, learner = as_key(key), as_learner(learner)
    check_region("actions", actions)
    start = as_start(start, actions)
    check_step(step, actions)
    check_share("tolerance", tolerance)
    viol = Viol(
        learner,
        actions,
        step,
        as_clip(clip),
        tolerance,
        as_count("rounds", rounds),
        as_flag("curvature", curvature),
        float_type(dtype, learner, actions, start),
    )
    return viol, viol.begin(key, start)
