"""The loop of `solve`: step a method, keep the best policy, and save both."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jaxrl_recover._jax import replace
from jaxrl_recover.bounds.sequential_test import InterimTest
from jaxrl_recover.mdp.simulator import Policy, Simulator
from jaxrl_recover.solving.checkpointing import pack_candidate, unpack_candidate
from jaxrl_recover.solving.doubts import Doubt, is_improving, scale_of
from jaxrl_recover.solving.method import (
    Method,
    MethodState,
    SampleCoverage,
    Score,
    Unsuitable,
    with_settings,
)
from jaxrl_recover.solving.policy import RulePolicy
from jaxrl_recover.solving.selection import PolicyCandidate, PolicyEvaluator, Returns, score
from jaxrl_recover.solving.settings import DriverSettings
from jaxrl_recover.storage.checkpoint import Checkpoint

_BAR_SHARE = 0.85  # The search fills this much of the progress bar, and the evaluation the rest.
_SAVED_STATE_FIELDS = ("steps", "share", "preferred", "done", "bounds", "doubt_flags")


class Position(NamedTuple):
    """How far a run has come. A round tries the methods in turn, until one leaves no doubt.

    Attributes:
        episode_counts: The evaluator's `EpisodeCounts`. The first budget sets them for good.
        budget: The budget of the call in which the round began.
        round_budget: The steps that the round may take.
        effort: The number of earlier rounds whose gap was too wide.
        method_index: The present method's place among the methods.
        method_budget: The steps that the present method may take.
        method_calls: How often the present method's `step` has been called.
        ended: The present method has stopped, and so has the round unless another method follows.
        competing: The present method competes with one that finished earlier in the round.
        steps: The steps so far, except those that the present method and the evaluator count.
        steps_before_round: The steps of all earlier rounds.
        policy_values: The mean return of each candidate, on the selection episodes.
        gap_tests: How often earlier rounds tested the gap against `epsilon`.
        interim_tests: What earlier rounds measured of the value and the bound.
    """

    episode_counts: tuple[int, ...]
    budget: int | None
    round_budget: int | None
    round: int = 0
    effort: int = 0
    method_index: int = 0
    method_budget: int | None = None
    method_calls: int = 0
    ended: bool = False
    competing: bool = False
    steps: int = 0
    steps_before_round: int = 0
    policy_values: tuple[float, ...] = ()
    gap_tests: int = 0
    interim_tests: tuple[InterimTest, ...] = ()


@dataclasses.dataclass
class Search:
    """One run of `solve`, up to the evaluation of its best policy.

    Attributes:
        always_tried: This many of the first methods all run, however well one of them ends.
        start: The policy that the user gave, which the best never falls below.
        deadline: When the search must stop, on the monotonic clock.
        warm_start: The policy that was the best when the present method began.
        state: The present method's state.
        max_returns: The most that any candidate earned on each of the selection episodes.
        saved_state: What a checkpoint holds of `state`, if the present method resumes from one.
    """

    key: jax.Array
    sim: Simulator
    methods: Sequence[Method]
    always_tried: int
    evaluator: PolicyEvaluator
    store: Checkpoint
    position: Position
    start: PolicyCandidate | None
    deadline: float
    bar: tqdm
    settings: DriverSettings
    best: PolicyCandidate | None = None
    warm_start: PolicyCandidate | None = None
    state: MethodState | None = None
    max_returns: Returns | None = None
    saved_state: dict[str, Any] | None = None

    @property
    def steps(self) -> int:
        """Return all the simulator steps of the run so far."""
        return self.position.steps + self.evaluator.steps + self._method_steps

    @property
    def has_own_bound(self) -> bool:
        """Return whether the best policy's method bounded its gap, from a counted sample."""
        return SampleCoverage.of(self.best and self.best.bounds).draws > 0

    @property
    def _earlier_draws(self) -> float:
        """Return the draws behind the warm start's own bound, or 0 if it has none."""
        return SampleCoverage.of(self.warm_start and self.warm_start.bounds).draws

    @property
    def _method_steps(self) -> int:
        return self.state.steps if self.state else 0

    def run(self) -> PolicyCandidate:
        """Finish the round, or go on until the deadline has passed and there is a policy."""
        refusals: list[tuple[Method, Unsuitable]] = []
        while (index := self.position.method_index) < len(self.methods):
            method = self.methods[index]
            if self.best and not self.saved_state and time.monotonic() > self.deadline:
                break
            try:
                self._run_method(method)
                if not self._another_method_follows():
                    break
                self._switch_method(index + 1, self._method_steps)
                self._update(competing=True)
            except Unsuitable as refusal:
                refusals.append((method, refusal))
                self._switch_method(index + 1, max(refusal.steps, self._method_steps))
        else:
            if not (self.position.round or self.position.competing):
                raise self._explain_refusals(refusals)
            self._update(ended=True)
        if self.best is None:
            raise ValueError(f"{_name(method)} finished with no policy")
        return self.best

    def has_grown(self, budget: int | None) -> bool:
        """Return whether the budget is larger than when the round began."""
        return (budget or math.inf) > (self.position.budget or math.inf)

    def may_retry(self, budget: int | None) -> bool:
        """Return whether another round may help. None does once the samples have ceased to grow."""
        if not self.position.ended or self.state is None:
            return False
        if self.has_grown(budget):
            return True
        extended = self.position.round and self._earlier_draws
        if extended and SampleCoverage.of(self.state.bounds).draws <= self._earlier_draws:
            return False
        return self.position.effort < self.settings.retries

    def begin_round(self, budget: int | None, round_budget: int | None, **changes: Any) -> None:
        """Begin another round from the best policy, with any further changes to the position."""
        self._update(steps_before_round=self.steps, round=self.position.round + 1, competing=False)
        self._switch_method(0, self._method_steps)
        self._update(budget=budget, round_budget=round_budget, **changes)

    def resume(self, saved: dict[str, Any]) -> None:
        """Take over the policies and the method's state that a checkpoint holds."""
        self.best = unpack_candidate(saved["best"], self.evaluator, self.start)
        self.warm_start = unpack_candidate(saved["warm_start"], self.evaluator, self.start)
        self.saved_state, self.max_returns = saved["state"], saved["max_returns"]
        self.evaluator.steps = 0  # The saved position counts them.

    def _update(self, **changes: Any) -> None:
        self.position = self.position._replace(**changes)

    def _another_method_follows(self) -> bool:
        """Return whether the present method has stopped, and the next one gets a trial."""
        following = self.position.method_index + 1
        if not (self.position.ended and self.state) or following == len(self.methods):
            return False
        return following < self.always_tried or bool(self.state.doubt_flags)

    def _switch_method(self, index: int, spent: int) -> None:
        """Move to the method at `index`, and count the steps that the present one has `spent`."""
        self.warm_start, self.state, self.saved_state = self.best, None, None
        steps = self.position.steps + spent
        self._update(method_index=index, method_calls=0, ended=False, steps=steps)

    def _run_method(self, method: Method) -> None:
        """Step the method until it should stop or time runs out, and compare its policies."""
        method, key = self._configure(method), self.key
        # A method's own sample is extended. A new one might miss what made the last test fail.
        key_round = 0 if self._earlier_draws else self.position.round
        for number in (key_round, self.position.method_index):
            key = jax.random.fold_in(key, number)
        self.bar.set_description(f"Solving by {_name(method)}", refresh=False)
        state = self.state = self._initial_state(jax.random.fold_in(key, 0), method)
        self._write()  # A path that cannot be written fails before the work.
        try:
            while not self.position.ended:
                if time.monotonic() > self.deadline and self._stop_early(method, state):
                    return
                calls = self.position.method_calls + 1
                state = _on_host(method.step(jax.random.fold_in(key, calls), self.sim, state))
                if ready := state.ready:
                    state = self._select(method, state, method.policies(self.sim, state))
                position = self.position._replace(
                    method_calls=calls, ended=self._should_stop(state)
                )
                self.state, self.position = state, position
                self._record_doubts(method, state)
                if ready or position.ended or self.store.is_due:
                    self._write()
                self.bar.update(max(_BAR_SHARE * min(state.share, 1) - self.bar.n, 0))
        except KeyboardInterrupt:
            self._write()
            raise

    def _should_stop(self, state: MethodState) -> bool:
        """Return whether the method is done, has stalled or lost, or has run out of budget."""
        if state.done or _has_stalled(state.scores, self.settings.patience):
            return True
        return not self._can_compare(state) or (self.position.competing and _has_lost(state))

    def _record_doubts(self, method: Method, state: MethodState) -> None:
        """Attach a method's doubts to its best policy, and lift them after another's trial."""
        if self.best is None:
            return
        if self.best.method == _name(method):
            flags, last = state.doubt_flags, state.scores and state.scores[-1]
            if last and self._another_method_follows():  # Its scores will be gone by the end.
                scale = scale_of(last.mean, last.deviation)
                flags |= int(Doubt.IMPROVING) * is_improving(state.scores, True, scale)
            self.best = self.best._replace(doubt_flags=flags)
        elif self.position.competing and self.position.ended:
            self.best = self.best._replace(doubt_flags=self.best.doubt_flags & int(Doubt.IMPROVING))

    def _configure(self, method: Method) -> Method:
        """Return the method with its share of the budget, and with the round's effort."""
        position, settings = self.position, self.settings
        if position.round_budget is None:
            return with_settings(method, effort=position.effort or None)
        if not position.method_calls:
            reserve = self.evaluator.cost(self.evaluator.counts.evaluation_batches + 1)
            unreserved = 1 - reserve / position.round_budget
            share = np.clip(unreserved, settings.method_share / 2, settings.method_share)
            left = share * position.round_budget - (self.steps - position.steps_before_round)
            left *= settings.trial_share if position.method_index + 1 < len(self.methods) else 1
            self._update(method_budget=max(int(left), 1))
        budget = min(self.position.method_budget or 1, getattr(method, "budget", None) or math.inf)
        return with_settings(method, budget=budget, effort=position.effort or None)

    def _initial_state(self, key: jax.Array, method: Method) -> MethodState:
        """Return the method's first state, or the state that a checkpoint holds."""
        state = method.init(key, self.sim, self.warm_start and self.warm_start.policy)
        if not isinstance(state, MethodState):
            raise TypeError(
                f"{_name(method)}.init must return an rr.MethodState, got {state!r:.200}"
            )
        if saved := self.saved_state:
            scores = tuple(Score(*numbers) for numbers in saved["scores"])
            fields = {name: saved[name] for name in _SAVED_STATE_FIELDS}
            state = state._replace(work=self.store.restore(state.work), scores=scores, **fields)
        return _on_host(state)._replace(best=self.best and self.best.policy)

    def _stop_early(self, method: Method, state: MethodState) -> bool:
        """Save the run, and compare what the method has. Return whether there is a policy."""
        self._write()
        grace_is_over = time.monotonic() > self.deadline + self.settings.grace_seconds
        is_late = self.position.method_calls or grace_is_over
        if policies := method.policies(self.sim, state) if is_late else ():
            # There is no time to choose among them.
            self._select(method, state._replace(preferred=False, done=True), policies[:1])
        return self.best is not None

    def _select(
        self, method: Method, state: MethodState, policies: Sequence[Policy]
    ) -> MethodState:
        """Compare the policies with the best so far, and return the state with their score."""
        candidates = [
            PolicyCandidate(policy, _name(method), None, state.bounds, state.doubt_flags)
            for policy in map(self.evaluator.as_learned, policies)
        ]
        if self.best is None and state.done and len(candidates) == 1:
            self.best = candidates[0]
        elif candidates:
            candidates = list(map(self.evaluator.with_returns, candidates))
            challenger = self.evaluator.best_of(candidates)
            best = self.best and self.evaluator.with_returns(self.best)
            earned = [self.max_returns, *(each and each.returns for each in (best, *candidates))]
            self.max_returns = np.max([row for row in earned if row is not None], axis=0)
            assert challenger.returns is not None
            paired = score(challenger.returns, best and best.returns)
            if best is None or self._beats(challenger, best, paired, state.preferred):
                best = challenger
            elif isinstance(best.policy, RulePolicy) and not isinstance(
                challenger.policy, RulePolicy
            ):
                best = best._replace(policy=replace(best.policy, critic=challenger.policy))
            values = (*self.position.policy_values, paired.mean)
            self.best, self.position = best, self.position._replace(policy_values=values)
            state = state._replace(scores=(*state.scores, paired))
        return state._replace(ready=False, best=self.best and self.best.policy)

    def _beats(
        self, challenger: PolicyCandidate, best: PolicyCandidate, paired: Score, preferred: bool
    ) -> bool:
        """Return whether the challenger, whose score against the best is `paired`, replaces it."""
        if self.position.round and self.has_own_bound:  # Episodes miss what such samples show.
            return SampleCoverage.of(challenger.bounds).includes(SampleCoverage.of(best.bounds))
        if isinstance(challenger.bounds, np.ndarray):  # It is nearer optimal than episodes resolve.
            return paired.gain >= -3 * paired.stderr
        if self.start is not None:
            assert challenger.returns is not None
            over_start = score(challenger.returns, self.start.returns)
            if over_start.gain < over_start.stderr:
                return False
        # Better data favour a policy only over its own method's earlier ones.
        preferred = preferred and (not self.position.competing or best.method == challenger.method)
        return paired.gain >= -2 * paired.stderr * preferred

    def _can_compare(self, state: MethodState) -> bool:
        """Return whether the budget pays for a few more comparisons, beside the method's steps."""
        position, evaluator = self.position, self.evaluator
        if position.round_budget is None or self.best is None:
            return True
        taken = position.steps + evaluator.steps + max(position.method_budget or 0, state.steps)
        needed = evaluator.cost(3 * evaluator.counts.selection_batches + 1)
        return taken + needed - position.steps_before_round <= position.round_budget

    def _explain_refusals(self, refusals: Sequence[tuple[Method, Unsuitable]]) -> ValueError:
        """Return the error for a problem that every method has refused."""
        (method, last), position = refusals[-1], self.position
        if last.least_budget and position.budget and position.method_budget:
            least = math.ceil(last.least_budget * position.budget / position.method_budget)
            return ValueError(
                f"budget must be at least about {least:,} steps, got {position.budget:,}. "
                f"{_name(method)} has a share of it, and says: {last}"
            )
        causes = (f"{_name(tried)} cannot solve this problem: {why}" for tried, why in refusals)
        return Unsuitable("\n".join(causes), self.steps)

    def _write(self) -> None:
        """Write the checkpoint, if the run has one."""
        if self.store.path is None or self.state is None:
            return
        state = {name: getattr(self.state, name) for name in _SAVED_STATE_FIELDS}
        position = self.position._replace(steps=self.position.steps + self.evaluator.steps)
        progress = {
            "position": position._asdict(),
            "state": state | {"scores": list(map(tuple, self.state.scores))},
            "best": pack_candidate(self.best),
            "warm_start": pack_candidate(self.warm_start),
            "max_returns": self.max_returns,
        }
        self.store.write(progress, self.state.work)


def _on_host(state: MethodState) -> MethodState:
    """Convert the state's counts and flags, which a traceable step gives as arrays, to Python's."""
    names = "steps", "share", "ready", "preferred", "done", "doubt_flags"
    fields = jax.device_get({name: getattr(state, name) for name in names})
    return state._replace(**{name: np.asarray(value).item() for name, value in fields.items()})


def _has_lost(state: MethodState) -> bool:
    """Return whether a competing method trails the best, by more than its last policy gained.

    If its later policies only refine the first, as `preferred` ones do, the first must win.
    """
    scores = state.scores
    if len(scores) < 2 - state.preferred or any(each.gain > each.stderr for each in scores):
        return False
    return state.preferred or -scores[-1].gain > scores[-1].mean - scores[-2].mean


def _has_stalled(scores: Sequence[Score], patience: int) -> bool:
    """Return whether none of the last `patience` policies gained on the best."""
    return len(scores) >= patience and all(last.gain <= last.stderr for last in scores[-patience:])


def _name(method: Method) -> str:
    return type(method).__name__
