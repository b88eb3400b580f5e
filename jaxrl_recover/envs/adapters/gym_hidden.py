"""Whether an environment's state holds anything that its observation does not show."""

import numpy as np

_MOST_ENTRIES = 128  # A longer observation is projected onto so many directions.
_QUERIES = 1024
# An entry that the observation determines differs between neighbours by at most this many times
# what the observations do, both as shares of the difference between any two.
_STEEPEST, _MOST_SHARE = 8, 0.6


def hides_state(states: np.ndarray, observations: np.ndarray, levels: np.ndarray) -> bool:
    """Judge n visited states, (n, k), with their observations, (n, m), in the order of their steps.

    An entry is shown if it is affine in the observation and the level, or if it is the same at
    equal observations and near at near ones. An angle is shown if its cosine and sine are affine.
    """
    states, observations = np.nan_to_num(states), np.nan_to_num(observations)
    if (length := observations.shape[1]) > _MOST_ENTRIES:
        observations = observations @ np.random.default_rng(0).normal(size=(length, _MOST_ENTRIES))
    entries, inputs = (np.hstack([it, np.cos(it), np.sin(it)]) for it in (states, observations))
    residuals = _residuals(np.column_stack([inputs, levels]), entries)
    plain, cosine, sine = np.split(_are_negligible(residuals, entries), 3)
    _, first, groups = np.unique(observations, axis=0, return_index=True, return_inverse=True)
    determined = _are_negligible(states - states[first[groups.ravel()]], states)
    if 2 * len(first) > len(states):  # Too few observations repeat for that to tell.
        # What is affine would hide a little noise in the observation.
        rest = _residuals(np.column_stack([observations, levels]), states)
        determined &= _are_smooth(observations, rest, episodes=np.cumsum(levels == 0))
    return not np.all(plain | cosine & sine | determined)


def _are_negligible(errors: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Return whether each column of errors is within the round-off of a float32 observation."""
    slack = 1e-4 * entries.std(axis=0) + 1e-6 * np.abs(entries).max(axis=0)
    return np.abs(errors).max(axis=0) <= slack


def _residuals(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return what the best affine function of the inputs leaves of each column of the targets."""
    inputs, targets = (it - it.mean(axis=0) for it in (inputs, targets))
    inputs /= np.maximum(inputs.std(axis=0), np.finfo(float).tiny)
    return targets - inputs @ np.linalg.lstsq(inputs, targets)[0]


def _are_smooth(observations: np.ndarray, entries: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Return whether each column changes little between the nearest observations.

    Neighbours come from other episodes, since what is hidden may last through one.
    """
    from scipy.spatial.distance import cdist  # It is slow to import, and seldom needed.

    ranks = np.column_stack([np.searchsorted(np.sort(it), it) for it in observations.T])
    rows, anywhere = np.random.default_rng(0).integers(len(ranks), size=(2, _QUERIES))
    distances = cdist(ranks[rows], ranks)
    nearest = np.where(episodes[rows, None] == episodes, np.inf, distances).argmin(axis=1)
    share = distances[np.arange(_QUERIES), nearest].mean() / distances.mean()
    near, far = (np.abs(entries[rows] - entries[it]).mean(axis=0) for it in (nearest, anywhere))
    return near <= min(_STEEPEST * share + 0.01, _MOST_SHARE) * far
