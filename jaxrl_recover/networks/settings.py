"""The tuning of each stage that recovers a network. The verdict depends on none of it."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class MomentSettings:
    """The tuning of the estimate from Hermite moments.

    Attributes:
        squash: Labels are squashed by tanh at this many deviations before the power iteration.
        power_steps: The steps of the block power iteration.
        min_columns: The block has twice as many columns as the rank, and at least this many.
        sweeps: The most sweeps of the joint diagonalisation.
        quadratic_passes: The passes that remove the second Hermite order from the labels.
        max_slices: The most slices along each further axis of a higher moment.
    """

    squash: float = 1.5
    power_steps: int = 5
    min_columns: int = 8
    sweeps: int = 10
    quadratic_passes: int = 2
    max_slices: int = 8


@dataclasses.dataclass(frozen=True)
class DescentSettings:
    """The tuning of the local step.

    Attributes:
        max_steps: The most steps of conjugate gradients.
        progress: A step makes progress if it brings the error below this share of its last record.
        patience: The descent ends after this many steps in a row without progress.
        noisy_patience: The patience on noisy labels.
        first_steps: The steps on the first preconditioner. Each later one serves for as many more
            as have been taken.
        backtracks: The most lengths that a line search tries.
        optimizer_steps: The most steps of a user's optimiser.
        optimizer_progress: The share that counts as progress for that optimiser.
        optimizer_patience: The patience for that optimiser.
    """

    max_steps: int = 300
    progress: float = 0.9
    patience: int = 6
    noisy_patience: int = 2
    first_steps: int = 3
    backtracks: int = 8
    optimizer_steps: int = 10_000
    optimizer_progress: float = 0.999
    optimizer_patience: int = 200


@dataclasses.dataclass(frozen=True)
class PipelineSettings:
    """The tuning of the pipeline's rounds of deflation.

    Attributes:
        extra_rounds: The rounds beyond one for each unit.
        min_gain: A round makes progress if it lowers the RMS error by this factor.
        patience: The pipeline ends after this many rounds in a row without progress.
        noisy_patience: The patience on noisy labels.
        duplicate_share: A unit is a duplicate if the others explain all but this share of it.
        noise_margin: A unit is needed if losing it costs this many times what noise could.
        tolerance_margin: A unit is redundant if losing it costs less than so many tolerances.
        flip_cosine: Even rounds flip units if the residual's trend has this cosine with them.
        first_flip_cosine: The cosine at which the first round of deflation flips them.
        flip_share: The least share of that trend for a unit to be flipped, beside the largest.
        many_units: With more units than this, the pipeline is tried only from d k^2 samples.
        ample_per_parameter: With so many noisy labels for each parameter, one round may be enough.
        min_ample: The fewest noisy labels in all for that.
    """

    extra_rounds: int = 5
    min_gain: float = 1.1
    patience: int = 3
    noisy_patience: int = 2
    duplicate_share: float = 1e-3
    noise_margin: float = 4
    tolerance_margin: float = 10
    flip_cosine: float = 0.5
    first_flip_cosine: float = 0.7
    flip_share: float = 0.5
    many_units: int = 16
    ample_per_parameter: int = 64
    min_ample: int = 4096


@dataclasses.dataclass(frozen=True)
class SearchSettings:
    """The tuning of the widen-and-prune search.

    Amplitudes, decays and blurs are relative to the RMS of what is left to explain, so that faint
    units are found too.

    Attributes:
        max_rounds: The most rounds.
        noisy_patience: A search on noisy labels ends after this many rounds without progress.
        ample_per_parameter: With so many labels for each parameter, one such round ends it.
        power_steps: The steps of power iteration that aim the new units.
        start_amplitude: The amplitude of a new unit.
        min_steps: The fewest steps of heavy-ball descent in a round.
        max_steps: The most such steps.
        step_size: Their size.
        momentum: Their momentum.
        curvature_floor: The least curvature that a unit is taken to have.
        first_decay: The weight decay at the first step.
        last_decay: The weight decay at the last step.
        first_blur: The width over which kinks are smoothed at the first step.
        prune_share: A unit is tried for removal if that costs less than this share of the
            strongest unit's energy.
        merge_cosine: Units this well aligned are copies of one, whose row lies between theirs.
    """

    max_rounds: int = 12
    noisy_patience: int = 2
    ample_per_parameter: int = 1000
    power_steps: int = 3
    start_amplitude: float = 0.04
    min_steps: int = 20
    max_steps: int = 500
    step_size: float = 3.1
    momentum: float = 0.76
    curvature_floor: float = 0.3
    first_decay: float = 0.08
    last_decay: float = 0.007
    first_blur: float = 0.35
    prune_share: float = 0.03
    merge_cosine: float = 0.7


@dataclasses.dataclass(frozen=True)
class NetworkSettings:
    """The tuning of every stage for a network with one hidden layer and one output."""

    moments: MomentSettings = MomentSettings()
    descent: DescentSettings = DescentSettings()
    pipeline: PipelineSettings = PipelineSettings()
    search: SearchSettings = SearchSettings()


@dataclasses.dataclass(frozen=True)
class StudentSettings:
    """The tuning of the dense search, which fits a wider student and then prunes it.

    Attributes:
        max_rounds: The most rounds.
        patience: The search ends after this many rounds in a row without progress.
        noisy_patience: The patience on noisy labels.
        rows_per_weight: Exact labels are searched on so many rows for each hidden weight.
        min_rows: The fewest rows that are searched on.
        tail_power: A row is drawn for the search by this power of its squared length.
        noisy_rows_per_weight: Under noise, the curvature is estimated from so many rows a weight.
        first_decay: The largest weight decay.
        decay_share: The later decay for each unit, as a share of the squared error.
        settling_share: That share once the student has been pruned.
        stage_steps: The steps of Levenberg-Marquardt under one decay.
        max_stages: The most decays in one annealing.
        stage_patience: An annealing ends after this many stages in a row without progress.
        refit_steps: The steps that make up for a pruned unit.
        stall: A stage ends at a step that changes the loss by less than this share.
        twin_discount: The factor on the cost of pruning one of two kinks with no sample between.
        close_solves: The accuracy and the most steps of a linear solve from a nearly right start.
    """

    max_rounds: int = 8
    patience: int = 3
    noisy_patience: int = 1
    rows_per_weight: int = 6
    min_rows: int = 1024
    tail_power: int = 3
    noisy_rows_per_weight: int = 6
    first_decay: float = 1e-4
    decay_share: float = 0.1
    settling_share: float = 1e-3
    stage_steps: int = 8
    max_stages: int = 40
    stage_patience: int = 3
    refit_steps: int = 3
    stall: float = 3e-3
    twin_discount: float = 1e-4
    close_solves: tuple[float, int] = (1e-4, 150)


NETWORK_DEFAULTS, STUDENT_DEFAULTS = NetworkSettings(), StudentSettings()
