"""One pass of `Backward`: sample its states, then label and fit each level from the last."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrl_recover._jax import meanwhile
from jaxrl_recover.mdp.simulator import Policy, as_policy
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.backward.backup import (
    ActionTransitions,
    Backup,
    StepCount,
    check_finite_labels,
)
from jaxrl_recover.solving.backward.corrections import add_tail, remove_drift
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.model import BatchedSimulator, join, to_host
from jaxrl_recover.solving.backward.pilot import Pilot
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.regression import FittedLevel, PassSettings, Regression
from jaxrl_recover.solving.backward.sizes import Sizes
from jaxrl_recover.solving.backward.states import Sample, StateSampler, Trajectories
from jaxrl_recover.solving.backward.targets import LevelLabels
from jaxrl_recover.solving.backward.values import Level
from jaxrl_recover.solving.policy import Reader


class Pass(NamedTuple):
    """How far a pass has come."""

    number: int
    sample: Sample
    fits: FittedLevel  # Its levels so far, from the earliest on, and then two blank ones.

    @property
    def fitted(self) -> int:
        return len(self.fits.level.knee) - 2


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Passes:
    """All that the passes of a run share. It has no leaves, so a checkpoint leaves it out."""

    seed: int
    model: BatchedSimulator
    reader: Reader
    pilot: Pilot
    random: Trajectories  # The pilot rollouts.
    features: Features
    sizes: Sizes
    blank: Callable[[np.random.Generator], Level]
    states: StateSampler
    backup: Backup
    regression: Regression
    stored: tuple[int, ActionTransitions] | None = None  # A pass, and its pool's transitions.

    @property
    def horizon(self) -> int:
        return self.model.sim.horizon

    def generator(self, *place: int) -> np.random.Generator:
        """Return random numbers that depend on the place alone, however the work was divided."""
        return np.random.default_rng([self.seed, *place])

    def begin(self, number: int, guide: Policy | None) -> Pass:
        """Sample the states of a pass: near the `guide`, or with None, on random episodes."""
        model, noisy, sizes, rng = self.model, self.pilot.noisy, self.sizes, self.generator(number)
        guided, rollouts = guide is not None, self.random
        if guided or not sizes.reuses_pilot:
            # States that all levels share should be met as often as episodes meet them.
            policy, refill = as_policy(guide) if guided else None, not sizes.shared
            rollouts = self.states.explore(rng, model, sizes.batches, policy, noisy, refill)
        if guided and noisy and model.sim.terminal is not None:
            # A policy that stops never shows what lies beyond, and the bound needs values there.
            rollouts = join([rollouts, take(self.random, np.s_[:, ::2])], np.concatenate, 1)
        sample = self.states.select(rng, rollouts, self.features, sizes, guided)
        blank = self.blank(rng)
        return Pass(number, sample, join([FittedLevel(blank, blank)] * 2))

    def advance(self, present: Pass, settings: PassSettings, share: float) -> Pass:
        """Label and fit about a second's worth of levels, with `share` of the solver's steps."""
        model, horizon, samples = self.model, self.horizon, self.sizes.samples
        done = to_host(present.fits)
        near, far = [take(done, 0), take(done, 1)], take(done, np.s_[2:])
        blank, seconds = take(done.level, -1), 0.0
        pending = []  # What the host reads once all these levels are under way.
        for h in reversed(range(horizon - present.fitted)):
            first = not present.number and h == horizon - 1
            with contextlib.ExitStack() as stack:
                for compiler in self.regression.compilers(blank, samples) if first else ():
                    stack.enter_context(meanwhile(compiler))
                labels, count = self._label(present, h, near, settings)
            if model.endless and h == horizon // 4:
                later = join([join(to_host(near)), far], np.concatenate)
                labels = add_tail(to_host(labels), later, horizon // 4 - 1, model.sim.discount)
            steps = self.regression.steps_at(h, horizon, present.sample.effective_horizon, share)
            # Before the horizon or an unusual level, each level's policy differs from the next's.
            ahead = int(np.argmin(np.append(self.pilot.usual[h:-1], False)))
            now = settings._replace(memory=settings.memory * min(ahead / 30, 1.0))
            if self.pilot.stationary and ahead < 2 and h + ahead < horizon - 1:
                steps += math.ceil(self.regression.solver_steps / 16 / np.sum(~self.pilot.usual))
            fit, finite = self.regression.fit(near[0], blank, model.choices, labels, steps, now)
            near.insert(0, fit)
            pending.append((h, finite, count))
            # A rough estimate, for one core. The clock itself would make runs differ.
            seconds += (2e-5 if model.sim.default_budget else 1e-7) * count.most
            seconds += first + 0.003 + samples * (4e-6 * steps + 6e-7 * len(model.choices.tried))
            if seconds >= 1:
                break
        near, checks = to_host((near, pending))
        for h, finite, count in checks:
            model.steps += int(count.each) * int(count.calls)
            check_finite_labels(model, h, finite)
        return present._replace(fits=join([join(near), far], np.concatenate))

    def without_drift(self, present: Pass, lower: bool) -> Pass:
        """Correct a finished pass's values by its own episodes. Unless `lower`, they only rise."""
        model, rng = self.model, self.generator(present.number, 0, 1)
        played = self.states.follow(rng, model, self.policies(present)[-1])
        terminates = played.terminate or self.random.terminate
        arguments = present.sample.features, played, model.sim.discount, model.endless, terminates
        levels = remove_drift(to_host(present.fits.level), *arguments, lower)
        return present._replace(fits=present.fits._replace(level=levels))

    def policies(self, present: Pass) -> list[NetworkPolicy]:
        """Return a policy for each blend of the repeats. Unfitted levels copy a fitted one."""
        model, skipped = self.model, self.horizon - present.fitted
        rows = [0] if model.endless else np.maximum(np.arange(self.horizon) - skipped, 0)
        levels = jax.device_put(take(to_host(present.fits.level), rows))
        parts = self.reader, jax.device_put(present.sample.features), model.choices, levels
        blends = [[1.0]] if self.sizes.repeats == 1 else [[1.0, 0.0], [0.5, 0.5], [0.0, 1.0]]
        return [
            NetworkPolicy(*parts, jax.device_put(blend), model.sim.discount, model.endless)
            for blend in np.array(blends, model.signature.dtype)
        ]

    def _label(
        self, present: Pass, h: int, later: list[FittedLevel], settings: PassSettings
    ) -> tuple[LevelLabels, StepCount]:
        """Return level h's labels, given the `later` levels from the nearest on."""
        (number, sample, _), model, sizes = present, self.model, self.sizes
        rng, usual = self.generator(number, h + 1), self.pilot.usual
        repeat = h + 2 < self.horizon and (not sizes.shared or all(usual[h : h + 2]))
        if sizes.shared and usual[h]:
            transitions, count = self._stored(present, h).draw(rng, sizes.samples), StepCount()
        else:
            arguments = model, sample.features, h, sample.at(rng, h, sizes.samples)
            if self.pilot.noisy:
                return self.backup.by_scenarios(rng, *arguments, sizes.draws[number], later[0])
            transitions, count = self.backup.transitions(*arguments, sizes.repeats, repeat)
        discount, slips = model.sim.discount, settings.slip > 0
        return self.backup.by_transitions(transitions, discount, later, repeat, slips), count

    def _stored(self, present: Pass, h: int) -> ActionTransitions:
        """Return the pool's transitions. A resumed run takes them again, and counts them once."""
        (number, sample, _), model, usual = present, self.model, self.pilot.usual
        is_new = not usual[h + 1 :].any()
        if is_new or self.stored is None or self.stored[0] != number:
            level = int(np.argmax(usual[:-2] & usual[1:-1]))
            arguments = model, sample.features, level, sample.pool, self.sizes
            transitions, steps = self.backup.stored_transitions(*arguments)
            self.stored, model.steps = (number, transitions), model.steps + steps * is_new
        return self.stored[1]
