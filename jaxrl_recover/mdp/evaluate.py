"""`evaluate`: a policy's return, by running it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Real

from jaxrl_recover._device import at_once
from jaxrl_recover._jax import PyTree, compiled, is_eager, is_traced, pytree, raises_host_errors
from jaxrl_recover.actions import Box, Finite, Integers, Unbounded
from jaxrl_recover.inputs import as_count, as_dtype, as_key, check_memory
from jaxrl_recover.mdp.limits import clip
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    Steps,
    advance_with_rewards,
    begin_at_reset,
    in_batches,
    map_states,
    permitted,
    stuck,
)
from jaxrl_recover.mdp.sensitivity import refuse_wrong_derivatives
from jaxrl_recover.mdp.simulator import (
    LEVEL,
    BatchPolicy,
    Policy,
    Simulator,
    State,
    allowed_rows,
    as_policy,
    check_simulator,
    conform,
    find_signature,
    nothing_allowed,
    result_of,
    steps_until,
    with_horizon,
)
from jaxrl_recover.mdp.snapshot import snapshot, snapshot_rule
from jaxrl_recover.numerics.arrays import choose, is_float, rms, take
from jaxrl_recover.storage.files import register

WEIGHT_LEFT, _LONGEST = 1e-6, 20_000_000
# Discounted rewards have died out if the last eighth of the steps holds this share of their sizes.
# The second will do where no more steps can be taken.
DIED_OUT, _NEARLY_DIED_OUT = 1e-4, 1e-3
_DEEP, _DEEP_WEIGHT = 256, 1e-30  # Steps that cost little, and a weight that float32 holds.
_LONG_RUN, _WARM_UP = 10_000, 2_000  # Steps of an episode, and those that its average leaves out.
_AT_ONCE = 4096  # The most states that a policy gets in one batch.


@pytree
class Value:
    """The mean return of the episodes, and its standard error (NaN for a single episode).

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> value = rr.evaluate(key, problem.simulator, problem.optimal_policy)
        >>> round(float(value.mean), 3), round(float(value.stderr), 3)
        (-1.5, 0.0)
    """

    mean: Float[Array, "*batch"]
    stderr: Float[Array, "*batch"]

    @classmethod
    def of(cls, returns: Float[Array, " episodes"]) -> "Value":
        """Return the value that the returns of these episodes estimate."""
        # Measured from one episode, equal returns have a mean and an error free of round-off.
        offsets = returns - returns[0]
        shift = jnp.sum(offsets / len(returns))  # Neither this nor `rms` overflows on the way.
        return cls(returns[0] + shift, rms(offsets - shift) / (len(returns) - 1) ** 0.5)


@raises_host_errors
def evaluate(
    key: PRNGKeyArray, sim: Simulator, policy: Policy | Any, episodes: int = 1000
) -> Value:
    """Run `policy(h, state)` from `sim.reset`, all episodes at once unless it is sequential.

    `policy` may be a result that has one.
    The return is discounted. An endless one goes on until a millionth of its weight is left, and
    further while its discounted rewards have not died out. If they never do, it raises
    `ValueError`. Under `jit` and `vmap` it cannot go further, and gives NaN.
    With `average`, it is the mean reward of steps 2,000 to 10,000.
    An action that is outside `sim.actions`, or not allowed, raises `ValueError`, or under `jit`
    and `vmap` gives NaN. If the simulator has `limits`, actions are clipped to them.
    The error is the sample's own, so it leaves out outcomes whose chance in an episode is below
    about 3 / `episodes`. `certify` searches for those.

    `jax.grad` of the mean is the value's sensitivity to a number in the simulator or the policy.
    If random episodes' returns jump as the number moves by up to a tenth, as with a Poisson rate or
    a threshold, the derivative would be wrong. It then raises `ValueError`, or under `jit` and
    `vmap` is NaN. A solved policy's own switches of action do not count, since at the optimum
    they are worth nothing.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> round(float(rr.evaluate(key, problem.simulator, lambda h, state: -state).mean), 3)
        -2.0
    """
    return value_of(whole_returns(check_and_play(key, sim, policy, episodes)))


def check_and_play(
    key: PRNGKeyArray, sim: Simulator, policy: Any, episodes: int, record: int = 0
) -> "Played":
    """Check a user's arguments and play the episodes, keeping the first `record` steps of each."""
    check_simulator(sim)
    key, count = as_key(key), as_count("episodes", episodes)
    policy = policy if callable(policy) else getattr(policy, "policy", policy)
    # A batched policy checks no level, and would go on as on its last.
    levels = getattr(policy, "horizon", None) if isinstance(policy, BatchPolicy) else None
    if levels and levels < (sim.horizon or np.inf):
        raise ValueError(
            f"policy has {levels} levels, but the simulator's horizon is {sim.horizon}. "
            "Solve for that horizon, or give a function that says which level to act on."
        )
    policy = as_policy(policy)
    sim = snapshot(sim, as_dtype(None))
    signature = find_signature(sim, as_dtype(None))
    policy = snapshot_rule("policy", policy, signature)
    least = max(deep_length(sim) if is_eager() else 0, record)
    played = play(key, sim, policy, count, least=least, record=(record, count) if record else None)
    if is_eager():
        return played
    cut = sim if sim.horizon else with_horizon(sim, episode_length(sim))
    results = played.returns, played.recorded
    returns, recorded = refuse_wrong_derivatives(results, cut, signature, policy, count)
    return played._replace(returns=returns, recorded=recorded)


@compiled(level=0)
def value_of(returns: Real[Array, "*batch episodes"]) -> Value:
    """Return the `Value` of the returns along the last axis."""
    return Value.of(returns) if returns.ndim == 1 else jax.vmap(value_of)(returns)


def format_value(value: Value, digits: int = 6) -> str:
    """Return the value as text, with its standard error."""
    return f"{float(value.mean):.{digits}g} ± {float(value.stderr):.2g}"


def episode_length(sim: Simulator) -> int:
    """Return the most steps that `evaluate` takes in an episode."""
    if sim.horizon is not None:
        return sim.horizon
    if sim.average:
        return _LONG_RUN
    if (length := steps_until(sim, WEIGHT_LEFT)) > _LONGEST:
        raise ValueError(
            f"an endless episode at discount {sim.discount} takes {length:,} steps, and the limit "
            f"is {_LONGEST:,}. Give a lower discount, or a horizon."
        )
    return length


def deep_length(sim: Simulator) -> int:
    """Return the steps to take, if they are cheap, in case a late prize outweighs its discount."""
    if sim.horizon is not None or sim.average or sim.sequential:
        return 0
    return min(_DEEP, steps_until(sim, _DEEP_WEIGHT))


def longest_length(sim: Simulator, dtype: np.dtype) -> int:
    """Return the steps that an endless problem can take before their weight underflows."""
    return min(steps_until(sim, float(np.finfo(dtype).tiny)), _LONGEST)


def late_share(
    sizes: Float[Array, " levels"] | Float[np.ndarray, " levels"],
) -> Float[Array, ""] | Float[np.ndarray, ""]:
    """Return the share of the sizes of the discounted rewards that the last eighth holds."""
    total = sizes.sum()
    return sizes[-len(sizes) // 8 :].sum() / (total + (total == 0).astype(total.dtype))


class Played(NamedTuple):
    """What n episodes showed.

    Attributes:
        returns: Each episode's return.
        steps: The steps that each level took.
        visits: If they were kept: the starts, a level for each episode, and its last live state
            up to that level.
        suspects: With `visits`: for each level, whether a return is NaN or infinite after it, and
            the action of such an episode, or else of the first.
        late: The `late_share` of endless episodes that were cut off, or else 0.
        recorded: The steps that were asked for, with the episodes on the first axis.
    """

    returns: Float[Array, " n"]
    steps: Int[Array, " levels"]
    visits: tuple[State, Int[Array, " n"], State] | None
    suspects: tuple[jax.Array, jax.Array] | None
    late: Float[Array, ""]
    recorded: Steps | None

    @property
    def cut_short(self) -> bool:
        """Return whether the returns leave out a tail that matters."""
        return float(self.late) > _NEARLY_DIED_OUT


def whole_returns(played: Played) -> Float[Array, " n"]:
    """Return the episodes' returns. If a missing tail matters, raise, or if traced give NaN."""
    if is_traced(played.returns):
        return jnp.where(played.late > _NEARLY_DIED_OUT, jnp.nan, played.returns)
    if played.cut_short:
        raise ValueError(
            f"the discounted rewards have not died out after {len(played.steps):,} steps, and more "
            f"are beyond {played.returns.dtype}, so the return may be infinite. Give a lower "
            "discount or a horizon, or if they fall slowly, use float64."
        )
    return played.returns


def play(
    key: jax.Array,
    sim: Simulator,
    policy: Policy,
    count: int,
    keep_visits: bool = False,
    least: int = 0,
    extend: bool = True,
    record: tuple[int, int] | None = None,
) -> Played:
    """Run `count` episodes. Two policies meet the same starts and noise under the same key.

    Endless ones take `least` steps, and with `extend` are played again at twice the length until
    their discounted rewards die out. Either holds only as far as the returns stay finite.
    `record` is how many first steps to keep, and of how many episodes.
    """
    length, endless, spent = episode_length(sim), sim.horizon is None and not sim.average, []
    if sim.limits is not None:
        find_signature(sim, as_dtype(None))  # Outside a trace, its error can show a state.

    def attempt(length: int) -> tuple[Played, jax.Array, State]:
        cut = with_horizon(sim, length) if sim.horizon is None else sim
        found = _play(key, cut, policy, count, keep_visits, endless, record)
        spent.append(found[0].steps)
        return found

    played, faults, stuck_states = attempt(max(length, least * endless))
    if is_traced(faults):
        return played
    deep = len(played.steps) > length and not is_traced(played.returns)
    if deep and not np.isfinite(played.returns).all():
        played, faults, stuck_states = attempt(max(length, record[0] if record else 0))
    if np.asarray(faults).any():
        h, kind = np.argwhere(np.asarray(faults))[0].tolist()
        state = jax.tree.map(lambda leaf: str(leaf[0]), stuck_states)
        nothing = nothing_allowed(f"at level {h}, in the state {state!s:.300}", sim)
        raise (nothing, not_an_action(h), not_allowed(h))[kind]
    extend = extend and endless and not is_traced(played.returns)
    longest = longest_length(sim, played.returns.dtype) if extend else 0
    while len(played.steps) < longest and float(played.late) > DIED_OUT:
        longer = attempt(min(2 * len(played.steps), longest))[0]
        if not np.isfinite(longer.returns).all():
            break
        played = longer
    if len(spent) == 1:
        return played
    steps = np.zeros(len(played.steps), np.int32)
    for taken in spent:  # Those of a longer attempt that failed wrap around.
        np.add.at(steps, np.arange(len(taken)) % len(steps), np.asarray(taken))
    return played._replace(steps=jax.device_put(steps))


def not_an_action(h: int) -> ValueError:
    """Return the error for a policy whose action is outside the set."""
    return ValueError(
        f"policy returns an action that is not in actions, at level {h}. "
        "For Finite, return the row and not its index. sim.actions.project gives the nearest."
    )


def not_allowed(h: int) -> ValueError:
    """Return the error for a policy whose action is masked."""
    return ValueError(f"policy returns an action that allowed masks, at level {h}")


@compiled("count", "keep_visits", "endless", "record", level=1)
def _play(
    key: jax.Array,
    sim: Simulator,
    policy: Policy,
    count: int,
    keep_visits: bool,
    endless: bool,
    record: tuple[int, int] | None,
) -> tuple[Played, Bool[Array, "levels 3"], State]:
    """Return the episodes, the faults of each level, and a state in which no action was allowed.

    The last result is a batch whose first state is the first in which an episode was stuck.
    """
    signature = find_signature(sim, as_dtype(None))
    if record:  # They are held twice, while the episodes' axis moves to the front.
        held = 2 * (record[0] + 1) * record[1] * (signature.bytes + signature.dtype.itemsize + 1)
        what = f"keeping {record[1]:,} paths of {record[0]:,} steps"
        check_memory(what, held, "Give fewer episodes or steps. evaluate and compare keep none.")
    held = 2 * signature.dtype.itemsize + (0 if sim.sequential else 2 * signature.bytes)
    check_memory(f"a batch of {count:,} episodes", count * held, "Give fewer episodes.")
    result_of("policy", policy, LEVEL, signature.state)
    as_action = partial(conform, "policy's action", like=signature.action)

    def act(h: jax.Array, episodes: Episodes) -> tuple[jax.Array, jax.Array]:
        def checked(state: State, action: jax.Array) -> tuple[jax.Array, jax.Array]:
            action = as_action(action)
            if sim.limits is not None and isinstance(sim.actions, Box | Integers):
                action = clip(sim.actions, sim.limits, h, state, action)
            return action, jnp.stack([_is_outside(sim, action), _is_masked(sim, h, state, action)])

        if isinstance(policy, BatchPolicy) and count <= at_once(_AT_ONCE):
            return jax.vmap(checked)(episodes.states, policy.actions(h, episodes.states))
        # A user's policy may call out to code that draws its own random numbers.
        return map_states(
            sim, lambda state: checked(state, policy(h, state)), episodes, share=False
        )

    def run(key: jax.Array, numbers: jax.Array) -> PyTree:
        reset_key, step_key = jax.random.split(key)
        levels = (numbers.astype(float) * (sim.horizon / count)).astype(jnp.int32)

        def follow(carry: PyTree, h: jax.Array) -> tuple[PyTree, PyTree]:
            episodes, visited, (found, stuck_state), recorded = carry
            actions, invalid = act(h, episodes)
            faults = (
                jnp.column_stack([stuck(sim, h, episodes), invalid]) & episodes.running[:, None]
            )
            if sim.allowed or sim.limits:
                stuck_state = choose(
                    found, stuck_state, take(episodes.states, faults[:, 0].argmax())
                )
                found |= faults[:, 0].any()
            if keep_visits:
                visited = jax.vmap(choose)(
                    episodes.running & (h <= levels), episodes.states, visited
                )
            if sim.average:
                episodes = episodes._replace(returns=jnp.where(h == _WARM_UP, 0, episodes.returns))
            if sim.allowed is not None:
                actions = permitted(sim, h, episodes.states, actions)
            after, rewards = advance_with_rewards(step_key, sim, signature, h, episodes, actions, 0)
            recorded = recorded and recorded.record(h, episodes, actions, rewards, after.states)
            # Where nothing ends, XLA would take seconds to add these up while it compiles.
            running, faults = jax.lax.optimization_barrier((episodes.running, faults))
            broken = ~jnp.isfinite(after.returns)
            suspect = (broken.any(), actions[broken.argmax()]) if keep_visits else None
            size = jnp.abs(after.returns - episodes.returns).mean() if endless else None
            counts = size, running.sum(dtype=jnp.int32), faults.any(axis=0), suspect
            return (after, visited, (found, stuck_state), recorded), counts

        start = begin_at_reset(reset_key, sim, signature, len(numbers))
        buffers = record and Steps.before(start, signature, record[0], min(record[1], len(numbers)))
        first = (
            start,
            start.states if keep_visits else None,
            (False, take(start.states, 0)),
            buffers,
        )
        (end, visited, (_, stuck_state), recorded), counts = jax.lax.scan(
            follow, first, jnp.arange(sim.horizon, dtype=jnp.int32)
        )
        return (
            end.returns,
            end.running,
            stuck_state,
            *counts,
            (start.states, levels, visited) if keep_visits else None,
            jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), recorded),
        )

    returns, unfinished, stuck_states, sizes, steps, faults, *kept = in_batches(
        key, sim, count, run
    )
    late = (
        jnp.where(unfinished.any(), late_share(sizes.mean(axis=0)), 0) if endless else jnp.zeros(())
    )
    returns = returns.ravel() / (sim.horizon - _WARM_UP if sim.average else 1)
    suspects, visits, recorded = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), kept)
    returns = jnp.where(faults.any(), jnp.nan, returns)
    stuck_states = take(stuck_states, faults[..., 0].T.argmax()[None] % len(faults))
    played = Played(returns, steps.sum(axis=0), visits, suspects, late, recorded)
    return played, faults.any(axis=0), stuck_states


def _is_masked(
    sim: Simulator, h: Int[Array, ""], state: State, action: jax.Array
) -> Bool[Array, ""]:
    if sim.allowed is None or not isinstance(sim.actions, Finite):
        return jnp.bool_(False)
    return ~allowed_rows(sim, h, state)[sim.actions.nearest(action)]


def _is_outside(sim: Simulator, action: jax.Array) -> Bool[Array, ""]:
    """Return whether a finite action is outside the set by more than float32's round-off."""
    if isinstance(sim.actions, Unbounded):
        return jnp.bool_(False)
    inside = sim.actions.contains(action.astype(jnp.float32) if is_float(action) else action)
    return jnp.isfinite(action).all() & ~inside


register(Value, "rr.Value")
