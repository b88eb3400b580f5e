"""Rare outcomes that lie between common ones in the range of a draw, as `jax.random.choice` has it.

No such draw is unusual in itself. So wherever two neighbouring draws have different outcomes, the
draws between them are bisected for a third.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int


def narrow_ranges(
    values: Float[np.ndarray, " n"],
    tried: Int[np.ndarray, " m"],
    outcomes: Float[np.ndarray, "pairs columns m"],
    step: Callable[[np.ndarray, np.ndarray], np.ndarray],
    most: int,
    most_changes: int,
) -> list[np.ndarray]:
    """Return the draws of each range that has an outcome of its own, and none of those `tried`.

    Args:
        values: One random number of each draw.
        tried: The draws at which every pair has been stepped.
        outcomes: What those gave.
        step: Maps g pairs and g draws to their outcomes, (g, columns).
        most: The search is given up if it needs more steps.
        most_changes: An outcome that changes more often along the draws is not searched.
    """
    along = np.argsort(values[tried])
    outcomes = outcomes[..., along]
    changes = outcomes[..., 1:] != outcomes[..., :-1]
    decided = changes.sum(axis=2) <= most_changes
    pairs, gaps = np.nonzero((changes & decided[..., None]).any(axis=1))
    if not len(pairs):
        return []
    order = np.argsort(values)
    places = np.searchsorted(values[order], values[tried][along])
    ends = np.stack([gaps, gaps + 1], axis=1)
    numbers, ends, seen = np.arange(len(pairs)), places[ends], outcomes[pairs[:, None], :, ends]
    edges: list[tuple[int, int]] = []
    while len(numbers):
        closed = ends[:, 1] - ends[:, 0] <= 1
        edges += zip(numbers[closed].tolist(), ends[closed, 1].tolist(), strict=True)
        numbers, ends, seen = numbers[~closed], ends[~closed], seen[~closed]
        if not len(numbers):
            break
        if (most := most - len(numbers)) < 0:
            return []
        middles = ends.sum(axis=1) // 2
        found = step(pairs[numbers], order[middles])
        rows, sides = np.nonzero(((seen != found[:, None]) & decided[pairs[numbers], None]).any(2))
        numbers, ends, seen = numbers[rows], ends[rows], seen[rows]
        halves = np.arange(len(rows)), 1 - sides
        ends[halves], seen[halves] = middles[rows], found[rows]
    edges.sort()
    spans = {(low, high) for (gap, low), (same, high) in pairwise(edges) if gap == same}
    return [order[low:high] for low, high in sorted(spans)]
