"""The states that a pass is fitted on: exploring rollouts, thinned where they crowd."""

import bisect
import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Finite, sample_many
from jaxrl_recover.inputs import as_count
from jaxrl_recover.mdp.rare_outcomes import Situations
from jaxrl_recover.mdp.simulator import Policy, Simulator, State, not_finite, nothing_allowed
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.model import BatchedSimulator, Step, join
from jaxrl_recover.solving.backward.settings import check_share
from jaxrl_recover.solving.backward.sizes import Sizes, pieces_at_once

# A reward is a spike if it is so many times the largest before it, and this share of their sum.
_SPIKE_RATIO, _SPIKE_SHARE = 4, 0.01


class Trajectories(NamedTuple):
    """Episodes side by side. Each level holds what preceded its step."""

    states: State
    observations: Float[np.ndarray, "H n m"]
    running: Bool[np.ndarray, "H n"]
    actions: Shaped[np.ndarray, "H n ..."]
    rewards: Float[np.ndarray, "H n"]
    continuing: Bool[np.ndarray, "H n"]  # The step led to a state that is not terminal.

    @property
    def terminate(self) -> bool:
        """Whether some episode ended before the horizon."""
        return bool(np.any(self.running[:-1] & ~self.continuing[:-1]))

    @property
    def situations(self) -> Situations:
        """The steps that were taken."""
        live = np.nonzero(self.running)
        return Situations(live[0].astype(np.int32), *take((self.states, self.actions), live))


class Sample(NamedTuple):
    """The states of one pass, and features that are scaled for them."""

    features: Features
    pool: State  # From all levels.
    own: State  # Each level's, with the axes of `running`.
    running: Bool[np.ndarray, "H n"]
    effective_horizon: int  # Few episodes outlive this level.

    def at(self, rng: np.random.Generator, h: int, count: int) -> State:
        """Return `count` states: the level's own that have not ended, and others from the pool."""
        mine = take(self.own, (h, np.asarray(self.running[h])))
        size, missing = len(jax.tree.leaves(self.pool)[0]), count - int(self.running[h].sum())
        return join([mine, take(self.pool, rng.choice(size, missing, False))], np.concatenate)


@dataclasses.dataclass(frozen=True)
class StateSampler:
    """Chooses the states that `Backward` fits on.

    Attributes:
        exploration: The largest share of an episode's actions that are random, when it follows a
            policy. With noisy steps it is two thirds of this.
        persistence: A random action is kept for several steps, since one that is drawn afresh at
            every step goes nowhere.
        thinning: A state's odds of being kept fall as this power of the number of its neighbours,
            so that rare states are fitted too. It is halved for episodes that follow a policy.
        detour: The most steps, on average, for which an episode leaves its policy.
        rare_share: The share of exploring episodes that are dealt a rare outcome.
        probes: If the simulator has a `probe`, one episode in so many jumps to a probed state,
            about so many times.
    """

    exploration: float = 0.75
    persistence: bool = True
    thinning: float = 1.0
    detour: int = 10
    rare_share: float = 0.2
    probes: int = 4

    def __post_init__(self) -> None:
        for name in ("exploration", "thinning", "rare_share"):
            check_share(name, getattr(self, name))
        vars(self)["detour"] = as_count("detour", self.detour)
        vars(self)["probes"] = as_count("probes", self.probes, 2)

    def steps(self, model: BatchedSimulator, batches: int) -> int:
        """Return the most simulator steps that `explore` takes."""
        return batches * model.batch * model.sim.horizon

    def explore(
        self,
        rng: np.random.Generator,
        model: BatchedSimulator,
        batches: int,
        policy: Policy | None = None,
        noisy: bool = False,
        refill: bool = True,
    ) -> Trajectories:
        """Run episodes that explore around `policy`, or with None, that act at random.

        With `refill`, an episode that ends is replaced by a copy of another.
        """
        rate = self.exploration * (2 / 3 if noisy else 1)
        options, together = _random_actions(rng, model), pieces_at_once(batches)
        parts = [
            self._batch(rng, model, options, policy, rate, refill, together)
            for _ in range(batches // together)
        ]
        return join(parts, np.concatenate, 1)

    def follow(
        self, rng: np.random.Generator, model: BatchedSimulator, policy: Policy
    ) -> Trajectories:
        """Run one batch of the policy's own episodes."""
        return self._batch(rng, model, np.asarray(model.choices.tried), policy, 0.0, False)

    def last_reward_spike(
        self, rng: np.random.Generator, model: BatchedSimulator, length: int
    ) -> int:
        """Return the last of `length` steps with a sudden reward that outweighs its discount, or 0.

        It runs one batch of random episodes of an endless problem.
        """
        try:
            played = self._batch(
                rng, model, _random_actions(rng, model), None, 0.0, True, 1, length
            )
        except ValueError:  # So long a run of random actions may overflow.
            return 0
        sizes = np.abs(played.rewards).max(axis=1).astype(float)
        weighted = sizes * model.sim.discount ** np.arange(length)
        sudden = sizes[1:] > _SPIKE_RATIO * np.maximum.accumulate(sizes)[:-1]
        steps = 1 + np.flatnonzero(
            sudden & (weighted[1:] > _SPIKE_SHARE * np.cumsum(weighted)[:-1])
        )
        return int(steps.max(initial=0))

    def select(
        self,
        rng: np.random.Generator,
        trajectories: Trajectories,
        features: Features,
        sizes: Sizes,
        guided: bool,
    ) -> Sample:
        """Choose the pool and each level's own states, and scale the features for the pool."""
        running = trajectories.running
        live = np.nonzero(running)
        x = features.unscaled_on_host(trajectories.observations[live])
        rows = thin(rng, x, sizes.pool, self.thinning / (2 if guided else 1))
        own = np.s_[:, np.arange(sizes.own) * running.shape[1] // max(sizes.own, 1)]
        pool = take(trajectories.states, take(live, rows))
        lasting = int(1.5 * np.count_nonzero(running.mean(axis=1) > 0.1))
        scaled = features.scaled_as(x[:, rows])
        return Sample(scaled, pool, take(trajectories.states, own), running[own], lasting)

    def _batch(
        self,
        rng: np.random.Generator,
        model: BatchedSimulator,
        options: Shaped[np.ndarray, "options ..."],
        policy: Policy | None,
        rate: float,
        refill: bool,
        batches: int = 1,
        length: int | None = None,
    ) -> Trajectories:
        horizon, count = length or model.sim.horizon, batches * model.batch
        longest = horizon / 4 if policy is None else min(horizon / 16, self.detour)
        pace = max(longest * self.persistence, 1.0) ** -rng.random(count)
        chances = rate * np.linspace(0, 1, count) ** 2
        states, running, levels = model.reset(rng, count), np.ones(count, bool), []
        held, exploring = rng.choice(options, count), rng.random(count) < chances
        # The states that rare outcomes lead to need values too.
        rare = self.rare_share / horizon * (rate > 0)
        for h in range(horizon):
            renew = rng.random(count) < pace
            held = _where(renew, rng.choice(options, count), held)
            exploring = np.where(renew, rng.random(count) < chances, exploring)
            if model.sim.probe is not None and (rate or policy is None):
                jump = (rng.random(count) < self.probes / horizon) | (h == 0)
                jump &= np.arange(count) % self.probes == 1
                states, running = _where(jump, model.probe(rng, h, count), states), running | jump
            actions = held
            if policy is not None:
                actions = _where(exploring, held, model.act(policy, h, states).astype(held.dtype))
            step = model.step(model.noise.draw(rng, count, rare), h, states, actions, running)
            _check(model.sim, h, states, step)
            outcome = step.actions, step.rewards, step.continuing
            levels.append((states, step.observations, step.running, *outcome))
            states, running = step.following, step.continuing
            if refill and running.any() and not running.all():
                rows = np.where(running, range(count), rng.choice(np.flatnonzero(running), count))
                states, running, held = take((states, running, held), rows)
        return Trajectories(*join(levels))


def thin(
    rng: np.random.Generator, x: Shaped[np.ndarray, "entries n"], count: int, power: float
) -> Int[np.ndarray, " count"]:
    """Return the numbers of `count` columns of x, at odds of their cell's count to the -power.

    The grid is the coarsest with a quarter as many occupied cells as columns are kept.
    """
    factors, kept = rng.integers(1, 2**31, len(x)), min(count, x.shape[1])
    centre, scale = Features.scaling(x[:, rng.integers(x.shape[1], size=2**12)])
    x = np.clip((x - centre[:, None]) / scale[:, None], -1e6, 1e6)
    resolutions = (2 ** np.arange(-2, 5.5, 0.5)).tolist()  # Cells to a deviation.

    def cells_at(resolution: float) -> np.ndarray:
        corners = np.floor(x * resolution).astype(np.int64)
        return np.einsum("i,in->n", factors, corners) % (2**20 - 3)

    def occupied(resolution: float) -> int:
        return int(np.count_nonzero(np.bincount(cells_at(resolution))))

    cells = cells_at(resolutions[bisect.bisect_left(resolutions[:-1], kept / 4, key=occupied)])
    crowding = np.bincount(cells)[cells] ** float(power) * rng.exponential(size=len(cells))
    return np.resize(rng.permutation(np.argpartition(crowding, kept - 1)[:kept]), count)


def _where(condition: Bool[np.ndarray, " n"], if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: np.where(condition, a.T, b.T).T, if_true, if_false)


def _random_actions(rng: np.random.Generator, model: BatchedSimulator) -> np.ndarray:
    """Return actions to draw from. Half of a continuous set's are the tried ones."""
    tried, actions = np.asarray(model.choices.tried), model.sim.actions
    if isinstance(actions, Finite):
        return tried
    key = jax.random.key(int(rng.integers(2**31)))
    uniform = np.asarray(_sample_many(key, actions, 2**12, tried.dtype))
    return np.concatenate([uniform, np.resize(tried, uniform.shape)])


_sample_many = compiled("count", "dtype", level=0)(sample_many)


def _check(sim: Simulator, h: int, states: State, step: Step) -> None:
    def shown(row: np.intp) -> str:
        return f"{jax.tree.map(str, take(states, row))!s:.300}"

    if step.stuck.any():
        raise nothing_allowed(f"at level {h}, in the state {shown(step.stuck.argmax())}", sim)
    finite = np.isfinite(step.rewards) & (np.isfinite(step.observations).all(1) | ~step.running)
    if not finite[row := finite.argmin()]:
        raise not_finite(
            f"at level {h}, for the action {step.actions[row]} in the state {shown(row)}"
        )
