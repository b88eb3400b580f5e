"""`solve`: passes of backward induction, each on the states that the best policy so far visits."""

import math
import os
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, is_traced, raises_host_errors, replace
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_flag, as_key
from jaxrl_recover.numerics.arrays import as_plain_array, cast_floats, take
from jaxrl_recover.planning.backward import induct_backward
from jaxrl_recover.planning.evaluate import Value
from jaxrl_recover.planning.simulator import (
    LEVEL,
    Signature,
    Simulator,
    check_simulator,
    find_signature,
    result_of,
)
from jaxrl_recover.solving.choices import make_choices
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
from jaxrl_recover.solving.sizes import Request, Sizes, batch_size, plan_sizes
from jaxrl_recover.solving.states import Player, Trail
from jaxrl_recover.solving.survey import SURVEY_BATCHES, Survey, survey
from jaxrl_recover.solving.values import Level
from jaxrl_recover.solving.view import observation
from jaxrl_recover.status import Status
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import Identity

_REMEMBERED_EPISODES = 64  # Of the survey. By them a checkpoint knows its simulator.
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
    """Find a good policy for any simulator, and measure it.

    This is backward induction with two small networks a level, the value and the advantages.
    The first pass learns where random episodes go, and later ones near the best policy so far.
    The result is `APPROXIMATE`: it makes no claim to be optimal. It is driven from the host,
    so it does not run under `jit` or `vmap`, though its policy does.

    Args:
        key: A JAX random key.
        sim: It needs only `horizon`, `actions`, `step` and `reset`, and the actions must be
            `Finite`, a `Box` or a `Ball`.
        epsilon: Must be None: `solve` computes no bound on the optimum to certify against.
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
    key, progress = as_key(key), as_flag("progress", progress)
    check_simulator(sim)
    _check_solvable(key, sim, epsilon)
    store = Checkpoint(checkpoint, "solving checkpoint")
    if dtype is not None:
        sim = cast_inwards(sim, as_dtype(dtype))
    signature = find_signature(sim, as_dtype(dtype))
    precision = np.dtype(np.float32) if dtype is None else signature.dtype
    choices = make_choices(sim.actions, signature.dtype)
    given = {"budget": sim.default_budget if budget is None else budget}
    given |= {"width": width, "samples": samples}
    request = Request(
        horizon=sim.horizon,
        options=len(choices.tried),
        state_size=_state_size(sim, signature),
        **{name: None if it is None else as_count(name, it) for name, it in given.items()},
    )
    survey_key, replay_key, pass_key, value_key = jax.random.split(key, 4)
    position = store.position(_Position(batch_size(request), request.budget, request.budget))
    player = Player(sim, signature, choices, position.batch)
    trail = player.explore(survey_key, None, SURVEY_BATCHES, stray=1.0, refill=True)
    found = survey(replay_key, player, trail)

    if store.path is not None:
        settings = {"key": as_plain_array(key).tolist(), **request._asdict()}
        settings |= {"dtype": f"{signature.dtype} and {precision}"}
        shown = take((trail.observations, trail.rewards), np.s_[:, :_REMEMBERED_EPISODES])
        del settings["budget"]
        store.claim(Identity(settings, [*shown, choices.tried], request.budget))
    sizes = plan_sizes(request._replace(budget=position.allowance), player.batch, found)
    run = partial(_run_passes, pass_key, player, found, trail, precision, progress, store)
    policy, position = run(sizes, position._replace(steps=position.steps or player.steps))
    if further := _further_passes(request, position, found):
        sizes, position = further
        policy, position = run(sizes, position, policy)

    earned, expected = np.array(player.returns(value_key, [policy], sizes.valuing), float)[:, 0]
    value, predicted, pass_values = cast_floats(
        (Value.of(earned), expected.mean(), jnp.array(position.earlier + position.values, float)),
        signature.dtype,
    )
    status = jnp.int32(Status.APPROXIMATE)
    return SolveResult(policy, value, predicted, player.steps, status, pass_values)


def _check_solvable(key: jax.Array, sim: Simulator, epsilon: float | None) -> None:
    if is_traced((jax.random.key_data(key), sim)):
        raise TypeError("solve is driven from the host, so it cannot run under jit or vmap")
    if sim.sequential:
        raise ValueError(
            "solve must set the simulator's state, to try every action there, and this one cannot "
            "be reset to a state. Give from_gymnasium restore=True, or get_state and set_state; "
            "or use plan_online."
        )
    if epsilon is not None:
        raise ValueError(
            "epsilon needs a bound on the optimum, and solve computes none. Leave it out, and "
            "read result.value. Where Q is in a family, plan takes epsilon."
        )


def _state_size(sim: Simulator, signature: Signature) -> int:
    """The numbers that are kept of a state, or of its observation if that has more."""
    size = sum(leaf.size for leaf in jax.tree.leaves(signature.state))
    if not size:
        raise ValueError("reset must return a state that holds a number. If none is needed, use 0.")
    see = partial(observation, sim.observe, dtype=signature.dtype)
    return max(size, result_of("observe", see, LEVEL, signature.state).size)


def _further_passes(
    request: Request, position: _Position, found: Survey
) -> tuple[Sizes, _Position] | None:
    """Those that a budget affords if it has grown since the finished passes were sized."""
    if request.budget == position.budget:
        return None
    left = request.budget and int(_SHARE_FOR_PASSES * (request.budget - position.steps))
    try:
        sizes = plan_sizes(request._replace(budget=left), position.batch, found)
    except ValueError:  # Not even one.
        return None
    earlier = position.earlier + position.values
    return sizes, _Position(position.batch, request.budget, left, earlier, steps=position.steps)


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

    top_reward = float(np.max(np.asarray(trail.rewards)))
    while len(position.values) < len(sizes.draws) and not position.settled:
        number = len(position.values)
        keys = jax.random.split(jax.random.fold_in(key, number), 4)
        guided = number >= unguided_passes(found, len(sizes.draws))
        if guided or sizes.exploring > SURVEY_BATCHES:
            # States that all levels share should be met as often as episodes meet them.
            guide, refill = best.policy if guided else None, not found.steady
            stray = 0.5 if found.noisy else 0.75  # Noise does some of the straying.
            trail = player.explore(keys[0], guide, sizes.exploring, stray, refill)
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
        margin = found.noisy * (2 if number and draws > sizes.draws[number - 1] else 1)
        best = rival if gain + margin * doubt >= 0 else best
        values = (*position.values, float(rival.returns.mean()))
        # One small gain may be luck, so the pass before must have gained little too.
        change = max(abs(gain), float(np.ptp(values[-3:])) / 2)
        settled = found.noisy and draws == sizes.draws[-1] and change <= doubt
        settled |= passes_agree(values, best.returns)
        settled |= top_reward > 0 and bool(np.all(best.returns == horizon * top_reward))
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
