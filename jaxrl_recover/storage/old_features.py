"""The settings of a policy's features, which a checkpoint of `solve` in format 2 left out.

That file has the features' arrays, and the observations of a few random episodes. The inputs were
the entries that vary, up to 32 idle ones, the angles' cosines and sines, the order statistics,
their tags, and a table's indicators. An entry varied if it differed within some level.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrl_recover.storage.files import Fields

# Those of the release that wrote the files. They are no settings, and never change.
_IDLE_ENTRIES, _FEW_ENTRIES, _RANKS = 32, 12, 8
_MOST_GUESSES = 2000  # At which entries varied, and at the settings in all.
_MOST_ROWS = 2048


class _Settings(NamedTuple):
    plain: tuple[int, ...]
    angles: tuple[int, ...] = ()
    ranked: tuple[int, ...] = ()
    ranks: int = 0
    labelled: bool = False
    listed: tuple[int, ...] = ()


def likely_features(arrays: Fields, observations: np.ndarray) -> list[Fields]:
    """Return the features, by the policy schema, that these arrays may have had, likeliest first.

    Args:
        arrays: `tags`, `centre`, `scale` and `table`, which may be None.
        observations: (levels, episodes, m)
    """
    varies = (np.ptp(observations, axis=1) > 0).any(axis=0)
    rows = observations.reshape(-1, len(varies))
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(int)]
    plain, cosines, sines = (_centres_and_scales(it) for it in (rows, np.cos(rows), np.sin(rows)))
    saved = np.column_stack([arrays["centre"], arrays["scale"]]).astype(float)

    def misfit(changes: int, settings: _Settings) -> float:
        parts = [
            plain[list(settings.plain)],
            *(it[list(settings.angles)] for it in (cosines, sines)),
        ]
        if settings.ranks:
            signed = np.sign(settings.ranks) * rows[:, settings.ranked]
            parts.append(_centres_and_scales(signed.max(axis=1, keepdims=True)))
        found = np.concatenate(parts)
        (centre, scale), (old_centre, old_scale) = found.T, saved[: len(found)].T
        distances = (abs(centre - old_centre) + abs(scale - old_scale)) / (scale + old_scale)
        return changes + float(np.minimum(distances, 1).sum())

    guesses = (
        (changes, settings)
        for changes, varying in itertools.islice(_varying_entries(varies), _MOST_GUESSES)
        for settings in _fitting_settings(arrays, varying, len(varies))
    )
    ranking = sorted(itertools.islice(guesses, _MOST_GUESSES), key=lambda it: misfit(*it))
    distinct = dict.fromkeys(settings for _, settings in ranking)
    return [settings._asdict() | arrays | {"roles": None} for settings in distinct]


def _centres_and_scales(rows: np.ndarray) -> np.ndarray:
    """(n, m) -> (m, 2), as that release found them, though from other episodes."""
    low, centre, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
    spread = np.where(high > low, (high - low) / 2.5, np.ptp(rows, axis=0))
    return np.column_stack([centre, np.where(spread > 0, spread, 1)])


def _varying_entries(varies: np.ndarray) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield those that were seen to vary, then with ever more changes, and the number of these.

    The file has only some of the episodes, so an entry that seldom changes may look idle.
    """
    seen, doubtful = set(np.flatnonzero(varies).tolist()), np.argsort(varies, stable=True).tolist()
    for changes in range(len(varies) + 1):
        for changed in itertools.combinations(doubtful, changes):
            yield changes, tuple(sorted(seen.symmetric_difference(changed)))


def _fitting_settings(
    arrays: Fields, varying: tuple[int, ...], entries: int
) -> Iterator[_Settings]:
    """Yield the settings that give arrays of these shapes, if these entries varied."""
    idle = tuple(sorted(set(range(entries)) - set(varying)))[:_IDLE_ENTRIES]
    table, further = arrays["table"], len(arrays["centre"]) - len(varying) - len(idle)
    if table is not None:
        if table.shape == (further, len(varying)):
            yield _Settings(varying + idle, listed=varying)
    elif len(arrays["tags"]):
        ranks = min(_RANKS, len(varying))
        for labelled, sign in itertools.product((False, True), (1, -1)):
            # Order statistics replaced the entries only if those were alike, or many.
            for kept in (varying, ())[: 1 + (not labelled or len(varying) > _FEW_ENTRIES)]:
                inputs = len(kept) + len(idle) + ranks * (1 + labelled)
                if (len(varying), inputs) == (len(arrays["tags"]), len(arrays["centre"])):
                    yield _Settings(kept + idle, (), varying, sign * ranks, labelled)
    elif further == 0 or (further > 0 and len(varying) <= _FEW_ENTRIES):
        for angles in itertools.combinations(varying, further):
            yield _Settings(tuple(it for it in varying if it not in angles) + idle, angles)
