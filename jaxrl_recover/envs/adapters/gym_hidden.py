"""Whether an environment's state holds anything that its observation does not show."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int


@dataclasses.dataclass(frozen=True)
class HiddenStateTest:
    """How `hides_state` decides.

    Attributes:
        most_entries: A longer observation is projected onto so many directions.
        queries: The states that are compared with their nearest neighbours.
        steepest: An entry that the observation determines differs between neighbours by at most
            this many times what the observations do, both as shares of their usual differences.
        most_share: Such an entry never differs by more than this share.
    """

    most_entries: int = 128
    queries: int = 1024
    steepest: float = 8
    most_share: float = 0.6


_DEFAULTS = HiddenStateTest()


def hides_state(
    states: Float[np.ndarray, "n k"],
    observations: Float[np.ndarray, "n m"],
    levels: Int[np.ndarray, " n"],
    test: HiddenStateTest = _DEFAULTS,
) -> bool:
    """Return whether the states hold anything that the observations, in order of time, do not.

    An entry is shown if it is affine in the observation and the level, or if it is the same at
    equal observations and near at near ones. An angle is shown if its cosine and sine are affine.
    """
    states, observations = np.nan_to_num(states), np.nan_to_num(observations)
    if (length := observations.shape[1]) > test.most_entries:
        projection = np.random.default_rng(0).normal(size=(length, test.most_entries))
        observations = observations @ projection
    entries, inputs = (np.hstack([x, np.cos(x), np.sin(x)]) for x in (states, observations))
    residuals = _residuals(np.column_stack([inputs, levels]), entries)
    plain, cosine, sine = np.split(_are_negligible(residuals, entries), 3)
    _, first, groups = np.unique(observations, axis=0, return_index=True, return_inverse=True)
    determined = _are_negligible(states - states[first[groups.ravel()]], states)
    if 2 * len(first) > len(states):  # Too few observations repeat for that to tell.
        # What is affine would hide a little noise in the observation.
        rest = _residuals(np.column_stack([observations, levels]), states)
        determined &= _are_smooth(observations, rest, np.cumsum(levels == 0), test)
    return not np.all(plain | cosine & sine | determined)


def _are_negligible(
    errors: Float[np.ndarray, "n k"], entries: Float[np.ndarray, "n k"]
) -> Bool[np.ndarray, " k"]:
    """Return whether each column of errors is within the round-off of a float32 observation."""
    round_off = 1e-4 * entries.std(axis=0) + 1e-6 * np.abs(entries).max(axis=0)
    return np.abs(errors).max(axis=0) <= round_off


def _residuals(
    inputs: Float[np.ndarray, "n m"], targets: Float[np.ndarray, "n k"]
) -> Float[np.ndarray, "n k"]:
    """Return what the best affine function of the inputs leaves of each column of the targets."""
    inputs, targets = (x - x.mean(axis=0) for x in (inputs, targets))
    inputs /= np.maximum(inputs.std(axis=0), np.finfo(float).tiny)
    return targets - inputs @ np.linalg.lstsq(inputs, targets)[0]


def _are_smooth(
    observations: Float[np.ndarray, "n m"],
    entries: Float[np.ndarray, "n k"],
    episodes: Int[np.ndarray, " n"],
    test: HiddenStateTest,
) -> Bool[np.ndarray, " k"]:
    """Return whether each column changes little between the nearest observations.

    Neighbours come from other episodes, since what is hidden may last through one.
    """
    from scipy.spatial.distance import cdist  # It is slow to import, and seldom needed.

    ranks = np.column_stack([np.searchsorted(np.sort(entry), entry) for entry in observations.T])
    rows, anywhere = np.random.default_rng(0).integers(len(ranks), size=(2, test.queries))
    distances = cdist(ranks[rows], ranks)
    nearest = np.where(episodes[rows, None] == episodes, np.inf, distances).argmin(axis=1)
    share = distances[np.arange(test.queries), nearest].mean() / distances.mean()
    near, far = (np.abs(entries[rows] - entries[at]).mean(axis=0) for at in (nearest, anywhere))
    return near <= min(test.steepest * share + 0.01, test.most_share) * far
