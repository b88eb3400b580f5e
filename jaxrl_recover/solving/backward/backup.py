"""The Bellman backup: for every tried action at a level's states, a reward plus the next value."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._device import is_cpu
from jaxrl_recover._jax import PyTree, compiled, concurrently
from jaxrl_recover.inputs import as_count
from jaxrl_recover.mdp.rollouts import Episodes, permitted, stuck
from jaxrl_recover.mdp.simulator import Simulator, State, count_threads, find_signature, not_finite
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.model import (
    BatchedSimulator,
    advance_with,
    begin_at,
    join,
    to_host,
)
from jaxrl_recover.solving.backward.noise import Draws, NoiseSource, Scenario
from jaxrl_recover.solving.backward.regression import FittedLevel, Targets
from jaxrl_recover.solving.backward.sizes import ProblemSize, Sizes
from jaxrl_recover.solving.backward.values import Level
from jaxrl_recover.solving.policy import observation

_STEPS_A_PASS = 2e8  # About the most, for a small noisy simulator.


class Outcomes(NamedTuple):
    """Where each of K actions leads from each of n states."""

    rewards: Any  # (K, n)
    x: Any  # (K, inputs, n)
    running: Any  # (K, n)


class ActionTransitions(NamedTuple):
    """Some states' features, and the outcomes of taking each action once, and perhaps twice."""

    x: Any  # (inputs, n)
    weights: Any  # (n,). Zero if the state is terminal.
    outcomes: tuple[Outcomes, ...]

    def draw(self, rng: np.random.Generator, count: int) -> "ActionTransitions":
        """Return those of `count` random states."""
        rows = np.sort(rng.choice(len(self.weights), count, replace=False))
        return jax.tree.map(lambda it: it.take(rows, axis=-1), self)


@dataclasses.dataclass(frozen=True)
class Backup:
    """Labels each action at each state. All actions meet the same noise, so differences are sharp.

    Attributes:
        draws: The scenarios of a noisy step at each state, at least 2. None chooses up to 120.
        scenarios: Weigh the distinct draws of the noise, or stratify it. False takes plain draws.
        action_repeat: Without noise, also label each action when it is taken twice in a row,
            which makes a small advantage stand out. Episodes then choose between three blends.
    """

    draws: int | None = None
    scenarios: bool = True
    action_repeat: bool = True

    def __post_init__(self) -> None:
        if self.draws is not None:
            vars(self)["draws"] = as_count("draws", self.draws, 2)

    def wanted_draws(self, shape: ProblemSize, samples: int, noise: NoiseSource) -> int:
        """Return the scenarios that a noisy problem calls for."""
        horizon, actions, state_size = shape
        # The more actions there are, and the more levels share the return, the closer the best two.
        enough = min(32 * math.sqrt(actions * max(horizon / 10, 1)), 120)
        if noise.is_exact(int(enough)):
            enough = noise.outcomes or 0
        elif noise.pooled:
            enough = min(enough, 16 * math.sqrt(noise.entries))
        most = _STEPS_A_PASS / (horizon * samples * actions * (1 + state_size / 8))
        return self.draws or int(max(min(enough, max(most, 4)), 2))

    def steps(self, shape: ProblemSize, sizes: Sizes, unusual: int) -> int:
        """Return the most simulator steps of all passes, given the number of unusual levels."""
        if sizes.shared:
            states = sizes.pool * sizes.spans + unusual * sizes.samples
        else:
            states = shape.horizon * sizes.samples * sizes.spans
        return sum(sizes.draws) * states * shape.actions

    def by_scenarios(
        self,
        rng: np.random.Generator,
        model: BatchedSimulator,
        features: Features,
        h: int,
        states: State,
        draws: int,
        later: FittedLevel,
    ) -> Targets:
        """Return the labels of a noisy step: means over at most `draws` scenarios."""
        scenarios = model.noise.scenarios(rng, len(jax.tree.leaves(states)[0]), draws)

        def label(scenario: Scenario) -> tuple[jax.Array, ...]:
            found, steps = _try_sharded(model, features, scenario.noise(), h, states, 1, False)
            returns = _returns(later.guide, found.outcomes[0], model.sim.discount)
            return returns, steps, found.x, found.weights

        # Programs that span devices must start in one order on all of them.
        threaded = is_cpu() and len(label_devices(model.sim)) == 1
        each: Any = partial(concurrently, threads=count_threads(model.sim)) if threaded else map
        first, *rest = label(scenarios[0])  # It compiles, which two threads would do.
        means: list[Any] = [np.zeros(first.shape, first.dtype)] * (scenarios[-1].replicate + 1)
        means[0] = _add(means[0], float(scenarios[0].weight), first)
        for start in range(1, len(scenarios), 32):  # So many labels are held at a time.
            some = scenarios[start : start + 32]
            for (replicate, weight, _), found in zip(some, each(label, some), strict=True):
                means[replicate] = _add(means[replicate], float(weight), found[0])
        means, (steps, x, weights) = jax.device_get((means, rest))
        returns = np.array(means, float)[:, None]
        model.steps += int(steps) * len(scenarios)
        _check(model, h, returns)
        return Targets(np.asarray(x), returns, np.asarray(weights, float))

    def transitions(
        self,
        model: BatchedSimulator,
        features: Features,
        h: int,
        states: State,
        sizes: Sizes,
        repeat: bool,
    ) -> ActionTransitions:
        """Return those of a step without noise. Actions are repeated only with `repeat`."""
        noise, parts = model.noise.draw(np.random.default_rng(0), sizes.samples), []
        for start in range(0, len(jax.tree.leaves(states)[0]), sizes.samples):
            some = take(states, slice(start, start + sizes.samples))
            found, steps = _try_sharded(model, features, noise, h, some, sizes.spans, repeat)
            model.steps += int(steps)
            parts.append(to_host(found))
        whole: ActionTransitions = join(parts, np.concatenate, -1)
        _check(model, h, np.stack([it.rewards for it in whole.outcomes])[None])
        return whole

    def by_transitions(
        self,
        transitions: ActionTransitions,
        discount: float,
        later: list[FittedLevel],
        repeat: bool,
        slips: bool,
    ) -> Targets:
        """Return the labels of a step without noise.

        Args:
            later: The next two levels.
            repeat: The outcomes of repeated actions hold on this level.
            slips: The guides allow for slips, so the levels' own values need labels too.
        """
        once, *twice = transitions.outcomes
        returns = _back_up(later[0].guide, once, discount)
        held = [_back_up(later[1].guide, it, discount**2) if repeat else returns for it in twice]
        actual = _back_up(later[0].level, once, discount) if slips else None
        weights = transitions.weights.astype(float)
        return Targets(transitions.x, np.stack([returns, *held])[None], weights, actual)


def label_devices(sim: Simulator) -> list[Any]:
    """Return the devices that share a level's states. A chosen default device is kept to."""
    alone = sim.default_budget or jax.config.values["jax_default_device"] is not None
    devices = jax.local_devices()[: 1 if alone else 8]
    return devices[: 2 ** (len(devices).bit_length() - 1)]


def _try_sharded(
    model: BatchedSimulator,
    features: Features,
    noise: Draws,
    h: int,
    states: State,
    spans: int,
    repeat: bool,
) -> tuple[ActionTransitions, jax.Array]:
    devices, rows = label_devices(model.sim), (noise, states)
    if len(devices) > 1 and not len(jax.tree.leaves(states)[0]) % len(devices):
        mesh = jax.sharding.Mesh(np.array(devices), ("states",))
        rows = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("states")))
    steps = np.int32(spans if repeat else 1)
    return try_actions(model.sim, model.choices.tried, features, np.int32(h), *rows, steps, spans)


@compiled("spans", level=1)
def try_actions(
    sim: Simulator,
    tried: jax.Array,
    features: Features,
    h: Any,
    noise: Draws,
    states: State,
    steps: Any,
    spans: int,
) -> tuple[ActionTransitions, jax.Array]:
    """Take each action `steps` times, of at most `spans`. Also return the simulator steps taken.

    An action that is not allowed gives way to the nearest that is.
    """
    signature = find_signature(sim, features.centre.dtype)
    start = begin_at(sim, signature, h, states)
    start = start._replace(running=start.running & ~stuck(sim, h, start))

    def inputs(level: jax.Array, states: State) -> jax.Array:
        level = jnp.minimum(level, sim.horizon - 1)
        see = jax.vmap(lambda it: observation(sim.observe, level, it, signature.dtype))
        return features(see(states))

    def hold(action: jax.Array) -> PyTree:
        def step(level: jax.Array, episodes: Episodes) -> Episodes:
            actions = jnp.broadcast_to(action, (len(start.running), *action.shape))
            actions = permitted(sim, level, episodes.states, actions) if sim.allowed else actions
            return advance_with(noise, sim, signature, level, episodes, actions, h)

        def record(episodes: Episodes, level: jax.Array) -> tuple[Episodes, Outcomes]:
            taken = True if spans == 1 else level < h + steps
            after = jax.lax.cond(taken, step, lambda _, it: it, level, episodes)
            x = inputs(level + 1, after.states)
            # A state that is not finite shows in its reward, where it is looked for.
            running = after.running & (level + 1 < sim.horizon)
            sound = jnp.isfinite(x).all(axis=0) | ~running
            return after, Outcomes(jnp.where(sound, after.returns, jnp.nan), x, running)

        end, outcomes = jax.lax.scan(record, start, h + jnp.arange(spans, dtype=jnp.int32))
        return tuple(take(outcomes, span) for span in range(spans)), end.steps

    outcomes, taken = jax.lax.map(hold, tried)
    return ActionTransitions(inputs(h, start.states), start.running, outcomes), taken.sum()


@compiled(level=1)
def _add(total: jax.Array, weight: float, returns: jax.Array) -> jax.Array:
    return total + weight * returns


def _back_up(level: Level, outcomes: Outcomes, discount: float) -> np.ndarray:
    return np.asarray(_returns(level, outcomes, discount), float)


@compiled(level=1)
def _returns(level: Level, outcomes: Outcomes, discount: float) -> jax.Array:
    def one(outcome: Outcomes) -> jax.Array:
        def with_value() -> jax.Array:
            later = jnp.where(outcome.running, level.worth(outcome.x), 0)
            return outcome.rewards + discount * later

        return jax.lax.cond(outcome.running.any(), with_value, lambda: outcome.rewards)

    return jax.lax.map(one, outcomes)


def _check(model: BatchedSimulator, h: int, returns: np.ndarray) -> None:
    if not (finite := np.isfinite(returns).all(axis=(0, 1, 3))).all():
        raise not_finite(f"near level {h}, for the action {model.choices.tried[finite.argmin()]}")
