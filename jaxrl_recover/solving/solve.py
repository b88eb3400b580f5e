"""`solve`: passes of backward induction, each on the states that the best policy so far visits."""

import math
import os
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover._jax import PyTree, is_traced, raises_host_errors, replace
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_flag, as_key
from jaxrl_recover.numerics.arrays import as_plain_array, cast_floats, take
from jaxrl_recover.planning.backward import induct_backward
from jaxrl_recover.planning.evaluate import Value, episode_length, run_episodes
from jaxrl_recover.planning.simulator import (
    Signature,
    Simulator,
    check_simulator,
    find_signature,
    steps_until,
    with_horizon,
)
from jaxrl_recover.solving.bound import Relaxation
from jaxrl_recover.solving.choices import make_choices
from jaxrl_recover.solving.gap import (
    Episodic,
    Findings,
    Look,
    allowance_for,
    as_epsilon,
    certificate_fields,
    measure_gap,
    warn_if_uncertified,
)
from jaxrl_recover.solving.passes import (
    blank_policy,
    choose_style,
    lay_ground,
    make_stages,
    passes_agree,
    unguided_passes,
)
from jaxrl_recover.solving.policy import NetworkPolicy
from jaxrl_recover.solving.result import SolveResult
from jaxrl_recover.solving.sizes import Request, Sizes, batch_size, least_budget, plan_sizes
from jaxrl_recover.solving.states import Player, Trail, with_random_episodes
from jaxrl_recover.solving.survey import SURVEY_BATCHES, Survey, survey
from jaxrl_recover.solving.values import Level
from jaxrl_recover.solving.view import count_entries
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import Identity

_REMEMBERED_EPISODES = 64  # Of the survey. By them a checkpoint knows its simulator.
_WEIGHT_UNPLANNED, _ENDLESS_LEVELS = 0.007, (16, 1000)  # How far an endless problem is planned.
_RETRIES = 3  # Of the passes, with more labels, while the gap is too wide.
_SHARE_FOR_PASSES = 0.95  # Of what a larger budget leaves. The rest compares the best so far anew.


class _Position(NamedTuple):
    batch: int  # The first budget sets it for good, and with it the survey.
    budget: int | None  # Under which the present passes began.
    allowance: int | None  # What was left of it for them.
    earlier: tuple[float, ...] = ()  # The values of the passes under smaller budgets.
    values: tuple[float, ...] = ()  # Of the finished passes.
    done: int = 0  # Levels of the present pass.
    steps: int = 0
    settled: bool = False  # Further passes would be wasted.
    retries: int = 0
    tests: int = 0  # Of the earlier policies' gaps.
    looks: tuple[Look, ...] = ()


class _Best(NamedTuple):
    policy: NetworkPolicy
    returns: np.ndarray  # On the episodes that compare the passes.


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
    from the host, so it does not run under `jit` or `vmap`, though its policy does.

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
    """
    key, progress, epsilon = as_key(key), as_flag("progress", progress), as_epsilon(epsilon)
    check_simulator(sim)
    check_solvable(key, sim, "solve")
    store = Checkpoint(checkpoint, "solving checkpoint")
    if dtype is not None:
        sim = cast_inwards(sim, as_dtype(dtype))
    planned, endless = _planned_part(sim), sim.horizon is None
    signature = find_signature(planned, as_dtype(dtype))
    precision = np.dtype(np.float32) if dtype is None else signature.dtype
    choices = make_choices(sim.actions, signature.dtype)
    given = {"budget": sim.default_budget if budget is None else budget}
    given |= {"width": width, "samples": samples}
    counts = (None if it is None else as_count(name, it) for name, it in given.items())
    size = _state_size(planned, signature)
    request = Request(planned.horizon, len(choices.tried), size, *counts, endless=endless)  # type: ignore[misc, arg-type]
    allowance = request.budget
    if epsilon is not None and allowance is not None:  # The rest is for the bound.
        allowance = max(allowance // 2, min(allowance, least_budget(request)))
    survey_key, replay_key, pass_key, value_key = jax.random.split(key, 4)
    batch = batch_size(request._replace(budget=allowance))
    position = store.position(_Position(batch, request.budget, allowance))
    player = Player(planned, signature, choices, position.batch, endless)
    trail = player.explore(survey_key, None, SURVEY_BATCHES, stray=1.0, refill=True)
    found = survey(replay_key, player, trail)

    if store.path is not None:
        settings = {"key": as_plain_array(key).tolist(), **request._asdict()}
        settings |= {"dtype": f"{signature.dtype} and {precision}", "discount": sim.discount}
        shown = take((trail.observations, trail.rewards), np.s_[:, :_REMEMBERED_EPISODES])
        del settings["budget"]
        store.claim(Identity(settings, [*shown, choices.tried], request.budget))
    sizes = _sizes_at(request, position, found)
    run = partial(_run_passes, pass_key, player, found, trail, precision, progress, store)
    policy, position = run(sizes, position._replace(steps=position.steps or player.steps))
    if epsilon is None and request.budget != position.budget:
        left = request.budget and int(_SHARE_FOR_PASSES * (request.budget - position.steps))
        if further := _further_passes(request, position, found, left):
            sizes = _sizes_at(request, further, found)
            policy, position = run(sizes, further, policy)

    while True:
        keys = jax.random.split(jax.random.fold_in(value_key, position.retries), 3)
        plain, predicted, region = _play_afresh(keys[:2], sim, player, policy, sizes, found)
        left = allowance_for(epsilon, request.budget, player.steps, signature)
        values, actions = (
            Partial(it, policy) for it in (NetworkPolicy.values, NetworkPolicy.actions)
        )
        before = Findings(player.steps, position.tests, position.looks)
        improvable = position.retries < _RETRIES
        findings = measure_gap(
            keys[2],
            Relaxation(sim, values, actions),
            signature,
            plain,
            epsilon,
            left,
            before,
            improvable,
        )
        player.steps = findings.steps
        if not (findings.wants_better and improvable):
            break
        position = position._replace(
            steps=findings.steps,
            retries=position.retries + 1,
            tests=findings.tests,
            looks=findings.looks,
        )
        left = allowance_for(epsilon, request.budget, findings.steps, signature) // 2
        if (further := _further_passes(request, position, found, left)) is None:
            break
        sizes = _sizes_at(request, further, found)
        policy, position = run(sizes, further, policy)

    numbers = predicted, np.array(position.earlier + position.values), region
    result = SolveResult(
        **certificate_fields(plain.value, findings, signature.dtype),  # type: ignore[arg-type]
        **dict(
            zip(
                ("predicted", "pass_values", "region"),
                cast_floats(numbers, signature.dtype),
                strict=True,
            )
        ),
        policy=policy.finished(sim),
    )
    warn_if_uncertified(result, epsilon, findings)
    return result


def check_solvable(key: jax.Array, sim: Simulator, caller: str) -> None:
    if is_traced((jax.random.key_data(key), sim)):
        raise TypeError(f"{caller} is driven from the host, so it cannot run under jit or vmap")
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


def _sizes_at(request: Request, position: _Position, found: Survey) -> Sizes:
    request = request._replace(budget=position.allowance, retries=position.retries)
    return plan_sizes(request, position.batch, found)


def _further_passes(
    request: Request, position: _Position, found: Survey, allowance: int | None
) -> _Position | None:
    """Their start, or None if the allowance does not pay for one."""
    earlier = position.earlier + position.values
    start = position._replace(budget=request.budget, allowance=allowance, earlier=earlier)
    try:
        _sizes_at(request, start, found)
    except ValueError:
        return None
    return start._replace(values=(), settled=False)


def _play_afresh(
    keys: jax.Array,
    sim: Simulator,
    player: Player,
    policy: NetworkPolicy,
    sizes: Sizes,
    found: Survey,
) -> tuple[Episodic, np.ndarray, np.ndarray]:
    """The policy's value, what it expected, and quantiles of the observations that it meets."""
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
    return Episodic(value, count, found.noisy), expected.mean(), region


def _run_passes(
    key: jax.Array,
    player: Player,
    found: Survey,
    trail: Trail,
    precision: np.dtype,
    progress: bool,
    store: Checkpoint,
    sizes: Sizes,
    position: _Position,
    champion: NetworkPolicy | None = None,
) -> tuple[NetworkPolicy, _Position]:
    """The best policy, which may be the `champion` so far. `trail` holds the random episodes."""
    if position.earlier:
        key = jax.random.fold_in(key, 2**20 + len(position.earlier))
    horizon, compare_key = player.sim.horizon, jax.random.fold_in(key, len(sizes.draws))
    nothing, player.steps = blank_policy(key, player, found.view, sizes, precision), position.steps
    best = _Best(nothing, np.full(sizes.comparing * player.batch, -np.inf, player.signature.dtype))
    if champion is None:
        kept = store.restore(_to_keep(best, nothing.levels))
        best = _Best(replace(nothing, **kept["best"]), np.asarray(kept["returns"]))
        saved = kept["levels"]
    else:
        best = _Best(champion, player.returns(compare_key, [champion], sizes.comparing)[0][0])
        position, saved = position._replace(steps=player.steps), nothing.levels
    store.write(position, _to_keep(best, saved))  # An unwritable path fails before the work.

    ceiling = np.max(np.asarray(trail.rewards)) * np.sum(player.sim.discount ** np.arange(horizon))
    random = trail
    while len(position.values) < len(sizes.draws) and not position.settled:
        number = len(position.values)
        keys = jax.random.split(jax.random.fold_in(key, number), 4)
        guided = position.retries > 0 or number >= unguided_passes(found, len(sizes.draws))
        if guided or sizes.exploring > SURVEY_BATCHES:
            # States that all levels share should be met as often as episodes meet them.
            guide, refill = best.policy if guided else None, not found.steady
            stray = 0.5 if found.noisy else 0.75  # Noise does some of the straying.
            trail = player.explore(keys[0], guide, sizes.exploring, stray, refill)
        if guided and found.noisy and player.sim.terminal is not None:
            trail = with_random_episodes(trail, random)
        ground = lay_ground(keys[1], trail, found.view, sizes, guided)
        policy = blank_policy(keys[2], player, ground.view, sizes, precision)
        style = choose_style(found, horizon, len(sizes.draws), position.values)
        draws = sizes.draws[number]
        stages = make_stages(keys[3], player, found, sizes, draws, style, ground, policy)
        if position.done:  # The steps above were taken again, and are counted once.
            player.steps, policy = position.steps, replace(policy, levels=saved)

        def write(levels: Level, done: int, at: _Position = position, best: _Best = best) -> None:
            store.write(
                at._replace(done=done, steps=player.steps), _to_keep(best, levels), if_due=True
            )

        levels = induct_backward(
            [stages],
            [0] * horizon,
            policy.levels,
            done=position.done,
            title=f"Solving, pass {number + 1} of {len(sizes.draws)}" if progress else None,
            after_level=write,
        )
        rival = _best_blend(compare_key, player, replace(policy, levels=levels), sizes)
        gain, doubt = _gain(rival, best) if number or position.earlier else (math.inf, 0.0)
        # Under noise a later pass has the better labels, so it wins unless it is clearly worse.
        margin = found.noisy * (2 if draws > sizes.draws[number - 1] or position.retries else 1)
        best = rival if gain + margin * doubt >= 0 else best
        values = (*position.values, float(rival.returns.mean()))
        # One small gain may be luck, so the pass before must have gained little too.
        change = max(abs(gain), float(np.ptp(values[-3:])) / 2)
        settled = found.noisy and draws == sizes.draws[-1] and change <= doubt
        settled |= passes_agree(values, best.returns)
        settled |= bool(ceiling > 0 and np.allclose(best.returns, ceiling, rtol=1e-5, atol=0))
        position = position._replace(values=values, done=0, steps=player.steps, settled=settled)
        store.write(position, _to_keep(best, levels))
    return best.policy, position


def _best_blend(key: jax.Array, player: Player, policy: NetworkPolicy, sizes: Sizes) -> _Best:
    """Holding an action sharpens small advantages and biases large ones, so episodes decide."""
    blended = [replace(policy, blend=jnp.asarray(it, policy.blend.dtype)) for it in sizes.blends]
    rivals = map(_Best, blended, player.returns(key, blended, sizes.comparing)[0])
    return max(rivals, key=lambda rival: rival.returns.mean())


def _gain(later: _Best, earlier: _Best) -> tuple[float, float]:
    """On paired episodes, and two of its standard errors."""
    gains = later.returns - earlier.returns
    return float(gains.mean()), float(2 * gains.std() / math.sqrt(len(gains)))


def _to_keep(best: _Best, levels: Level) -> dict[str, PyTree]:
    """What was learned. The rest of a policy comes from the simulator."""
    learned = {name: getattr(best.policy, name) for name in ("view", "levels", "blend")}
    return {"best": learned, "returns": best.returns, "levels": levels}
