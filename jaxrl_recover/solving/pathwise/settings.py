"""The tuning constants of `Pathwise`, in one frozen part for each stage of training."""

import dataclasses
import math
import numbers

from jaxrl_recover.inputs import as_count


@dataclasses.dataclass(frozen=True)
class Sizing:
    """Chooses the sizes of the batches and the lengths of the cycles.

    Attributes:
        batch_steps: The simulator steps in a default batch.
        largest_batch: The most episodes in a default batch.
        longest_lookahead: The most blocks of 16 steps that an endless problem looks ahead.
        window_numbers: The lookahead is kept short enough to store this many numbers of a batch.
        first_cycle: The updates in the first cycle, if the budget allows.
        shortest_cycle: The fewest updates that are worth a cycle.
        probe_period: The updates between two probes, on each of which the critic is fitted.
        imitation: The updates towards a policy that is given as `start`. With 0 there are none.
        work: With no budget, training ends when its steps times their cost reach this. The default
            is a few minutes on one core.
        step_cost: The cost of any simulator step, where each weight of the actor adds 2.
    """

    batch_steps: int = 1728
    largest_batch: int = 384
    longest_lookahead: int = 16
    window_numbers: int = 2**21
    first_cycle: int = 256
    shortest_cycle: int = 32
    probe_period: int = 8
    imitation: int = 128
    work: int = 500_000_000_000
    step_cost: int = 25_000

    def __post_init__(self) -> None:
        _check_counts(self, 1, "batch_steps", "largest_batch", "window_numbers", "probe_period")
        _check_counts(self, 1, "work", "step_cost")
        _check_counts(self, 2, "longest_lookahead")
        _check_counts(self, 0, "imitation")
        _check_counts(self, self.probe_period, "shortest_cycle")
        _check_counts(self, self.shortest_cycle, "first_cycle")


@dataclasses.dataclass(frozen=True)
class EpisodeSampling:
    """Decides where training episodes start and end, and how they meet rare outcomes.

    Attributes:
        exploration_decay: The share of a cycle over which the exploration noise decays.
        truncation_growth: Early episodes are truncated where the rewards' size grows by this factor
            as time doubles, which shows an unstable system. With infinity, none are.
        restart_rate: The least share of endless episodes that restart after each window.
        restart_distance: An endless episode restarts when it is this many deviations from the mean.
        discount_power: Step t counts in learning by the discount to the power of t times this.
        rare_share: The share of a budget for the search for rare outcomes. With 0 there is no
            search, and no importance sampling.
        rare_steps: The simulator steps of that search, if the budget allows.
        rare_below: Importance sampling is used if a batch would meet fewer rare outcomes than this.
        rare_keys: The keys of each kind that are kept for each replicate of the proposal.
        rare_draws: The mean number of rare draws in an episode, under importance sampling.
    """

    exploration_decay: float = 0.7
    truncation_growth: float = 100.0
    restart_rate: float = 1 / 8
    restart_distance: float = 20.0
    discount_power: float = 0.5
    rare_share: float = 0.05
    rare_steps: int = 2**21
    rare_below: int = 8
    rare_keys: int = 2**12
    rare_draws: float = 0.5

    def __post_init__(self) -> None:
        _check_numbers(self, 0.01, 1, "exploration_decay")
        _check_numbers(self, 1, math.inf, "truncation_growth", "restart_distance")
        _check_numbers(self, 0, 1, "restart_rate", "discount_power", "rare_share")
        _check_counts(self, 1, "rare_steps", "rare_below", "rare_keys")
        _check_numbers(self, 0.01, 0.99, "rare_draws")


@dataclasses.dataclass(frozen=True)
class ActorUpdate:
    """Turns a batch's gradient into a step of the actor.

    Attributes:
        warm_up: The updates over which each cycle's learning rate rises to its peak.
        saturation_penalty: How hard a raw action far beyond its limits is drawn back. It is in
            units of the typical gradient, for each unit of exploration that has yet to decay.
        least_clip: The lowest threshold for clipping the gradient, in multiples of its usual norm.
        most_clip: The highest such threshold. Large gradients that keep coming raise it to this.
        outlier_clip: The most deviations that a state or an action counts for in the scales.
        rollback_after: After this many bad batches in a row, training returns to the cycle's best
            actor and halves its rate. With None it never does.
    """

    warm_up: int = 16
    saturation_penalty: float = 0.8
    least_clip: float = 3.0
    most_clip: float = 3000.0
    outlier_clip: float = 5.0
    rollback_after: int | None = 6

    def __post_init__(self) -> None:
        _check_counts(self, 2, "warm_up")
        _check_numbers(self, 0, 100, "saturation_penalty")
        _check_numbers(self, 1, 1e30, "least_clip", "outlier_clip")
        _check_numbers(self, self.least_clip, 1e30, "most_clip")
        if self.rollback_after is not None:
            _check_counts(self, 1, "rollback_after")


@dataclasses.dataclass(frozen=True)
class CriticUpdate:
    """Fits the critic to each probe, and adapts an endless problem's lookahead.

    Attributes:
        rate: The peak learning rate of Adam.
        steps: The steps of Adam on each probe.
        rows: The states in each of those steps.
        rank: The most directions in which the critic's cost couples the entries of an action.
        effect_tolerance: The lookahead grows while more than this share of an action's effect on
            the state outlasts it.
        effect_doubt: The result is in doubt if more than this share outlasts the longest lookahead.
    """

    rate: float = 0.03
    steps: int = 8
    rows: int = 128
    rank: int = 4
    effect_tolerance: float = 0.01
    effect_doubt: float = 0.2

    def __post_init__(self) -> None:
        _check_counts(self, 1, "steps", "rows", "rank")
        _check_numbers(self, 0, 1, "rate", "effect_tolerance", "effect_doubt")


@dataclasses.dataclass(frozen=True)
class GradientTest:
    """Tests the simulator's gradient by bisection along a random line for each episode.

    Attributes:
        radius: Half of a line's length, in the actor's units.
        stretch: A quarter of the lines are longer by this factor, so as to cross a whole `Box`.
        halvings: The steps of the bisection. More of them find smaller jumps.
        coarse_halvings: The slopes are compared with differences after about this many steps.
    """

    radius: float = 3.0
    stretch: float = 4.0
    halvings: int = 13
    coarse_halvings: int = 6

    def __post_init__(self) -> None:
        _check_numbers(self, 1e-3, 1e3, "radius", "stretch")
        _check_counts(self, 1, "coarse_halvings")
        _check_counts(self, self.coarse_halvings + 1, "halvings")

    @property
    def windows(self) -> int:
        """The batches that one test plays: two ends, the middles, and two near a bound."""
        return self.halvings + 4


def _check_counts(part: object, least: int, *names: str) -> None:
    """Make each named field an int, and raise unless it is at least `least`."""
    for name in names:
        vars(part)[name] = as_count(name, getattr(part, name), least)


def _check_numbers(part: object, low: float, high: float, *names: str) -> None:
    """Make each named field a float, and raise unless it is from `low` to `high`."""
    for name in names:
        value = getattr(part, name)
        if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
            raise ValueError(f"{name} must be a number from {low:g} to {high:g}, got {value!r}")
        vars(part)[name] = float(value)
