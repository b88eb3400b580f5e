"""`Backward`: passes of fitted backward induction, a few levels at each step."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_recover._jax import meanwhile
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.inputs import FloatType, as_count, as_dtype
from jaxrl_recover.mdp.simulator import Policy, Simulator, as_policy, steps_until, with_horizon
from jaxrl_recover.numerics.arrays import host_generator, take
from jaxrl_recover.solving.backward.backup import Backup, Transitions
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.corrections import add_tail, remove_drift
from jaxrl_recover.solving.backward.features import Features, FeatureSearch
from jaxrl_recover.solving.backward.model import Model, join, to_host
from jaxrl_recover.solving.backward.noise import NoiseSource
from jaxrl_recover.solving.backward.pilot import Pilot, clocks, examine, is_periodic, is_symmetric
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.regression import Fit, Labels, Regression, Style
from jaxrl_recover.solving.backward.settings import check_share
from jaxrl_recover.solving.backward.sizes import (
    MAX_WIDTH,
    PILOT_BATCHES,
    Effort,
    Shape,
    Sizes,
    batch_size,
    economies,
    first_affordable,
    sizes_for,
)
from jaxrl_recover.solving.backward.states import Sample, StateSampler, Trajectories
from jaxrl_recover.solving.backward.values import Level, blank_level
from jaxrl_recover.solving.diagnose import diagnose
from jaxrl_recover.solving.method import MethodState, Score, Unsuitable
from jaxrl_recover.solving.policy import Reader, count_entries

_LEVELS_A_DRAW = 4  # Drawing from stored transitions costs more than a level's labels.


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Setup:
    """What `init` found. It has no leaves, so a checkpoint leaves it out."""

    seed: int
    model: Model
    shape: Shape
    pilot: Pilot
    random: Trajectories  # The pilot rollouts.
    features: Features
    sizes: Sizes
    blank: Callable[[np.random.Generator], Level]
    reader: Reader
    cache: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of stored transitions.

    def generator(self, *place: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *place])


class _Work(NamedTuple):
    setup: _Setup
    sample: Sample  # Of the present pass.
    fits: Fit  # Its levels so far, from the earliest on, and then two blank ones.
    number: int = 0  # Of the present pass.

    @property
    def fitted(self) -> int:
        return len(self.fits.level.knee) - 2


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
        slip: Without noise, one pass plans as if a random action were taken with this chance, and
            another with a third of it. That keeps a policy away from cliffs that fits blur.
        tolerance: Passes stop when they gain less than this share of the returns' deviation.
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
    tolerance: float = 0.02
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
        check_share("slip", self.slip)
        check_share("tolerance", self.tolerance)
        as_dtype(self.dtype)

    def init(self, key: jax.Array, sim: Simulator, start: Policy | None) -> MethodState:
        """Run the pilot rollouts, and choose the features and the sizes."""
        if sim.average:
            raise Unsuitable("Backward needs a horizon or a discount, and not average=True")
        if self.dtype is not None:
            sim = cast_inwards(sim, as_dtype(self.dtype))
        facts, rng = diagnose(sim, as_dtype(self.dtype)), host_generator(key)
        signature, reader = facts.signature, Reader.of(sim, facts.signature)
        if endless := sim.horizon is None:
            sim = with_horizon(sim, int(np.clip(steps_until(sim, 0.007), 16, 1000)))
        choices = make_choices(sim.actions, signature.dtype)
        if not (size := sum(leaf.size for leaf in jax.tree.leaves(signature.state))):
            raise ValueError(
                "reset must return a state that holds a number. If none is needed, use 0."
            )
        shape = Shape(sim.horizon, len(choices.tried), max(size, count_entries(sim, signature)))
        batch = batch_size(shape, self.samples, self.budget)

        noise = NoiseSource(rng, sim, signature, self.backup.scenarios)
        model = Model(sim, signature, choices, noise, batch, endless)
        random = self.states.explore(rng, model, PILOT_BATCHES)
        pilot = examine(rng, model, facts, random)
        features = self._choose_features(rng, model, random)
        sizes = self._choose_sizes(model, shape, pilot, features, guided=start is not None)
        # A table's indicators say all there is, so hidden units add nothing but work.
        weights = min(1200, sizes.samples // 4) * (features.table is None)
        width = self.width or int(np.clip(weights / (len(features.centre) + 1), 4, 32))
        precision = np.dtype(np.float32) if self.dtype is None else signature.dtype
        heads = sizes.spans * shape.actions
        blank = partial(
            blank_level,
            inputs=len(features.centre),
            heads=heads,
            width=width,
            dtype=signature.dtype,
            precision=precision,
        )

        seed = int(rng.integers(2**63))
        setup = _Setup(seed, model, shape, pilot, random, features, sizes, blank, reader)
        return MethodState(self._begin_pass(setup, 0, start), model.steps, best=start)

    def step(self, key: jax.Array, sim: Simulator, state: MethodState) -> MethodState:
        """Fit the next few levels, or after a pass, sample the states of the next."""
        work: _Work = state.work
        setup, passes = work.setup, len(work.setup.sizes.draws)
        setup.model.steps = state.steps
        if work.fitted < setup.shape.horizon:
            work = self._fit_levels(work, state.scores)
            if work.fitted == setup.shape.horizon and work.number in _corrected(
                setup.sizes, setup.pilot.noisy
            ):
                work = self._without_drift(work, self.policies(sim, state._replace(work=work))[-1])
        elif work.number + 1 == passes or self._has_settled(work, state):
            return state._replace(steps=setup.model.steps, share=1.0, ready=False, done=True)
        else:
            work = self._begin_pass(setup, work.number + 1, state.best)
        ready = work.fitted == setup.shape.horizon
        return state._replace(
            work=work,
            steps=setup.model.steps,
            share=(work.number + work.fitted / setup.shape.horizon) / passes,
            ready=ready,
            preferred=setup.pilot.noisy,
            done=ready and work.number + 1 == passes,
        )

    def policies(self, sim: Simulator, state: MethodState) -> Sequence[Policy]:
        """Return the present pass's policies. Its unfitted levels copy the last fitted one."""
        work: _Work = state.work
        if not work.fitted:
            return []
        model, horizon = work.setup.model, work.setup.shape.horizon
        rows = [0] if model.endless else np.maximum(np.arange(horizon) + work.fitted - horizon, 0)
        levels = jax.device_put(take(to_host(work.fits.level), rows))
        parts = work.setup.reader, jax.device_put(work.sample.features), model.choices, levels
        blends = [[1.0]] if work.setup.sizes.spans == 1 else [[1.0, 0.0], [0.5, 0.5], [0.0, 1.0]]
        return [
            NetworkPolicy(*parts, jax.device_put(blend), sim.discount, model.endless)
            for blend in np.array(blends, model.signature.dtype)
        ]

    def _choose_features(
        self, rng: np.random.Generator, model: Model, random: Trajectories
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
        self, model: Model, shape: Shape, pilot: Pilot, features: Features, guided: bool
    ) -> Sizes:
        """Return the sizes that the problem calls for, cut down until they fit the budget."""
        samples = 8192 if shape.horizon <= 32 else 4096
        if features.table is not None:
            samples = min(samples, 64 * len(features.table))
        samples = self.samples or min(samples, shape.most_samples)
        draws = self.backup.wanted_draws(shape, samples, model.noise) if pilot.noisy else 1
        passes = (
            5
            if pilot.noisy
            else int(np.clip(12_000 // (shape.horizon * (shape.actions + 4)), 4, 7))
        )
        if self.effort:
            samples = self.samples or min(4 * samples, shape.most_samples)
            draws *= 4 ** (self.effort - 1 + bool(self.samples)) if pilot.noisy else 1
            passes = 1 if pilot.noisy else 4
        wanted = Effort(samples, draws, self.passes or passes, not pilot.noisy)
        own = 0 if model.endless else 1 if pilot.clocked else 0.75 if pilot.noisy else 0.5
        repeat = self.backup.action_repeat and shape.horizon >= 8
        left = (self.budget or math.inf) - model.steps

        def cost(sizes: Sizes) -> int:
            rollouts = len(sizes.draws) - (not guided and _reuses_pilot(sizes))
            labels = self.backup.steps(shape, sizes, int(np.sum(~pilot.usual)))
            batches = rollouts * sizes.batches + len(_corrected(sizes, pilot.noisy))
            return self.states.steps(model, batches) + labels

        def affordable(shared: bool) -> Sizes:
            efforts = economies(wanted, self.samples is not None)
            candidates = [sizes_for(it, model.batch, own, shared, repeat) for it in efforts]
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

    def _begin_pass(self, setup: _Setup, number: int, best: Policy | None) -> _Work:
        """Sample the states of a pass."""
        model, pilot, sizes, rng = setup.model, setup.pilot, setup.sizes, setup.generator(number)
        # Near the cautious first policy, the bold second pass would not find the shortcuts.
        unguided = number == 1 and not pilot.noisy and len(sizes.draws) >= 4 and not self.effort
        guide, rollouts = None if unguided or best is None else as_policy(best), setup.random
        if guide is not None or not _reuses_pilot(sizes):
            # States that all levels share should be met as often as episodes meet them.
            refill = not sizes.shared
            rollouts = self.states.explore(rng, model, sizes.batches, guide, pilot.noisy, refill)
        if guide is not None and pilot.noisy and model.sim.terminal is not None:
            # A policy that stops never shows what lies beyond, and the bound needs values there.
            rollouts = join([rollouts, take(setup.random, np.s_[:, ::2])], np.concatenate, 1)
        sample = self.states.select(rng, rollouts, setup.features, sizes, guide is not None)
        blank = setup.blank(rng)
        return _Work(setup, sample, join([Fit(blank, blank)] * 2), number)

    def _fit_levels(self, work: _Work, scores: Sequence[Score]) -> _Work:
        """Label and fit about a second's worth of levels."""
        setup, (horizon, actions, _) = work.setup, work.setup.shape
        pilot, sizes, choices = setup.pilot, setup.sizes, setup.model.choices
        style = self._style(setup, work.number, scores)
        # Noise smooths the value, so two quick passes are often enough.
        rises = pilot.noisy and not self.effort and len(sizes.draws) > 1
        share = min(0.3 * 4.0 ** (work.number - 1 + (len(sizes.draws) == 2)), 1) if rises else 1.0
        earlier, effort = to_host(work.fits), 0.0
        kept, blank = min(work.fitted + 2, _LEVELS_A_DRAW), take(earlier.level, -1)
        fits, earlier = [take(earlier, it) for it in range(kept)], take(earlier, np.s_[kept:])
        for h in reversed(range(horizon - work.fitted)):
            before, first = setup.model.steps, not work.number and h == horizon - 1
            with contextlib.ExitStack() as stack:
                x = np.zeros((len(setup.features.centre), sizes.samples), setup.reader.dtype)
                for compiler in self.regression.compilers(blank, x) if first else ():
                    stack.enter_context(meanwhile(compiler))
                labels = self._label(work, h, fits, style)
            if setup.model.endless and h == horizon // 4:
                known = join([join(fits), earlier], np.concatenate)
                labels = add_tail(labels, known, horizon // 4 - 1, setup.model.sim.discount)
            steps = self.regression.steps_at(h, horizon, work.sample.reach, share)
            fit = self.regression.fit(fits[0], blank, choices, labels, steps, style)
            fits.insert(0, to_host(fit))
            # In seconds on one core, roughly. The clock itself would make runs differ.
            slowness = 1e-7 if setup.model.sim.default_budget is None else 2e-5
            effort += slowness * (setup.model.steps - before) + first
            effort += 0.002 + sizes.samples * (3e-6 * steps + 5e-7 * actions)
            if effort >= 1:
                break
        return work._replace(fits=join([join(fits), earlier], np.concatenate))

    def _without_drift(self, work: _Work, policy: Policy) -> _Work:
        model, rng = work.setup.model, work.setup.generator(work.number, 0, 1)
        played = self.states.follow(rng, model, policy)
        terminates = played.terminate or work.setup.random.terminate
        arguments = work.sample.features, played, model.sim.discount, model.endless, terminates
        levels = remove_drift(to_host(work.fits.level), *arguments)
        return work._replace(fits=work.fits._replace(level=levels))

    def _label(self, work: _Work, h: int, later: list[Fit], style: Style) -> Labels:
        setup, sample, rng = work.setup, work.sample, work.setup.generator(work.number, h + 1)
        model, sizes, usual = setup.model, setup.sizes, setup.pilot.usual
        repeat = h + 2 < setup.shape.horizon and (not sizes.shared or all(usual[h : h + 2]))
        if sizes.shared and usual[h]:
            transitions = self._stored(work, h, later)
        elif setup.pilot.noisy:
            states, draws = sample.at(rng, h, sizes.samples), sizes.draws[work.number]
            return self.backup.by_scenarios(rng, model, sample.features, h, states, draws, later[0])
        else:
            states = sample.at(rng, h, sizes.samples)
            transitions = self.backup.transitions(model, sample.features, h, states, sizes, repeat)
        discount = model.sim.discount
        return self.backup.by_transitions(transitions, discount, later, repeat, style.slip > 0)

    def _stored(self, work: _Work, h: int, later: list[Fit]) -> Transitions:
        """Return a draw of the pool's transitions, which serves a few levels in a row.

        A resumed run takes the pool's steps again, and counts them once.
        """
        setup, sample, usual = work.setup, work.sample, work.setup.pilot.usual
        model, cache, since = setup.model, setup.cache, (len(usual) - 1 - h) % _LEVELS_A_DRAW
        is_new = not usual[h + 1 :].any()
        if is_new or cache.get("pass") != work.number:
            level, before = int(np.argmax(usual[:-2] & usual[1:-1])), model.steps
            arguments = model, sample.features, level, sample.pool, setup.sizes
            cache.update(pool=self.backup.transitions(*arguments, repeat=True), level=None)
            cache["pass"], model.steps = work.number, model.steps if is_new else before
        if cache["level"] != h + since:
            rng, count = setup.generator(work.number, h + since + 1, 1), setup.sizes.samples
            value, discount = later[since].guide, model.sim.discount
            cache["drawn"] = self.backup.emphasise(rng, cache["pool"], count, discount, value)
            cache["level"] = h + since
        return cache["drawn"]

    def _style(self, setup: _Setup, number: int, scores: Sequence[Score]) -> Style:
        """Return the style of a pass. Each kind has one, and then that which last did better."""
        if setup.pilot.noisy:  # The highest of noisy labels is biased.
            return Style(noisy=True)
        wary, sober, bold = Style(self.slip, True), Style(self.slip / 3), Style(0.0, True)
        if number < 2:
            return bold if number or len(setup.sizes.draws) == 1 else wary
        means = [it.mean for it in scores[:number]]
        careful, daring = [*means, 0.0, 0.0][:2]
        for mean in means[2:]:
            careful, daring = (mean, daring) if careful >= daring else (careful, mean)
        return sober if careful >= daring else bold

    def _has_settled(self, work: _Work, state: MethodState) -> bool:
        """Return whether further passes would gain nothing."""
        setup, scores = work.setup, state.scores
        if not scores or state.best is None:
            return False
        last, small = scores[-1], self.tolerance * scores[-1].deviation
        if setup.pilot.noisy:
            return work.number > 0 and abs(last.gain) <= max(2 * last.stderr, small / 2)
        top = float(setup.random.rewards.max())
        most = top * np.sum(setup.model.sim.discount ** np.arange(setup.shape.horizon))
        if top > 0 and math.isclose(last.mean, most, rel_tol=1e-5):
            # Every step got the highest reward. A rare failure shows only in more episodes.
            rng, batches = setup.generator(work.number, 0, 2), 0 if self.budget else 8
            played = (self.states.follow(rng, setup.model, state.best) for _ in range(batches))
            return all(np.all(it.rewards >= top * (1 - 1e-5)) for it in played)
        return len(scores) > 4 and bool(np.ptp([it.mean for it in scores[-3:]]) <= small)


def _corrected(sizes: Sizes, noisy: bool) -> range:
    """Return the passes whose drift is removed: those near a policy, without noise."""
    return range(2, len(sizes.draws) if not noisy else 0)


def _reuses_pilot(sizes: Sizes) -> bool:
    """Return whether the pilot rollouts are enough for a pass on random episodes."""
    return sizes.batches <= 2 * PILOT_BATCHES
