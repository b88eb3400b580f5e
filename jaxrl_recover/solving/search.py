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
from jaxrl_recover.solving.checkpointing import pack, unpack
from jaxrl_recover.solving.doubts import Doubt, is_improving, scale_of
from jaxrl_recover.solving.method import Method, MethodState, Score, Unsuitable, with_settings
from jaxrl_recover.solving.policy import RulePolicy
from jaxrl_recover.solving.selection import Best, Referee, score
from jaxrl_recover.storage.checkpoint import Checkpoint

_METHODS_SHARE = 0.7  # Of an allowance. The rest compares, measures and bounds.
_TRIAL_SHARE = 0.6  # Of that, for a method that may hand over to another.
_PATIENCE = 8  # Policies in a row that gain nothing.
_GRACE = 1.5  # Seconds past the deadline in which a method may still take its first step.
_SEARCH_SHARE = 0.85  # Of the progress bar.
_CARRIED = ("steps", "share", "preferred", "done", "bounds", "doubt_flags")


class Position(NamedTuple):
    """How far a run has come. A round tries the methods in turn, until one leaves no doubt."""

    sizes: tuple[int, ...]  # Of the referee. The first budget sets them for good.
    budget: int | None  # Under which the round began.
    allowance: int | None  # What was left of it for the round.
    round: int = 0
    effort: int = 0  # Earlier rounds whose gap was too wide.
    method: int = 0  # Its place among the methods.
    given: int | None = None  # The method's own budget.
    calls: int = 0  # Of its `step`.
    ended: bool = False  # The round has.
    contested: bool = False  # An earlier method of the round has finished.
    steps: int = 0  # All but those of the present method.
    spent: int = 0  # Before the round.
    values: tuple[float, ...] = ()  # Of each policy that was compared.
    tests: int = 0  # Of the gap, in earlier rounds.
    looks: tuple[InterimTest, ...] = ()


@dataclasses.dataclass
class Search:
    """One run of `solve`, up to the measurement of its best policy.

    Attributes:
        contestants: So many of the first methods are all tried, however well one of them ends.
        start: The policy that was given, which the best never falls below.
        deadline: On the monotonic clock.
        origin: The best policy when the present method began.
        state: The present method's.
        ceiling: The most that any policy earned on each of the episodes that compare.
    """

    key: jax.Array
    sim: Simulator
    methods: Sequence[Method]
    contestants: int
    referee: Referee
    store: Checkpoint
    position: Position
    start: Best | None
    deadline: float
    bar: tqdm
    best: Best | None = None
    origin: Best | None = None
    state: MethodState | None = None
    ceiling: np.ndarray | None = None
    saved: dict[str, Any] | None = None  # A checkpoint's account of `state`, until it is restored.

    @property
    def steps(self) -> int:
        return self.position.steps + self.referee.steps + (self.state.steps if self.state else 0)

    def run(self) -> Best:
        """Finish the round, or go on until the deadline. There is always a policy by then."""
        refusals: list[tuple[Method, Unsuitable]] = []
        while self.position.method < len(self.methods):
            method = self.methods[self.position.method]
            if self.best and not self.saved and time.monotonic() > self.deadline:
                break
            try:
                self._run_method(method)
                if not self._hands_over():
                    break
                self.position = self._next_method(
                    self.position.method + 1, self.state.steps if self.state else 0
                )._replace(contested=True)
            except Unsuitable as refusal:
                refusals.append((method, refusal))
                spent = max(refusal.steps, self.state.steps if self.state else 0)
                self.position = self._next_method(self.position.method + 1, spent)
        else:
            if not (self.position.round or self.position.contested):
                raise self._refusal(refusals)
            self.position = self.position._replace(ended=True)
        if self.best is None:
            raise ValueError(f"{_name(method)} finished with no policy")
        return self.best

    def extend(self, budget: int | None, allowance: int | None, **changes: Any) -> None:
        """Begin another round, from the best policy."""
        spent, position = self.steps, self._next_method(0, self.state.steps if self.state else 0)
        changes |= {
            "budget": budget,
            "allowance": allowance,
            "round": position.round + 1,
            "contested": False,
        }
        self.position = position._replace(spent=spent, **changes)

    def _hands_over(self) -> bool:
        """Whether the next method gets a trial, now that the present one has stopped."""
        position, state = self.position, self.state
        if not (position.ended and state) or position.method + 1 == len(self.methods):
            return False
        return position.method + 1 < self.contestants or bool(state.doubt_flags)

    def _next_method(self, place: int, spent: int) -> Position:
        self.origin, self.state, self.saved = self.best, None, None
        steps = self.position.steps + spent
        return self.position._replace(method=place, calls=0, ended=False, steps=steps)

    def _run_method(self, method: Method) -> None:
        method, key = self._configured(method), self.key
        for number in (self.position.round, self.position.method):
            key = jax.random.fold_in(key, number)
        self.bar.set_description(f"Solving by {_name(method)}", refresh=False)
        state = self.state = self._initial(jax.random.fold_in(key, 0), method)
        self._write()  # A path that cannot be written fails before the work.
        try:
            while not self.position.ended:
                if time.monotonic() > self.deadline and self._cut_short(method, state):
                    return
                calls = self.position.calls + 1
                state = _on_host(method.step(jax.random.fold_in(key, calls), self.sim, state))
                if ready := state.ready:
                    state = self._select(method, state, method.policies(self.sim, state))
                ended = state.done or _has_stalled(state.scores) or not self._can_compare(state)
                ended |= self.position.contested and _has_lost(state)
                self.state, self.position = state, self.position._replace(calls=calls, ended=ended)
                self._record_doubts(method, state)
                if ready or ended or self.store.is_due:
                    self._write()
                self.bar.update(max(_SEARCH_SHARE * min(state.share, 1) - self.bar.n, 0))
        except KeyboardInterrupt:
            self._write()
            raise

    def _record_doubts(self, method: Method, state: MethodState) -> None:
        """A method's doubts hold for all its policies, until a second method has had its trial."""
        if self.best is not None and self.best.method == _name(method):
            flags, last = state.doubt_flags, state.scores and state.scores[-1]
            if last and self._hands_over():  # Its scores will be gone by the end.
                scale = scale_of(last.mean, last.deviation)
                flags |= int(Doubt.IMPROVING) * is_improving(state.scores, True, scale)
            self.best = self.best._replace(doubt_flags=flags)
        elif self.best is not None and self.position.contested and self.position.ended:
            self.best = self.best._replace(doubt_flags=self.best.doubt_flags & int(Doubt.IMPROVING))

    def _configured(self, method: Method) -> Method:
        """Return the method with its share of the budget, and the round's effort."""
        position = self.position
        if not position.calls and position.allowance is not None:
            reserve = self.referee.cost(self.referee.sizes.measuring + 1)
            share = np.clip(1 - reserve / position.allowance, _METHODS_SHARE / 2, _METHODS_SHARE)
            left = share * position.allowance - (self.steps - position.spent)
            left *= _TRIAL_SHARE if position.method + 1 < len(self.methods) else 1
            self.position = position._replace(given=max(int(left), 1))
        own = getattr(method, "budget", None) or math.inf
        budget = None if position.allowance is None else min(self.position.given or 1, own)
        return with_settings(method, budget=budget, effort=position.effort or None)

    def _initial(self, key: jax.Array, method: Method) -> MethodState:
        state = method.init(key, self.sim, self.origin and self.origin.policy)
        if not isinstance(state, MethodState):
            raise TypeError(
                f"{_name(method)}.init must return an rr.MethodState, got {state!r:.200}"
            )
        if saved := self.saved:
            scores = tuple(Score(*it) for it in saved["scores"])
            carried = {name: saved[name] for name in _CARRIED}
            state = state._replace(work=self.store.restore(state.work), scores=scores, **carried)
        return _on_host(state)._replace(best=self.best and self.best.policy)

    def _cut_short(self, method: Method, state: MethodState) -> bool:
        """Save the run, and compare what the method has. Return whether there is a policy."""
        self._write()
        late = self.position.calls or time.monotonic() > self.deadline + _GRACE
        if policies := method.policies(self.sim, state) if late else ():
            # There is no time to choose among them.
            self._select(method, state._replace(preferred=False, done=True), policies[:1])
        return self.best is not None

    def _select(
        self, method: Method, state: MethodState, policies: Sequence[Policy]
    ) -> MethodState:
        """Play the policies against the best so far. Return the state with their score."""
        rivals = [
            Best(self.referee.as_learned(it), _name(method), None, state.bounds, state.doubt_flags)
            for it in policies
        ]
        if self.best is None and state.done and len(rivals) == 1:
            self.best = rivals[0]
        elif rivals:
            rivals = list(map(self.referee.played, rivals))
            rival, best = self.referee.best_of(rivals), self.best and self.referee.played(self.best)
            earned = [self.ceiling, *(it and it.returns for it in (best, *rivals))]
            self.ceiling = np.max([it for it in earned if it is not None], axis=0)
            assert rival.returns is not None
            found = score(rival.returns, best and best.returns)
            # Better data favour a policy only over its own method's earlier ones.
            alone = best is None or not self.position.contested or best.method == rival.method
            if best is None or self._wins(rival, found, state.preferred and alone):
                best = rival
            elif isinstance(best.policy, RulePolicy) and not isinstance(rival.policy, RulePolicy):
                best = best._replace(policy=replace(best.policy, critic=rival.policy))
            values = (*self.position.values, found.mean)
            self.best, self.position = best, self.position._replace(values=values)
            state = state._replace(scores=(*state.scores, found))
        return state._replace(ready=False, best=self.best and self.best.policy)

    def _wins(self, rival: Best, found: Score, preferred: bool) -> bool:
        if isinstance(rival.bounds, np.ndarray):  # It is optimal, to less than episodes resolve.
            return found.gain >= -3 * found.stderr
        if self.start is not None:
            assert rival.returns is not None
            lead = score(rival.returns, self.start.returns)
            if lead.gain < lead.stderr:
                return False
        return found.gain >= -2 * found.stderr * preferred

    def _can_compare(self, state: MethodState) -> bool:
        """Whether the budget pays for a few more comparisons, beside the method's own steps."""
        position, sizes = self.position, self.referee.sizes
        if position.allowance is None or self.best is None:
            return True
        taken = position.steps + self.referee.steps + max(position.given or 0, state.steps)
        needed = self.referee.cost(3 * sizes.comparing + 1)
        return taken + needed - position.spent <= position.allowance

    def _refusal(self, refusals: Sequence[tuple[Method, Unsuitable]]) -> ValueError:
        method, last = refusals[-1]
        if last.least_budget and self.position.budget and self.position.given:
            least = math.ceil(last.least_budget * self.position.budget / self.position.given)
            return ValueError(
                f"budget must be at least about {least:,} steps, got {self.position.budget:,}. "
                f"{_name(method)} has a share of it, and says: {last}"
            )
        causes = (f"{_name(it)} cannot solve this problem: {why}" for it, why in refusals)
        return Unsuitable("\n".join(causes), self.steps)

    def _write(self) -> None:
        if self.store.path is None or self.state is None:
            return
        state = {name: getattr(self.state, name) for name in _CARRIED}
        state["scores"] = [tuple(it) for it in self.state.scores]
        position = self.position._replace(steps=self.position.steps + self.referee.steps)
        kept = {"best": pack(self.best), "origin": pack(self.origin), "ceiling": self.ceiling}
        self.store.write({"position": position._asdict(), "state": state, **kept}, self.state.work)

    def resume(self, saved: dict[str, Any]) -> None:
        """Take over what `_write` saved."""
        self.best, self.origin = (
            unpack(saved[it], self.referee, self.start) for it in ("best", "origin")
        )
        self.saved, self.ceiling, self.referee.steps = saved["state"], saved["ceiling"], 0


def _on_host(state: MethodState) -> MethodState:
    """A step that can be traced gives its counts and flags as arrays."""
    names = "steps", "share", "ready", "preferred", "done", "doubt_flags"
    found = jax.device_get({it: getattr(state, it) for it in names})
    return state._replace(**{name: np.asarray(it).item() for name, it in found.items()})


def _has_lost(state: MethodState) -> bool:
    """Whether a method on trial trails the best, and by more than its last policy gained.

    If its later policies only refine the first, as `preferred` ones do, the first must win.
    """
    scores = state.scores
    if len(scores) < 2 - state.preferred or any(it.gain > it.stderr for it in scores):
        return False
    return state.preferred or -scores[-1].gain > scores[-1].mean - scores[-2].mean


def _has_stalled(scores: Sequence[Score]) -> bool:
    return len(scores) >= _PATIENCE and all(it.gain <= it.stderr for it in scores[-_PATIENCE:])


def _name(method: Method) -> str:
    return type(method).__name__
