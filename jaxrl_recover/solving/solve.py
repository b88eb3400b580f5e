"""`solve`: a survey, passes of backward induction, and an account of the best policy."""

import os

import jax
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover._jax import PyTree, is_eager, raises_host_errors
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.bounds.relaxation import Relaxation
from jaxrl_recover.bounds.sequential_test import (
    Episodic,
    Findings,
    Goal,
    as_epsilon,
    certificate_fields,
    measure_gap,
    warn_if_uncertified,
)
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_flag, as_key
from jaxrl_recover.mdp.evaluate import Value, episode_length, run_episodes
from jaxrl_recover.mdp.simulator import (
    Signature,
    Simulator,
    check_simulator,
    find_signature,
    steps_until,
    with_horizon,
)
from jaxrl_recover.numerics.arrays import as_plain_array, cast_floats, take
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.pilot import SURVEY_BATCHES, survey
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.sizes import Request, batch_size, least_budget
from jaxrl_recover.solving.backward.states import Player
from jaxrl_recover.solving.contest import Contest, Position
from jaxrl_recover.solving.policy import count_entries
from jaxrl_recover.solving.result import SolveResult
from jaxrl_recover.solving.swept import solve_in_trace
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import Identity

_REMEMBERED_EPISODES = 64  # Of the survey. By them a checkpoint knows its simulator.
_WEIGHT_UNPLANNED, _ENDLESS_LEVELS = 0.007, (16, 1000)  # How far an endless problem is planned.
_RETRIES = 3  # Of the passes, with more labels, while the gap is too wide.
_SHARE_FOR_PASSES = 0.95  # Of what a larger budget leaves. The rest compares the best so far anew.


@raises_host_errors
def solve(
    key: jax.Array,
    sim: Simulator,
    *,
    epsilon: float | None = None,
    budget: int | None = None,
    width: int | None = None,
    samples: int | None = None,
    dtype: FloatType = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
) -> SolveResult:
    """Find a good policy for any simulator, measure it, and bound how much more the best earns.

    This is backward induction with two small networks a level, the value and the advantages.
    The first pass learns where random episodes go, and later ones near the best policy so far.
    Without `epsilon` the result is `APPROXIMATE`: it makes no claim to be optimal. It is driven
    from the host, so it does not run under `jit` or `vmap`, though its policy does. Given `width`
    and `samples`, it runs under `sweep`. Labels are sharded over up to eight local devices.

    Args:
        key: A JAX random key.
        sim: It needs only `horizon`, `actions`, `step` and `reset`, and the actions must be
            `Finite`, a `Box` or a `Ball`.
        epsilon: Spend more until `bound - value` is at most this at 95% confidence, which is
            `CERTIFIED`. If the budget ends first, or there is no bound, it warns.
        budget: The most simulator steps, all told. None is the simulator's `default_budget`,
            or else as many as the problem calls for.
        width: The hidden units of each network. None is up to 32.
        samples: The states that a level is fitted on. None is 4,096 or 8,192, if the budget allows.
        dtype: float32 or float64. With None the simulator runs in its own types, and the
            networks in float32.
        progress: Show a bar over each pass's levels.
        checkpoint: A file that is written as the run goes. The same call resumes from it, and
            one with a larger `budget` goes on to further passes.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> bool(shop.value(result.policy) > 1.05 * shop.optimal_return)  # Both are costs.
        True

    References:
        Munos and Szepesvári, "Finite-Time Bounds for Fitted Value Iteration" (2008).

        Brown, Smith and Sun, "Information Relaxations and Duality in Stochastic Dynamic Programs"
        (2010).
    """
    key, progress, epsilon = as_key(key), as_flag("progress", progress), as_epsilon(epsilon)
    check_simulator(sim)
    swept = not is_eager() and None not in (width, samples) and checkpoint is None
    check_solvable(sim, "solve", swept)
    store = Checkpoint(checkpoint, "solving checkpoint")
    if dtype is not None:
        sim = cast_inwards(sim, as_dtype(dtype))
    planned = _planned_part(sim)
    signature = find_signature(planned, as_dtype(dtype))
    precision = np.dtype(np.float32) if dtype is None else signature.dtype
    choices = make_choices(sim.actions, signature.dtype)
    given = {"budget": sim.default_budget if budget is None else budget}
    given |= {"width": width, "samples": samples}
    budget, width, samples = (
        None if it is None else as_count(name, it) for name, it in given.items()
    )
    shape = planned.horizon, len(choices.tried), _state_size(planned, signature)
    request, allowance = Request(*shape, budget, width, samples, sim.horizon is None), budget
    if epsilon is not None and budget is not None:  # The rest is for the bound.
        allowance = max(budget // 2, min(budget, least_budget(request)))
    if swept:
        batch_size(request._replace(budget=allowance))  # It refuses what cannot be met.
        options = {"epsilon": epsilon, "budget": budget, "width": width, "samples": samples}
        return solve_in_trace(
            solve, key, sim, signature, precision, **options, dtype=dtype, progress=progress
        )
    survey_key, replay_key, pass_key, value_key = jax.random.split(key, 4)
    position = store.position(
        Position(batch_size(request._replace(budget=allowance)), budget, allowance)
    )
    player = Player(planned, signature, choices, position.batch, request.endless)
    trail = player.explore(survey_key, None, SURVEY_BATCHES, stray=1.0, refill=True)
    found = survey(replay_key, player, trail)

    if store.path is not None:
        settings = {"key": as_plain_array(key).tolist(), **request._asdict()}
        settings |= {"dtype": f"{signature.dtype} and {precision}", "discount": sim.discount}
        shown = take((trail.observations, trail.rewards), np.s_[:, :_REMEMBERED_EPISODES])
        del settings["budget"]
        store.claim(Identity(settings, [*shown, choices.tried], budget))
    position = position._replace(steps=position.steps or player.steps)
    contest = Contest(pass_key, request, player, found, trail, precision, progress, store, position)
    policy = contest.run()
    if epsilon is None and budget != contest.position.budget:
        left = budget and int(_SHARE_FOR_PASSES * (budget - player.steps))
        policy = contest.run(policy) if contest.extend(left) else policy
    return _judge(value_key, sim, contest, policy, epsilon)


def _judge(
    key: jax.Array, sim: Simulator, contest: Contest, policy: NetworkPolicy, epsilon: float | None
) -> SolveResult:
    """Measure the policy and its gap. While that is too wide, learn again from more labels."""
    player, budget = contest.player, contest.request.budget
    while True:
        position, signature = contest.position, player.signature
        keys = jax.random.split(jax.random.fold_in(key, position.retries), 3)
        plain, predicted, region = _play_afresh(keys[:2], sim, contest, policy)
        functions = (Partial(it, policy) for it in (NetworkPolicy.values, NetworkPolicy.actions))
        goal = Goal(epsilon, budget, improvable=position.retries < _RETRIES)
        before = Findings(player.steps, position.tests, position.looks)
        found = measure_gap(keys[2], Relaxation(sim, *functions), signature, plain, goal, before)
        left, retries = goal.allowance(found.steps, signature) // 2, position.retries + 1
        history = {"steps": found.steps, "tests": found.tests, "looks": found.looks}
        if not (found.wants_better and contest.extend(left, retries=retries, **history)):
            break
        policy = contest.run(policy)
    numbers: PyTree = {"predicted": predicted, "region": region}
    numbers["pass_values"] = np.array(position.earlier + position.values)
    fields = certificate_fields(plain.value, found, signature.dtype)
    result = SolveResult(
        **fields, **cast_floats(numbers, signature.dtype), policy=policy.finished(sim)
    )
    warn_if_uncertified(result, epsilon, found, stacklevel=5)
    return result


def check_solvable(sim: Simulator, caller: str, swept: bool = False) -> None:
    if not (is_eager() or swept):
        raise TypeError(
            f"{caller} is driven from the host, so it cannot run under jit or vmap. "
            "rr.sweep takes solve, if that has a width and samples, and no checkpoint of its own."
        )
    if sim.sequential:
        raise ValueError(
            f"{caller} must set the simulator's state, to try every action there, and this one "
            "cannot be reset to a state. Give from_gymnasium restore=True, or get_state and "
            "set_state; or use plan_online."
        )


def _planned_part(sim: Simulator) -> Simulator:
    if sim.horizon is not None:
        return sim
    episode_length(sim)  # One that is too long to measure is refused before the work.
    return with_horizon(sim, int(np.clip(steps_until(sim, _WEIGHT_UNPLANNED), *_ENDLESS_LEVELS)))


def _state_size(sim: Simulator, signature: Signature) -> int:
    """The numbers that are kept of a state, or of its observation if that has more."""
    size = sum(leaf.size for leaf in jax.tree.leaves(signature.state))
    if not size:
        raise ValueError("reset must return a state that holds a number. If none is needed, use 0.")
    return max(size, count_entries(sim, signature))


def _play_afresh(
    keys: jax.Array, sim: Simulator, contest: Contest, policy: NetworkPolicy
) -> tuple[Episodic, np.ndarray, np.ndarray]:
    """The policy's value, what it expected, and quantiles of the observations that it meets."""
    player, sizes = contest.player, contest.sizes
    trail = player.explore(keys[0], policy, 1, stray=0.25, refill=False)
    seen = np.asarray(trail.observations)[np.asarray(trail.running)]
    region = np.quantile(seen if len(seen) else trail.observations[0], [0.002, 0.5, 0.998], axis=0)
    batches = 1 if player.endless else sizes.valuing - 1
    earned, expected = np.array(player.returns(keys[1], [policy], batches), float)[:, 0]
    value, count = Value.of(earned), len(earned)
    if player.endless:  # Its planned levels would leave some of the return out.
        count = max((sizes.valuing - 2) * player.batch * policy.depth // episode_length(sim), 1)
        value, steps = run_episodes(keys[1], sim, policy, count)
        player.steps += int(np.sum(np.asarray(steps), dtype=np.int64))
    return Episodic(value, count, contest.found.noisy), expected.mean(), region
