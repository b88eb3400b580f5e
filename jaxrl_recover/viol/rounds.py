"""ViOL's round: probe the last action, update the learner, ascend its mean reward."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import all_finite, choose
from jaxrl_recover.status import Status, first_status
from jaxrl_recover.tracing import compiled, pytree, replace, static
from jaxrl_recover.viol import region
from jaxrl_recover.viol.audit import Audit, Auditor
from jaxrl_recover.viol.feedback import Probes
from jaxrl_recover.viol.learner import Learner, diverged, leader
from jaxrl_recover.viol.run import Run, blank_run, has_rounds_left, is_sound, record
from jaxrl_recover.viol.virtual import best_action, mean_gain

_STARTS = 6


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
