"""The Bellman backup: for every tried action at a level's states, a reward plus the next value."""

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover._device import is_cpu
from jaxrl_recover._jax import PyTree, compiled, concurrently
from jaxrl_recover.inputs import as_count
from jaxrl_recover.mdp.rollouts import Episodes, permitted, stuck
from jaxrl_recover.mdp.simulator import Simulator, State, count_threads, find_signature, not_finite
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.model import (
    BatchedSimulator,
    HostArray,
    advance_with,
    begin_at,
    join,
    to_host,
)
from jaxrl_recover.solving.backward.noise import Draws, NoiseSource, Scenario
from jaxrl_recover.solving.backward.regression import FittedLevel
from jaxrl_recover.solving.backward.sizes import ProblemSize, Sizes, pieces_at_once
from jaxrl_recover.solving.backward.targets import LevelLabels
from jaxrl_recover.solving.backward.values import Level
from jaxrl_recover.solving.policy import observation

_ACTIONS_A_PIECE = 4  # A scenario with so many is as much work as a CPU takes at once.
_HELD = 32  # The most calls whose labels wait to be added up.


class Outcomes(NamedTuple):
    """Where each of K actions leads from each of n states."""

    rewards: Float[HostArray, "K n"]
    x: Float[HostArray, "K inputs n"]
    running: Bool[HostArray, "K n"]


class StepCount(NamedTuple):
    """The simulator steps of a level. They stay on the device, so that the host can run ahead."""

    each: Int[Array, ""] | int = 0
    calls: int = 0
    most: int = 0  # A bound on their product, which the host knows.


class ActionTransitions(NamedTuple):
    """Some states' features, and the outcomes of taking each action once, and perhaps twice."""

    x: Float[HostArray, "inputs n"]
    running: Bool[HostArray, " n"]
    outcomes: tuple[Outcomes, ...]

    def draw(self, rng: np.random.Generator, count: int) -> "ActionTransitions":
        """Return the transitions of `count` random states."""
        rows = np.sort(rng.choice(len(self.running), count, replace=False))
        return jax.tree.map(lambda leaf: leaf.take(rows, axis=-1), self)


@dataclasses.dataclass(frozen=True)
class Backup:
    """Labels each action at each state. All actions meet the same noise, so differences are sharp.

    Attributes:
        draws: The scenarios of a noisy step at each state, at least 2. None chooses.
        most_draws: The most that it chooses.
        work: About the most steps of a pass that it chooses, for a small simulator.
        scenarios: Weigh the distinct draws of the noise, or stratify it. False takes plain draws.
        action_repeat: Without noise, also label each action when it is taken twice in a row,
            which makes a small advantage stand out. Episodes then choose between three blends.
    """

    draws: int | None = None
    most_draws: int = 120
    work: int = 200_000_000
    scenarios: bool = True
    action_repeat: bool = True

    def __post_init__(self) -> None:
        vars(self)["most_draws"] = as_count("most_draws", self.most_draws, 2)
        vars(self)["work"] = as_count("work", self.work)
        if self.draws is not None:
            vars(self)["draws"] = as_count("draws", self.draws, 2)

    def wanted_draws(self, problem: ProblemSize, samples: int, noise: NoiseSource) -> int:
        """Return the scenarios that a noisy problem calls for."""
        horizon, actions, state_size = problem
        # The more actions there are, and the more levels share the return, the closer the best two.
        enough = min(32 * math.sqrt(actions * max(horizon / 10, 1)), self.most_draws)
        if noise.is_exact(int(enough)):
            enough = noise.outcomes or 0
        elif noise.pooled:
            enough = min(enough, 16 * math.sqrt(noise.entries))
        most = self.work / (horizon * samples * actions * (1 + state_size / 8))
        return self.draws or int(max(min(enough, max(most, 4)), 2))

    def steps(self, problem: ProblemSize, sizes: Sizes, unusual: int) -> int:
        """Return the most simulator steps of all passes, given the number of unusual levels."""
        if sizes.shared:
            states = sizes.pool * sizes.repeats + unusual * sizes.samples
        else:
            states = problem.horizon * sizes.samples * sizes.repeats
        return sum(sizes.draws) * states * problem.actions

    def by_scenarios(
        self,
        rng: np.random.Generator,
        model: BatchedSimulator,
        features: Features,
        h: int,
        states: State,
        draws: int,
        later: FittedLevel,
    ) -> tuple[LevelLabels, StepCount]:
        """Return the labels of a noisy step, which are means over at most `draws` scenarios."""
        count, actions = len(jax.tree.leaves(states)[0]), len(model.choices.tried)
        scenarios, dtype = model.noise.scenarios(rng, count, draws), model.signature.dtype
        replicates = scenarios[-1].replicate + 1
        size = pieces_at_once(len(scenarios) // replicates, -(-actions // _ACTIONS_A_PIECE))
        groups = [scenarios[start : start + size] for start in range(0, len(scenarios), size)]
        rows = jax.tree.map(lambda leaf: leaf.repeat(size, axis=0), states)

        def label(group: list[Scenario]) -> tuple[jax.Array, ...]:
            noise = join([scenario.noise() for scenario in group], np.stack, 1)
            noise = [leaf.reshape(count * size, *leaf.shape[2:]) for leaf in noise]
            found, steps = _try_sharded(model, features, noise, h, rows, 1, False)
            returns = _returns(later.planning, found.outcomes[0], model.sim.discount)
            return returns, steps, found.x, found.running

        def add(totals: Any, group: list[Scenario], returns: jax.Array) -> jax.Array:
            weights: Any = np.array([scenario.weight for scenario in group], dtype)
            return _add(totals, group[0].replicate, weights, returns)

        # Programs that span devices must start in one order on all of them.
        threaded = is_cpu() and len(label_devices(model.sim)) == 1
        each: Any = partial(concurrently, threads=count_threads(model.sim)) if threaded else map
        first, steps, x, running = label(groups[0])  # It compiles, which two threads would both do.
        totals = add(np.zeros((replicates, 1, actions, count), dtype), groups[0], first)
        for start in range(1, len(groups), _HELD):
            some = groups[start : start + _HELD]
            for group, found in zip(some, each(label, some), strict=True):
                totals = add(totals, group, found[0])
        if size > 1:
            x, running = x[:, ::size], running[::size]
        most = count * actions * len(scenarios)
        return LevelLabels(x, totals, running), StepCount(steps, len(groups), most)

    def transitions(
        self,
        model: BatchedSimulator,
        features: Features,
        h: int,
        states: State,
        repeats: int,
        repeat: bool,
    ) -> tuple[ActionTransitions, StepCount]:
        """Return the transitions of a step without noise. Actions repeat only with `repeat`."""
        count = len(jax.tree.leaves(states)[0])
        noise = model.noise.draw(np.random.default_rng(0), count)
        found, steps = _try_sharded(model, features, noise, h, states, repeats, repeat)
        return found, StepCount(steps, 1, count * len(model.choices.tried) * repeats)

    def stored_transitions(
        self, model: BatchedSimulator, features: Features, h: int, pool: State, sizes: Sizes
    ) -> tuple[ActionTransitions, int]:
        """Return the transitions of a pool of states on the host, and the steps that they took."""
        pieces = np.arange(len(jax.tree.leaves(pool)[0])).reshape(-1, sizes.samples)
        found = [
            self.transitions(model, features, h, take(pool, rows), sizes.repeats, True)
            for rows in pieces
        ]
        parts, counts = zip(*to_host(found), strict=True)
        whole: ActionTransitions = join(list(parts), np.concatenate, -1)
        rewards = np.stack([outcome.rewards for outcome in whole.outcomes])
        check_finite_labels(model, h, np.isfinite(rewards).all(axis=(0, 2)))
        return whole, sum(int(count.each) for count in counts)

    def by_transitions(
        self,
        transitions: ActionTransitions,
        discount: float,
        later: list[FittedLevel],
        repeat: bool,
        slips: bool,
    ) -> LevelLabels:
        """Return the labels of a step without noise.

        Args:
            later: The next two levels.
            repeat: The outcomes of repeated actions hold on this level.
            slips: The planning values allow for slips, so the levels' own values need labels too.
        """
        once, *twice = transitions.outcomes
        returns = _returns(later[0].planning, once, discount)
        held = [
            _returns(later[1].planning, outcomes, discount**2) if repeat else returns
            for outcomes in twice
        ]
        actual = _returns(later[0].level, once, discount) if slips else None
        return LevelLabels(transitions.x, _stack(returns, *held), transitions.running, actual)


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
    repeats: int,
    repeat: bool,
) -> tuple[ActionTransitions, jax.Array]:
    devices, rows = label_devices(model.sim), (noise, states)
    if len(devices) > 1 and not len(jax.tree.leaves(states)[0]) % len(devices):
        mesh = jax.sharding.Mesh(np.array(devices), ("states",))
        rows = jax.device_put(rows, jax.NamedSharding(mesh, jax.P("states")))
    steps = np.int32(repeats if repeat else 1)
    return try_actions(model.sim, model.choices.tried, features, np.int32(h), *rows, steps, repeats)


@compiled("repeats", level=1)
def try_actions(
    sim: Simulator,
    tried: Shaped[Array, "K ..."],
    features: Features,
    h: Any,
    noise: Draws,
    states: State,
    steps: Any,
    repeats: int,
) -> tuple[ActionTransitions, jax.Array]:
    """Take each action `steps` times, of at most `repeats`. Also return the simulator steps taken.

    An action that is not allowed gives way to the nearest that is.
    """
    signature = find_signature(sim, features.centre.dtype)
    start = begin_at(sim, signature, h, states)
    start = start._replace(running=start.running & ~stuck(sim, h, start))

    def inputs(level: jax.Array, states: State) -> jax.Array:
        level = jnp.minimum(level, sim.horizon - 1)
        see = jax.vmap(lambda one: observation(sim.observe, level, one, signature.dtype))
        return features(see(states))

    def hold(action: jax.Array) -> PyTree:
        def step(level: jax.Array, episodes: Episodes) -> Episodes:
            actions = jnp.broadcast_to(action, (len(start.running), *action.shape))
            actions = permitted(sim, level, episodes.states, actions) if sim.allowed else actions
            return advance_with(noise, sim, signature, level, episodes, actions, h)

        def record(episodes: Episodes, level: jax.Array) -> tuple[Episodes, Outcomes]:
            taken = True if repeats == 1 else level < h + steps
            after = jax.lax.cond(taken, step, lambda _, same: same, level, episodes)
            x = inputs(level + 1, after.states)
            # A state that is not finite shows in its reward, where it is looked for.
            running = after.running & (level + 1 < sim.horizon)
            sound = jnp.isfinite(x).all(axis=0) | ~running
            return after, Outcomes(jnp.where(sound, after.returns, jnp.nan), x, running)

        end, outcomes = jax.lax.scan(record, start, h + jnp.arange(repeats, dtype=jnp.int32))
        return tuple(take(outcomes, number) for number in range(repeats)), end.steps

    outcomes, taken = jax.lax.map(hold, tried)
    return ActionTransitions(inputs(h, start.states), start.running, outcomes), taken.sum()


@compiled(level=1)
def _add(
    totals: Float[Array, "replicates 1 K n"],
    replicate: int,
    weights: Float[Array, " m"],
    returns: Float[Array, "K n*m"],
) -> Float[Array, "replicates 1 K n"]:
    """Add the weighted returns of m scenarios to one replicate."""
    return totals.at[replicate, 0].add(jnp.sum(returns.reshape(*totals.shape[2:], -1) * weights, 2))


@compiled(level=0)
def _stack(*returns: jax.Array) -> Float[Array, "1 repeats K n"]:
    return jnp.stack(returns)[None]


@compiled(level=1)
def _returns(level: Level, outcomes: Outcomes, discount: float) -> Float[Array, "K n"]:
    """Return each outcome's reward plus the level's discounted value of its state."""

    def one(outcome: Outcomes) -> jax.Array:
        def with_value() -> jax.Array:
            later = jnp.where(outcome.running, level.state_value(outcome.x), 0)
            return outcome.rewards + discount * later

        return jax.lax.cond(outcome.running.any(), with_value, lambda: outcome.rewards)

    return jax.lax.map(one, outcomes)


def check_finite_labels(model: BatchedSimulator, h: int, finite: Bool[np.ndarray, " K"]) -> None:
    """Raise unless every tried action's labels on level h were finite."""
    if not finite.all():
        raise not_finite(f"near level {h}, for the action {model.choices.tried[finite.argmin()]}")
