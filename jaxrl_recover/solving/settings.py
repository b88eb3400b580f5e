"""The settings that tune the driver of `solve`. Each method has its own."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class DriverSettings:
    """The settings by which `solve` chooses methods, and shares steps and time among them.

    Attributes:
        method_share: The most of a round's budget that methods get. The rest pays for policy
            selection, evaluation and the bound.
        trial_share: The share of the methods' remaining steps that one gets if another may follow.
        patience: A method is stopped after this many policies in a row that gain nothing.
        retries: The most further rounds, each with more effort, while the gap exceeds `epsilon`.
        grace_seconds: How long after the deadline a method may still take its first step.
        evaluation_seconds: The most of a time limit that is kept for the final evaluation.
        min_episodes: Any time limit is assumed to pay for this many episodes.
        min_pathwise_episodes: The same minimum, where `Pathwise` is tried and `Backward` is not.
        few_action_entries: The most entries of a continuous action for which `Backward`, which
            tries actions all over their set, takes only seconds.
        few_integers: The most members of `Integers` for which `Backward` takes only seconds.
        fallback_size: For larger continuous actions, the most entries times levels for which
            `Backward` is still tried if `Pathwise` ends in doubt.
        trial_patience: The `patience` of `Pathwise` when `Backward` is sure to follow it.
    """

    method_share: float = 0.7
    trial_share: float = 0.6
    patience: int = 8
    retries: int = 3
    grace_seconds: float = 1.5
    evaluation_seconds: float = 2.0
    min_episodes: int = 100
    min_pathwise_episodes: int = 4000
    few_action_entries: int = 3
    few_integers: int = 64
    fallback_size: int = 60
    trial_patience: float = 0.3


@dataclasses.dataclass(frozen=True)
class EvaluatorSettings:
    """The settings of the episodes by which `solve` selects a policy and evaluates it.

    Attributes:
        batch_size: The most episodes in a batch on a CPU.
        batch_steps: The most steps in a batch, unless that leaves under `long_batch_size` episodes.
        long_batch_size: The episodes in a batch where each is very long.
        batches_per_budget: A budget pays for at least this many batches, and this many comparisons.
        selection_steps: The most steps on which one candidate is compared.
        selection_episodes: The most episodes on which one candidate is compared.
        cheap_state_bytes: A larger state takes longer to step, and gets fewer steps in proportion.
        summarised_batches: The batches from which a result's `predicted` and `region` come.
        constant_baselines: The most constant policies that the selected one is compared with.
        model_error: The share of the value by which a method's model may miss the episodes.
        long_run_model_error: The same share for a long-run average, which its start also biases.
        min_bound_samples: With this many samples of a method's own bound, fewer episodes are run.
        grace_seconds: How long after the deadline a batch may still begin.
    """

    batch_size: int = 1024
    batch_steps: int = 2**20
    long_batch_size: int = 32
    batches_per_budget: int = 100
    selection_steps: int = 2**19
    selection_episodes: int = 2**15
    cheap_state_bytes: int = 2**8
    summarised_batches: int = 4
    constant_baselines: int = 15
    model_error: float = 1e-3
    long_run_model_error: float = 1e-2
    min_bound_samples: int = 8
    grace_seconds: float = 1.0
