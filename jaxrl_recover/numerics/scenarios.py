"""Scenarios in place of draws: a large pool of a step's noise, divided into weighted classes.

One member of each class, weighted by the class's share of the pool, gives an unbiased mean. It
is exact for the pool if each class holds equal draws, and otherwise it is a stratified sample.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, Real

from jaxrl_recover.numerics.arrays import hash_rows


def merge_equal(arrays: Sequence[np.ndarray]) -> Int[np.ndarray, " n"]:
    """Number the rows from 0 up, so that two share a number if they are equal in every array."""
    return np.unique(hash_rows(arrays), return_inverse=True)[1]


def stratify(
    arrays: Sequence[np.ndarray], count: int, weights: np.ndarray | None = None
) -> Int[np.ndarray, " n"]:
    """Number the weighted rows by at most `count` strata of similar rows.

    The strata that add most to the variance of a stratified mean are split first, at the mean of
    their widest column. So rare outliers get strata of their own, and equal rows stay together.
    """
    columns = np.concatenate([part.reshape(len(part), -1).T for part in arrays], dtype=np.float64)
    columns = np.nan_to_num(columns, posinf=1e100, neginf=-1e100)
    rows, labels = np.arange(columns.shape[1]), np.zeros(columns.shape[1], int)
    mass, used, units = np.ones(len(rows)) if weights is None else weights, 1, None
    while used < count:
        totals, members = np.bincount(labels, mass), np.zeros(used, int)
        members[labels] = rows
        # Measured from one member, equal rows have a variance of exactly 0.
        offsets = columns - columns[:, members].take(labels, axis=1)
        means = np.array([np.bincount(labels, part * mass) for part in offsets]) / totals
        squares = np.array([np.bincount(labels, part * part * mass) for part in offsets]) / totals
        variances = np.maximum(squares - means**2, 0)
        units = np.where(variances > 0, variances, 1) if units is None else units
        shares, widest = totals**2 * (variances / units).sum(0), (variances / units).argmax(0)
        split = np.argsort(-shares, kind="stable")[: count - used]
        if not len(split := split[shares[split] > shares.max() / 4]):
            break
        upper = offsets[widest[labels], rows] > means[widest, np.arange(used)][labels]
        # Round-off may put a mean beyond all of its rows.
        sizes, above = np.bincount(labels), np.bincount(labels, upper)
        if not len(split := split[(above[split] > 0) & (above[split] < sizes[split])]):
            break
        new = np.arange(used)
        new[split] = used + np.arange(len(split))
        labels, used = np.where(upper, new[labels], labels), used + len(split)
    return labels


def stratify_apart(
    arrays: Sequence[np.ndarray],
    count: int,
    weights: Real[np.ndarray, " n"],
    importance: np.ndarray,
) -> Int[np.ndarray, " n"]:
    """Number the rows by strata, of which a quarter are kept for rows of positive importance."""
    rare, labels = importance > 0, np.zeros(len(weights), int)
    if count < 2 or rare.all() or not rare.any():
        return stratify(arrays, count, weights)
    columns = [part[rare] for part in (np.log(importance + ~rare), *arrays)]
    labels[rare] = stratify(columns, max(count // 4, 1), weights[rare])
    used = labels.max() + 1
    labels[~rare] = used + stratify([part[~rare] for part in arrays], count - used, weights[~rare])
    return labels


def pick_members(
    rng: np.random.Generator,
    labels: Int[np.ndarray, " n"],
    count: int = 1,
    weights: np.ndarray | None = None,
) -> Int[np.ndarray, "count classes"]:
    """Return `count` independent members of each class, drawn by their weights."""
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    firsts = np.cumsum(sizes) - sizes
    if weights is None:
        return order[firsts + rng.integers(sizes, size=(count, len(sizes)))]
    totals = np.cumsum((weights / np.bincount(labels, weights)[labels])[order])
    places = np.searchsorted(totals, np.arange(len(sizes)) + rng.random((count, len(sizes))))
    return order[np.clip(places, firsts, firsts + sizes - 1)]


def resample(weights: np.ndarray, count: int, offset: float = 0.5) -> Int[np.ndarray, " count"]:
    """Return `count` rows by systematic resampling. It is unbiased for a uniform `offset`."""
    totals = np.cumsum(weights)
    return np.searchsorted(totals[:-1], totals[-1] * (1 + np.arange(count) - offset) / count)
