"""`Backward`: passes of fitted backward induction, a few levels at each step."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_recover._jax import replace
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, check_positive
from jaxrl_recover.mdp.evaluate import WEIGHT_LEFT
from jaxrl_recover.mdp.simulator import Policy, Simulator, enumerated, steps_until, with_horizon
from jaxrl_recover.numerics.arrays import host_generator, take
from jaxrl_recover.solving.backward.backup import Backup
from jaxrl_recover.solving.backward.choices import MAX_ACTIONS, make_choices
from jaxrl_recover.solving.backward.features import Features, FeatureSearch
from jaxrl_recover.solving.backward.model import BatchedSimulator, join
from jaxrl_recover.solving.backward.noise import NoiseSource
from jaxrl_recover.solving.backward.passes import Pass, Passes
from jaxrl_recover.solving.backward.pilot import Pilot, clocks, examine, is_periodic, is_symmetric
from jaxrl_recover.solving.backward.regression import PassSettings, Regression
from jaxrl_recover.solving.backward.settings import check_share
from jaxrl_recover.solving.backward.sizes import (
    MAX_WIDTH,
    PILOT_BATCHES,
    Effort,
    ProblemSize,
    Sizes,
    batch_size,
    economies,
    first_affordable,
    sizes_for,
)
from jaxrl_recover.solving.backward.states import StateSampler, Trajectories
from jaxrl_recover.solving.backward.values import blank_level
from jaxrl_recover.solving.diagnose import diagnose
from jaxrl_recover.solving.method import MethodState, Score, Unsuitable
from jaxrl_recover.solving.policy import Reader, count_entries

_LEAST_DEPTH = 16


class _BackwardState(NamedTuple):
    passes: Passes
    present: Pass


@dataclasses.dataclass(frozen=True)
class Backward:
    """Fitted backward induction, for few actions with any states and any simulator.

    A pass goes from the last level to the first. It tries every action at a sample of states, and
    fits two small networks to the results: the value and the advantages. The first pass samples
    where random episodes go, and later ones near the best policy so far.

    Attributes:
        width: The hidden units of each network, at most 128. None is up to 32.
        samples: The states that a level is fitted on. None is 4,096 or 8,192, if the budget allows.
        budget: The most simulator steps that the method itself takes. `solve` sets it.
        dtype: float32 or float64. With None the simulator runs in its own types, and the networks
            in float32.
        effort: Each unit takes about four times the labels. `solve` raises it if a gap is too wide.
        passes: The most passes. None is 5 if steps are noisy, and otherwise 4 to 7.
        slip: Without noise, the first pass plans as if a random action were taken with this chance,
            and some later ones with a third of it. That keeps a policy clear of blurred cliffs.
        memory: Without noise, and over 100 or more alike levels, the next level's share in the
            targets of the advantages. Their small errors then average out.
        tolerance: Passes stop when they gain less than this share of the returns' deviation.
        tail: An endless problem is planned until this weight is left. The rest is extrapolated.
        depth: The most levels for which an endless problem is planned.
        rare_share: The most of a budget that the search for rare outcomes takes.
        features: The part that chooses the networks' inputs.
        states: The part that chooses the states.
        backup: The part that labels each action at those states.
        regression: The part that fits the networks to the labels.

    Examples:
        >>> sim = rr.Simulator(
        ...     horizon=2,
        ...     actions=rr.Finite([-1.0, 1.0]),
        ...     step=lambda key, h, place, push: (-jnp.abs(place + push), place + push),
        ...     reset=lambda key: 2.0,
        ... )
        >>> result = rr.solve(key, sim, method=rr.Backward(width=4, samples=64, passes=1))
        >>> float(result.value.mean)
        -1.0

    References:
        Munos and Szepesvári, "Finite-Time Bounds for Fitted Value Iteration" (2008).
    """

    width: int | None = None
    samples: int | None = None
    budget: int | None = None
    dtype: FloatType = None
    effort: int = 0
    passes: int | None = None
    slip: float = 0.3
    memory: float = 0.9
    tolerance: float = 0.02
    tail: float = 0.007
    depth: int = 1000
    rare_share: float = 0.15
    features: FeatureSearch = dataclasses.field(default_factory=FeatureSearch)
    states: StateSampler = dataclasses.field(default_factory=StateSampler)
    backup: Backup = dataclasses.field(default_factory=Backup)
    regression: Regression = dataclasses.field(default_factory=Regression)

    def __post_init__(self) -> None:
        for name in ("width", "samples", "budget", "passes"):
            if getattr(self, name) is not None:
                vars(self)[name] = as_count(name, getattr(self, name))
        vars(self)["effort"] = as_count("effort", self.effort, 0)
        if self.width is not None and self.width > MAX_WIDTH:
            raise ValueError(f"width must be at most {MAX_WIDTH}, got {self.width:,}")
        vars(self)["depth"] = as_count("depth", self.depth, _LEAST_DEPTH)
        for name in ("slip", "memory", "tolerance", "tail", "rare_share"):
            check_share(name, getattr(self, name))
        check_positive("tail", self.tail)
        as_dtype(self.dtype)

    def init(self, key: jax.Array, sim: Simulator, start: Policy | None) -> MethodState:
        """Run the pilot rollouts, and choose the features and the sizes."""
        if sim.average:
            raise Unsuitable("Backward needs a horizon or a discount, and not average=True")
        sim = enumerated(sim, MAX_ACTIONS)
        if self.dtype is not None:
            sim = cast_inwards(sim, as_dtype(self.dtype))
        facts, rng = diagnose(sim, as_dtype(self.dtype)), host_generator(key)
        signature, reader = facts.signature, Reader.of(sim, facts.signature)
        if endless := sim.horizon is None:
            sim = with_horizon(
                sim, int(np.clip(steps_until(sim, self.tail), _LEAST_DEPTH, self.depth))
            )
        choices = make_choices(sim.actions, signature.dtype)
        size = sum(leaf.size for leaf in jax.tree.leaves(signature.state))
        problem = ProblemSize(
            sim.horizon, len(choices.tried), max(size, count_entries(sim, signature))
        )
        batch = batch_size(problem, self.samples, self.budget)

        noise = NoiseSource(rng, sim, signature, self.backup.scenarios)
        model = BatchedSimulator(sim, signature, choices, noise, batch, endless)
        if endless and (depth := self._levels_to_plan(rng, model)) > sim.horizon:
            problem, model.sim = problem._replace(horizon=depth), replace(sim, horizon=depth)
            model.batch = batch_size(problem, self.samples, self.budget)
        random = self.states.explore(rng, model, 1)
        if not facts.on_host:  # An adapter's key may not fix its outcome.
            most = (self.budget or math.inf) * self.rare_share
            model.steps += noise.seek_rare_outcomes(rng, random.situations, most)
        random = join(
            [random, self.states.explore(rng, model, PILOT_BATCHES - 1)], np.concatenate, 1
        )
        pilot = examine(rng, model, facts, random)
        features = self._choose_features(rng, model, random)
        sizes = self._choose_sizes(model, problem, pilot, features, guided=start is not None)
        # A table's indicators say all there is, so hidden units add nothing but work.
        weights = min(1200, sizes.samples // 4) * (features.table is None)
        width = self.width or int(np.clip(weights / (len(features.centre) + 1), 4, 32))
        precision = np.dtype(np.float32) if self.dtype is None else signature.dtype
        layout = len(features.centre), sizes.repeats * problem.actions, width
        passes = Passes(
            *(int(rng.integers(2**63)), model, reader, pilot, random, features, sizes),
            lambda rng: blank_level(rng, *layout, signature.dtype, precision),
            *(self.states, self.backup, self.regression),
        )
        return MethodState(_BackwardState(passes, passes.begin(0, start)), model.steps, best=start)

    def step(self, key: jax.Array, sim: Simulator, state: MethodState) -> MethodState:
        """Fit the next few levels, or after a pass, sample the states of the next."""
        passes, present = state.work
        number, count, noisy = present.number, len(passes.sizes.draws), passes.pilot.noisy
        passes.model.steps = state.steps
        if present.fitted < passes.horizon:
            present = passes.advance(present, *self._pass_settings(passes, number, state.scores))
            if present.fitted == passes.horizon and not noisy:
                # An early value that is too high shows a policy that left its fitted states.
                present = passes.without_drift(present, lower=number >= np.clip(count - 1, 1, 2))
        elif number + 1 == count or self._has_settled(passes, number, state):
            return state._replace(steps=passes.model.steps, share=1.0, ready=False, done=True)
        else:
            # Near the cautious first policy, the bold second pass would not find the shortcuts.
            unguided = number == 0 and not noisy and count >= 4 and not self.effort
            present = passes.begin(number + 1, None if unguided else state.best)
        ready = present.fitted == passes.horizon
        return state._replace(
            work=_BackwardState(passes, present),
            steps=passes.model.steps,
            share=(present.number + present.fitted / passes.horizon) / count,
            ready=ready,
            preferred=noisy,
            done=ready and present.number + 1 == count,
        )

    def policies(self, sim: Simulator, state: MethodState) -> Sequence[Policy]:
        """Return the present pass's policies. Its unfitted levels copy the last fitted one."""
        passes, present = state.work
        return passes.policies(present) if present.fitted or state.best is None else []

    def _levels_to_plan(self, rng: np.random.Generator, model: BatchedSimulator) -> int:
        """Return an endless problem's levels. No extrapolation foresees a late prize or loss."""
        horizon, length = model.sim.horizon, min(steps_until(model.sim, WEIGHT_LEFT), self.depth)
        late = self.states.last_reward_spike(rng, model, length) if horizon < length else 0
        return min(horizon + late * (2 * late > horizon), self.depth)

    def _choose_features(
        self, rng: np.random.Generator, model: BatchedSimulator, random: Trajectories
    ) -> Features:
        seen, running = random.observations, random.running
        varying = (np.ptp(seen[running], axis=0) > 0) & (~clocks(seen, running) | model.endless)
        h = np.flatnonzero(running.any(axis=1))[-1]
        final = take((seen, random.actions, random.rewards), (h, running[h]))
        tests = (partial(it, rng, model, random) for it in (is_periodic, is_symmetric))
        try:
            return self.features.choose(seen[running], varying, *final, *tests)
        except Unsuitable as refusal:
            refusal.steps = model.steps
            raise

    def _choose_sizes(
        self,
        model: BatchedSimulator,
        problem: ProblemSize,
        pilot: Pilot,
        features: Features,
        guided: bool,
    ) -> Sizes:
        """Return the sizes that the problem calls for, cut down until they fit the budget."""
        samples = 8192 if problem.horizon <= 32 else 4096
        if features.table is not None:
            samples = min(samples, 64 * len(features.table))
        samples = self.samples or min(samples, problem.most_samples)
        draws = self.backup.wanted_draws(problem, samples, model.noise) if pilot.noisy else 1
        work = problem.horizon * (problem.actions + 4)  # The fits cost as much as four actions.
        passes = 5 if pilot.noisy else int(np.clip(13_000 // work, 4, 7))
        if self.effort:
            samples = self.samples or min(4 * samples, problem.most_samples)
            draws *= 4 ** (self.effort - 1 + bool(self.samples)) if pilot.noisy else 1
            passes = 1 if pilot.noisy else 4
        wanted = Effort(samples, draws, self.passes or passes, not pilot.noisy)
        own = 0 if model.endless else 1 if pilot.clocked else 0.75 if pilot.noisy else 0.5
        repeat = self.backup.action_repeat and problem.horizon >= 8
        left = (self.budget or math.inf) - model.steps

        def cost(sizes: Sizes) -> int:
            rollouts = len(sizes.draws) - (not guided and sizes.reuses_pilot)
            labels = self.backup.steps(problem, sizes, int(np.sum(~pilot.usual)))
            batches = rollouts * sizes.batches + len(sizes.draws) * (not pilot.noisy)
            return self.states.steps(model, batches) + labels

        def affordable(shared: bool) -> Sizes:
            efforts = economies(wanted, self.samples is not None)
            candidates = [sizes_for(effort, model.batch, own, shared, repeat) for effort in efforts]
            return first_affordable(candidates, cost, left)

        sizes = affordable(shared=False)
        # Tests may miss how one level differs, so they are relied on only if steps are scarce.
        scarce = sizes.samples < min(512, samples) or cost(sizes) > left
        if pilot.stationary and not pilot.noisy and (pilot.proved or scarce):
            sizes = affordable(shared=True)
        if cost(sizes) > left:
            least = cost(sizes) + model.steps
            raise Unsuitable(
                f"budget must be at least {least:,} steps for one pass with "
                f"samples={sizes.samples:,}, got {self.budget:,}. Raise it, or leave samples out.",
                model.steps,
                least_budget=math.ceil(1.5 * least),  # The rollouts grow with the budget.
            )
        return sizes

    def _pass_settings(
        self, passes: Passes, number: int, scores: Sequence[Score]
    ) -> tuple[PassSettings, float]:
        """Return the settings of a pass, and its share of the solver's steps."""
        count = len(passes.sizes.draws)
        if passes.pilot.noisy:  # Noise smooths the value, so two quick passes are often enough.
            share = 0.3 * 4.0 ** (number - 1 + max(3 - count, 0) + 2 * self.effort)
            return PassSettings(noisy=True), min(share, 1.0)
        memory = self.memory * (passes.horizon >= 100 and passes.pilot.stationary)
        cautious, moderate = (
            PassSettings(self.slip, True),
            PassSettings(self.slip / 3, memory=memory),
        )
        bold = PassSettings(0.0, True, memory=memory)
        if number < 2:
            return bold if number or count == 1 else cautious, 1.0
        # No one kind suits every problem, so the one that did better at its last turn goes on.
        means = [score.mean for score in scores[:number]]
        careful, daring = [*means, 0.0, 0.0][:2]
        for mean in means[2:]:
            careful, daring = (mean, daring) if careful >= daring else (careful, mean)
        return moderate if careful >= daring else bold, 1.0

    def _has_settled(self, passes: Passes, number: int, state: MethodState) -> bool:
        """Return whether further passes would gain nothing."""
        if not (scores := state.scores) or state.best is None:
            return False
        last, small = scores[-1], self.tolerance * scores[-1].deviation
        if passes.pilot.noisy:
            return number > 0 and abs(last.gain) <= max(2 * last.stderr, small / 2)
        top = float(passes.random.rewards.max())
        most = top * np.sum(passes.model.sim.discount ** np.arange(passes.horizon))
        if top > 0 and math.isclose(last.mean, most, rel_tol=1e-5):
            # Every step got the highest reward. A rare failure shows only in more episodes.
            rng, batches = passes.generator(number, 0, 2), 0 if self.budget else 8
            played = (self.states.follow(rng, passes.model, state.best) for _ in range(batches))
            return all(np.all(it.rewards >= top * (1 - 1e-5)) for it in played)
        return len(scores) > 4 and bool(np.ptp([it.mean for it in scores[-3:]]) <= small)
