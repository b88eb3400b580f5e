"""The choices that fix a plan, and the tuning of each of its stages. All of them are hashable."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxrl_recover._jax import compiled
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.simulator import Signature, Simulator
from jaxrl_recover.planning.policy import Families

_Function = TypeVar("_Function", bound=Callable[..., Any])

# A level's steps are counted in int32, over rounds that at least double.
MAX_LEVEL_STEPS = 2**30


@dataclasses.dataclass(frozen=True)
class SamplerTuning:
    """How queries are drawn and labelled.

    Attributes:
        max_draws: How often a terminal query is drawn again, if some queries are live.
        max_draws_if_none_live: The same limit, while no query is live.
        max_restarts: How often an online episode that ends too soon is begun again.
        support_probes: The fewest probes that show which features the simulator can produce.
        support_probes_per_feature: The fewest such probes for each feature.
        chosen_batches: Any number of chosen queries is split into batches of these sizes, so that
            none is padding and few programs are compiled. The last must be 1.
        block_bytes: A CPU draws and rolls out queries in blocks of about this size, which stay
            in its cache.
    """

    max_draws: int = 100
    max_draws_if_none_live: int = 10
    max_restarts: int = 10
    support_probes: int = 2048
    support_probes_per_feature: int = 8
    chosen_batches: tuple[int, ...] = (256, 16, 1)
    block_bytes: int = 2**19


@dataclasses.dataclass(frozen=True)
class CheckTuning:
    """How the simulator's claims, unbounded maxima and online levels are checked.

    Attributes:
        claim_queries: The queries that test the simulator's claims, over all levels.
        min_claim_queries: The fewest of those on each level.
        perturbations: How many models that fit as well are tested for an unbounded maximum.
        perturbation_scale: Their distance from the fit, in standard errors. At 3, the farthest
            of 8 is about 5 standard errors away.
        random_actions: The continuous actions tried at each state that online episodes visit.
        max_listed_actions: The most finite actions tried at each of those states.
        min_returns: The fewest noisy returns that can refute an online level.
    """

    claim_queries: int = 1024
    min_claim_queries: int = 16
    perturbations: int = 8
    perturbation_scale: float = 3
    random_actions: int = 5
    max_listed_actions: int = 64
    min_returns: int = 30


class EpisodeMinimums(NamedTuple):
    """The fewest episodes in each phase of the validation rollouts."""

    deterministic: int
    noisy: int
    per_finite_action: int


@dataclasses.dataclass(frozen=True)
class ValidationTuning:
    """How many validation rollouts are played, and how much error they tolerate.

    Attributes:
        episodes: The episodes of each phase, for a simulator that can be probed.
        online_episodes: They are fewer online, where each level's trials need their own episodes.
        max_repeated_actions: Finite actions are tried repeatedly up to this total.
        max_listed_actions: Finite actions are each tried once up to this total.
        shooting_steps: The most steps for each half of the random-shooting sequences. Over a long
            horizon, chance earns little.
        min_sequences: The fewest sequences in each half, whatever the horizon.
        min_episodes: The fewest live episodes that can object to a noisy level.
        min_repeats: The fewest repeats that can confirm a noisy trial.
        share_of_spread: This share of the rewards' spread counts towards the largest error that
            a fit's standard error can account for.
        share_of_return: This share of the return counts towards that largest error too.
        max_return_to_spread: A return beyond this multiple of the spread is only the rewards'
            offset, and does not count.
        worst_trial_margin: The worst trial is allowed this multiple of the largest error, since it
            has the largest of many errors, and two levels' fits add to it.
    """

    episodes: EpisodeMinimums = EpisodeMinimums(128, 256, 32)  # noqa: RUF009
    online_episodes: EpisodeMinimums = EpisodeMinimums(32, 128, 16)  # noqa: RUF009
    max_repeated_actions: int = 1024
    max_listed_actions: int = 4096
    shooting_steps: int = 4096
    min_sequences: int = 16
    min_episodes: int = 30
    min_repeats: int = 10
    share_of_spread: float = 0.5
    share_of_return: float = 0.1
    max_return_to_spread: float = 30
    worst_trial_margin: float = 4


@dataclasses.dataclass(frozen=True)
class AccuracyTuning:
    """How a plan with `epsilon` or `gap` estimates its error, and when it gives up.

    Attributes:
        regret_episodes: The episodes played under each draw of the parameters, for `epsilon`.
        regret_actions: The random actions that show how much Q varies at a state.
        regret_margin: The factor on the estimated regret. The draws are linearised, and from few
            labels a network's true regret can exceed theirs.
        gap_episodes: The episodes along which the Q error is measured, for `gap`.
        gap_actions: The random continuous actions at which it is measured.
        patience: The rounds after which a failure that more labels have not cured is final.
        search_steps: The simulator steps of the search for rare outcomes.
        search_episodes: The random episodes along which that search looks.
        rare_occurrences: How often a level's labels must be expected to hold a rare outcome, if
            all of them were at pairs that can give it.
    """

    regret_episodes: int = 32
    regret_actions: int = 8
    regret_margin: float = 2
    gap_episodes: int = 512
    gap_actions: int = 32
    patience: int = 3
    search_steps: int = 2**20
    search_episodes: int = 32
    rare_occurrences: int = 16


@dataclasses.dataclass(frozen=True)
class PlanTuning:
    """The tuning of every stage of a plan.

    Attributes:
        small_work: A stage that handles at most this many numbers is compiled with no
            optimisation. That saves a second of compiling, and costs milliseconds a call.
    """

    sampler: SamplerTuning = SamplerTuning()
    checks: CheckTuning = CheckTuning()
    validation: ValidationTuning = ValidationTuning()
    accuracy: AccuracyTuning = AccuracyTuning()
    small_work: int = 2**19

    def is_small(self, sim: Simulator, steps: int) -> bool:
        """Return whether so many greedy steps take far less time to run than to optimise."""
        actions = sim.actions
        candidates = len(actions.array) if isinstance(actions, Finite) else actions.dim
        return steps * candidates * sim.dim <= self.small_work


@functools.cache
def compiled_for_size(small: bool, function: _Function, *static_names: str) -> _Function:
    """Return `function` as a compiled stage, which is optimised unless its work is `small`."""
    return compiled(*static_names, level=0 if small else 1)(function)


class PlanSettings(NamedTuple):
    """The checked choices that fix a plan.

    Attributes:
        families: The distinct families.
        schedule: Each level's index into `families`.
        samples: The labels a level for each family. With chosen queries, they are a limit.
        prefix: How an online plan reaches a level, by "fixed" or "random" actions. Else None.
        traced: Whether a derivative may be taken, so that the fits must keep what it needs.
    """

    families: Families
    schedule: tuple[int, ...]
    samples: tuple[int, ...]
    dtype: np.dtype
    method: str = "auto"
    labels: str = "rollout"
    prefix: str | None = None
    design: str = "random"
    search_rounds: int | None = None
    traced: bool = False
    tuning: PlanTuning = PlanTuning()

    def with_samples(self, count: int) -> "PlanSettings":
        """Return the settings with this many labels a level for every family."""
        return self._replace(samples=(count,) * len(self.families))

    def label_bytes(self, sim: Simulator, signature: Signature) -> int:
        """Return the least memory that each label of a level takes. Online, all levels are kept."""
        copies = 2 * (sim.horizon if self.prefix else 1)
        return 2 * signature.bytes + copies * (sim.dim + 1) * self.dtype.itemsize

    @property
    def max_label_steps(self) -> int:
        """The most simulator steps behind one label."""
        return 1 if self.labels == "backup" else len(self.schedule)

    @property
    def max_samples(self) -> int:
        """The most labels a level whose steps can be counted."""
        return MAX_LEVEL_STEPS // self.max_label_steps
