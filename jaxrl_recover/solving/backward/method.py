"""`Backward`: passes of fitted backward induction, a few levels a step."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import replace
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.inputs import FloatType, as_count, as_dtype
from jaxrl_recover.mdp.simulator import (
    Policy,
    Simulator,
    as_policy,
    find_signature,
    steps_until,
    with_horizon,
)
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.passes import (
    Ground,
    blank_policy,
    choose_style,
    lay_ground,
    make_stages,
    unguided_passes,
)
from jaxrl_recover.solving.backward.pilot import SURVEY_BATCHES, survey
from jaxrl_recover.solving.backward.sizes import (
    MAX_WIDTH,
    Request,
    batch_size,
    least_budget,
    plan_sizes,
)
from jaxrl_recover.solving.backward.states import Player, with_random_episodes
from jaxrl_recover.solving.backward.values import Level
from jaxrl_recover.solving.method import MethodState, Unsuitable
from jaxrl_recover.solving.policy import count_entries


@jax.tree_util.register_static
class _Setup:
    """What `init` found. It has no leaves, so a checkpoint leaves it out."""

    def __init__(self, **parts: Any) -> None:
        self.parts = parts


class _Work(NamedTuple):
    setup: _Setup
    ground: Ground
    levels: Level
    passes: int = 0  # Finished.
    fitted: int = 0  # Levels of the latest pass.


@dataclasses.dataclass(frozen=True)
class Backward:
    """Fitted backward induction, with two small networks a level.

    Attributes:
        width: The hidden units of each network. None is up to 32.
        samples: The states that a level is fitted on. None is 4,096 or 8,192.
        budget: The most simulator steps that the method takes.
        dtype: float32 or float64. With None the networks are in float32.
        effort: Each unit takes about four times the labels.

    Examples:
        >>> rr.Backward(width=8).width
        8
    """

    width: int | None = None
    samples: int | None = None
    budget: int | None = None
    dtype: FloatType = None
    effort: int = 0

    def __post_init__(self) -> None:
        for name in ("width", "samples", "budget"):
            if getattr(self, name) is not None:
                vars(self)[name] = as_count(name, getattr(self, name))
        if self.width is not None and self.width > MAX_WIDTH:
            raise ValueError(f"width must be at most {MAX_WIDTH}, got {self.width:,}")

    def init(self, key: jax.Array, sim: Simulator, start: Policy | None) -> MethodState:
        """Run the pilot rollouts, and choose the features and the sizes."""
        if sim.average:
            raise Unsuitable("Backward needs a horizon or a discount, and not average=True")
        if self.dtype is not None:
            sim = cast_inwards(sim, as_dtype(self.dtype))
        endless = sim.horizon is None
        if endless:
            sim = with_horizon(sim, int(np.clip(steps_until(sim, 0.007), 16, 1000)))
        signature = find_signature(sim, as_dtype(self.dtype))
        precision = np.dtype(np.float32) if self.dtype is None else signature.dtype
        try:
            choices = make_choices(sim.actions, signature.dtype)
        except ValueError as error:
            raise Unsuitable(str(error)) from None
        size = sum(leaf.size for leaf in jax.tree.leaves(signature.state))
        if not size:
            raise ValueError(
                "reset must return a state that holds a number. If none is needed, use 0."
            )
        shape = sim.horizon, len(choices.tried), max(size, count_entries(sim, signature))
        request = Request(*shape, self.budget, self.width, self.samples, endless, self.effort)
        if self.budget is not None and self.budget < least_budget(request):
            message = f"budget must be at least {least_budget(request):,} steps for one pass"
            raise Unsuitable(message, least_budget=least_budget(request))
        keys = jax.random.split(key, 3)
        player = Player(sim, signature, choices, batch_size(request), endless)
        trail = player.explore(keys[0], None, SURVEY_BATCHES, stray=1.0, refill=True)
        found = survey(keys[1], player, trail)
        sizes = plan_sizes(request, player.batch, found)
        ground = lay_ground(keys[2], trail, found.view, sizes, False)
        blank = blank_policy(keys[2], player, ground.view, sizes, precision)
        setup = _Setup(key=keys[2], player=player, found=found, sizes=sizes, trail=trail)
        setup.parts |= {"blank": blank, "stages": {}}
        levels = jax.tree.map(jnp.copy, blank.levels)
        return MethodState(_Work(setup, ground, levels), player.steps, best=start)

    def step(self, key: jax.Array, sim: Simulator, state: MethodState) -> MethodState:
        """Fit the next few levels."""
        work, parts = state.work, state.work.setup.parts
        player, found, sizes, blank = (parts[it] for it in ("player", "found", "sizes", "blank"))
        horizon, passes, number = player.sim.horizon, len(sizes.draws), work.passes
        values = [it.mean for it in state.scores]
        keys = jax.random.split(jax.random.fold_in(parts["key"], number), 3)
        player.steps = state.steps
        if work.fitted == horizon:
            score = state.scores[-1]
            agree = len(values) > 4 and np.ptp(values[-3:]) <= 0.02 * score.deviation
            flat = found.noisy and sizes.draws[number - 1] == sizes.draws[-1]
            if agree or (flat and abs(score.gain) <= 2 * score.stderr):
                return state._replace(ready=False, done=True, share=1.0)
            work = work._replace(fitted=0)
        guided = state.best is not None and (
            self.effort > 0 or number == 0 or number >= unguided_passes(found, passes)
        )
        if work.fitted == 0:
            trail = parts["trail"]
            if guided or sizes.exploring > SURVEY_BATCHES:
                guide, stray = as_policy(state.best) if guided else None, 0.75 - found.noisy / 4
                trail = player.explore(keys[0], guide, sizes.exploring, stray, not found.steady)
            if guided and found.noisy and player.sim.terminal is not None:
                trail = with_random_episodes(trail, parts["trail"])
            ground = lay_ground(keys[1], trail, found.view, sizes, guided)
            work = work._replace(ground=ground, levels=blank.levels)
        if work.fitted == 0 or number not in parts["stages"]:
            style, before = choose_style(found, horizon, passes, values[:number]), player.steps
            policy, draws = replace(blank, view=work.ground.view), sizes.draws[number]
            stages = make_stages(keys[2], player, found, sizes, draws, style, work.ground, policy)
            parts["stages"] = {number: stages}
            player.steps = before if work.fitted else player.steps
        (label, fit, store), levels = parts["stages"][number], jax.tree.map(jnp.copy, work.levels)
        fitted = min(work.fitted + math.ceil(horizon / 8), horizon)
        for h in map(jnp.int32, range(horizon - 1 - work.fitted, horizon - 1 - fitted, -1)):
            labels = label(levels, h)
            levels = store(levels, h, labels, fit(levels, h, labels))
        ready = fitted == horizon
        return state._replace(
            work=work._replace(levels=levels, fitted=fitted, passes=number + ready),
            steps=player.steps,
            share=(number + fitted / horizon) / passes,
            ready=ready,
            preferred=found.noisy,
            done=ready and number + 1 == passes,
        )

    def policies(self, sim: Simulator, state: MethodState) -> Sequence[Policy]:
        """Return the latest pass's policies. Its unfitted levels copy the last fitted one."""
        work, parts = state.work, state.work.setup.parts
        if not work.fitted:
            return []
        horizon = parts["player"].sim.horizon
        rows = np.maximum(np.arange(horizon), horizon - work.fitted)
        levels = jax.device_put(take(jax.device_get(work.levels), rows))
        policy = replace(parts["blank"], view=work.ground.view, levels=levels).finished(sim)
        blends = (jnp.asarray(it, policy.blend.dtype) for it in parts["sizes"].blends)
        return [replace(policy, blend=it) for it in blends]
