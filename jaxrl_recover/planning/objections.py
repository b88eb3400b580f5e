"""The tests that hold a plan's validation rollouts against its Q-functions."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.rollouts import returns_to_go
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.numerics.arrays import nonzero, rms, take
from jaxrl_recover.planning.labels import cast_range
from jaxrl_recover.planning.settings import ValidationTuning
from jaxrl_recover.recovery.verdict import default_tolerance, excused_error, promised_error

ON_POLICY, TRIALS, REPEATS = range(3)
"""The phases of the validation rollouts. Only a stochastic simulator has the last."""

_SIGMAS = 5


class Objection(enum.IntEnum):
    """What contradicts a level's fit when the plan is played. `Plan.objections` holds these.

    Attributes:
        NONE: Nothing does, or the level has failed for another reason.
        POLICY_ACTION: The returns of the policy's own actions differ from its Q.
        OTHER_ACTION: Another action, at a state that the policy visits, differs from its Q.
        TOTAL_RETURN: Errors that each level can tolerate add up to too much. Only on level 0.
        BETTER_SEQUENCE: Random shooting found a fixed sequence of actions that earns more than Q
            says can be earned. Only on level 0.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> plan = rr.plan(key, problem.simulator, rr.Polynomial(2))
        >>> [rr.Objection(number).name for number in plan.objections.tolist()]
        ['NONE', 'NONE']
    """

    # Saved plans hold these numbers.
    NONE = 0
    POLICY_ACTION = 1
    OTHER_ACTION = 2
    TOTAL_RETURN = 3
    BETTER_SEQUENCE = 4


class BellmanSteps(NamedTuple):
    """Each episode's step on each level, and what the fits expected of it."""

    running: Bool[Array, "*phases horizon episodes"]
    rewards: Float[Array, "*phases horizon episodes"]
    q: Float[Array, "*phases horizon episodes"]
    stderr: Float[Array, "*phases horizon episodes"]
    greedy_q: Float[Array, "*phases horizon episodes"]
    mirrored_q: Float[Array, "*phases horizon episodes"]  # At greedy features with random signs.
    next_value: Float[Array, "*phases horizon episodes"]  # It is discounted.
    next_stderr: Float[Array, "*phases horizon episodes"]

    @property
    def errors(self) -> Float[Array, "*phases horizon episodes"]:
        """The temporal-difference errors."""
        return self.rewards + self.next_value - self.q


class LabelScales(NamedTuple):
    """The scales of each level's labels, and of the simulator's rewards."""

    origin: Float[Array, " horizon"]  # The labels' mean if that is far from zero, and else 0.
    size: Float[Array, " horizon"]  # Their RMS about the origin.
    noise: Float[Array, " horizon"]  # The deviation of one label.
    spread: Float[Array, ""]  # The deviation of a whole episode's rewards, which no fit affects.


class _FitAccuracy(NamedTuple):
    """What noisy fits say of their own accuracy."""

    noise: Float[Array, " rows"]
    stderr: Float[Array, " rows"]
    round_off: Float[Array, " rows"]


def find_objections(
    sim: Simulator,
    phases: BellmanSteps,
    scales: LabelScales,
    shooting_gain: Float[Array, ""],
    labels: str,
    tuning: ValidationTuning,
) -> Int[Array, " horizon"]:
    """Return each level's `Objection`.

    A fit is allowed its round-off and its standard error, but only up to a limit that the
    simulator's own rewards set: a fit that has diverged has a standard error to match.
    `shooting_gain` is how much more than the plan's Q the best fixed sequence surely earns.
    """
    own, trials = take(phases, ON_POLICY), take(phases, TRIALS)
    returns = returns_to_go(sim.discount, own.rewards)
    typical, deviation = _moments(returns, own.running)
    origin, summed = scales.origin, jnp.arange(sim.horizon, 0, -1)
    size = scales.size + rms_where(own.q - origin[:, None], own.running)
    round_off = excused_error(size, origin, summed)
    spread = jnp.maximum(tuning.share_of_spread * scales.spread, deviation[0])
    largest_return = jnp.minimum(jnp.abs(typical).max(), tuning.max_return_to_spread * spread)
    limit = spread + tuning.share_of_return * largest_return
    limit += default_tolerance(size.dtype) * size.max()
    limit += excused_error(0 * size, typical, summed).max()

    def with_total(by_level: Array, total: Array) -> Array:
        """The whole plan is tested as one more level, with the sum of the levels' tolerances."""
        return jnp.concatenate([by_level, total[None]])

    fresh_labels = _backup_labels(sim, own) if labels == "backup" else returns
    errors = with_total(fresh_labels - own.q, returns[0] - own.q[0])
    live, allowed = with_total(own.running, own.running[0]), with_total(round_off, round_off.sum())
    if sim.stochastic:
        stderr = rms_where(own.stderr, own.running)
        noise = with_total(scales.noise, jnp.linalg.norm(scales.noise))
        accuracy = _FitAccuracy(noise, with_total(stderr, stderr.sum()), allowed)
        wrong = _is_biased(sim, errors, live, accuracy, with_total(deviation, deviation[0]), limit)
        wrong &= live.sum(axis=1) >= tuning.min_episodes
        repeats = take(phases, REPEATS)
        other = _repeats_confirm(sim, trials, repeats, scales.noise, round_off, limit, tuning)
        allowed_gain = jnp.fmin(spread + _SIGMAS * stderr.sum(), limit)
    else:
        wrong = ~(rms_where(errors, live) <= jnp.minimum(allowed, limit))
        other = _trials_contradict(sim, trials, origin, round_off, limit)
        allowed_gain = jnp.zeros_like(limit)
    # A better sequence names no level, so it is reported only if nothing else is.
    beaten = (shooting_gain > round_off.sum() + allowed_gain) & ~other.any() & ~wrong.any()
    first = jnp.arange(sim.horizon) == 0
    found = jnp.where(first & beaten, int(Objection.BETTER_SEQUENCE), int(Objection.NONE))
    found = jnp.where(first & wrong[-1], int(Objection.TOTAL_RETURN), found)
    found = jnp.where(other, int(Objection.OTHER_ACTION), found)
    return jnp.where(wrong[:-1], int(Objection.POLICY_ACTION), found).astype(jnp.int32)


def _backup_labels(sim: Simulator, steps: BellmanSteps) -> Float[Array, "horizon episodes"]:
    """Return the labels that backups would give these steps."""
    value = steps.next_value
    if sim.value_range is not None:
        low, high = (sim.discount * end for end in cast_range(sim, value.dtype))
        value = jnp.where(next_level(steps.running), jnp.clip(value, low, high), 0)
    return steps.rewards + value


def _trials_contradict(
    sim: Simulator,
    trials: BellmanSteps,
    origin: Float[Array, " horizon"],
    round_off: Float[Array, " horizon"],
    limit: Float[Array, ""],
) -> Bool[Array, " horizon"]:
    """Return whether any deterministic trial on each level errs by more than round-off."""
    ahead = jnp.abs(trials.next_value - sim.discount * next_level(origin)[:, None])
    sizes = jnp.abs(trials.q - origin[:, None]) + jnp.where(trials.next_value != 0, ahead, 0)
    tolerance = promised_error(sizes.dtype) * sizes
    tolerance += jnp.minimum(round_off + next_level(round_off), limit)[:, None]
    return jnp.any(_can_object(sim, trials) & ~(jnp.abs(trials.errors) <= tolerance), axis=1)


def _is_biased(
    sim: Simulator,
    errors: Float[Array, "rows episodes"],
    live: Bool[Array, "rows episodes"],
    accuracy: _FitAccuracy,
    deviation: Float[Array, " rows"],
    limit: Float[Array, " rows"] | Float[Array, ""],
) -> Bool[Array, " rows"]:
    """Return whether each row's mean error is beyond chance.

    `deviation` is that of the simulator's own returns. With `limit`, it caps what a fit's standard
    error can account for.
    """
    mean, scatter = _moments(errors, live)
    root = jnp.sqrt(nonzero(live.sum(axis=1, dtype=errors.dtype)))
    chance = _SIGMAS * jnp.hypot(jnp.maximum(scatter, accuracy.noise) / root, accuracy.stderr)
    # An argmax seeks out the fit's error, which it can raise by up to sqrt(d) standard errors.
    tolerance = chance + sim.dim**0.5 * accuracy.stderr + accuracy.round_off
    return ~(jnp.abs(mean) <= jnp.fmin(tolerance, _SIGMAS * deviation / root + limit))


def _can_object(sim: Simulator, trials: BellmanSteps) -> Bool[Array, "horizon episodes"]:
    """Return which trials can count against a fit.

    A continuous set often reaches far beyond the queries, by design. So its actions count only
    where they do better than the policy's.
    """
    if isinstance(sim.actions, Finite):
        return trials.running
    return trials.running & (trials.rewards + trials.next_value > trials.greedy_q)


def worst_trials(sim: Simulator, trials: BellmanSteps) -> Int[Array, " horizon"]:
    """Return each level's trial with the largest error that standard errors do not explain."""
    unexplained = jnp.abs(trials.errors) - trials.stderr - trials.next_stderr
    return jnp.argmax(jnp.where(_can_object(sim, trials), unexplained, -jnp.inf), axis=1)


def _repeats_confirm(
    sim: Simulator,
    trials: BellmanSteps,
    repeats: BellmanSteps,
    noise: Float[Array, " horizon"],
    round_off: Float[Array, " horizon"],
    limit: Float[Array, ""],
    tuning: ValidationTuning,
) -> Bool[Array, " horizon"]:
    """Return whether each level's worst trial errs again, and so was not just a lucky draw."""
    worst = take(trials, (jnp.arange(sim.horizon), worst_trials(sim, trials), None))
    # Online, only some episodes come to the same state again, which an equal Q shows.
    same = repeats.running & jnp.isclose(repeats.q, worst.q, atol=0)
    live = jnp.where(same.sum(axis=1, keepdims=True) >= tuning.min_repeats, same, repeats.running)
    error, deviation = _moments(repeats.errors, live)
    advantage = _moments(repeats.rewards + repeats.next_value - repeats.greedy_q, live)[0]
    stderr = rms_where(repeats.stderr + repeats.next_stderr, live)
    accuracy = _FitAccuracy(noise, stderr, round_off + next_level(round_off))
    # An action that is far behind the policy's need not be known as finely.
    limits = tuning.worst_trial_margin * limit + tuning.share_of_return * jnp.maximum(-advantage, 0)
    biased = _is_biased(sim, repeats.errors, live, accuracy, deviation, limits)
    # Repeats that miss a rare reward are biased too, but away from the draw that found it.
    reproduced = ~(error / worst.errors[:, 0] < 0.25)
    can_object = isinstance(sim.actions, Finite) | (advantage > 0)
    return biased & reproduced & can_object & (live.sum(axis=1) >= tuning.min_repeats)


def next_level(values: Shaped[Array, " horizon *rest"]) -> Shaped[Array, " horizon *rest"]:
    """Return for each level the next level's values, and zeros for the last."""
    return jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])


def rms_where(values: Float[Array, "rows n"], live: Bool[Array, "rows n"]) -> Float[Array, " rows"]:
    """Return the RMS of each row's live entries, and 0 if there are none."""
    share = nonzero(live.mean(axis=1, dtype=values.dtype))
    return rms(jnp.where(live, values, 0), axis=1) / jnp.sqrt(share)


def _moments(
    values: Float[Array, "rows n"], live: Bool[Array, "rows n"]
) -> tuple[Float[Array, " rows"], Float[Array, " rows"]]:
    """Return the mean and the deviation of each row's live entries."""
    mean = jnp.where(live, values, 0).sum(axis=1) / nonzero(live.sum(axis=1, dtype=values.dtype))
    return mean, rms_where(values - mean[:, None], live)
