"""`decompose` beside TensorLy's `parafac`, on tensors with signed, non-orthogonal terms."""

import itertools
import warnings

import jax
import numpy as np
from tensorly.decomposition import parafac

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import print_header, print_row, share, timed

SHAPES = (3, 10, 5), (3, 10, 10), (3, 30, 15), (4, 8, 8), (4, 15, 8), (4, 15, 30), (4, 15, 60)
# The settings of `parafac` that are tuned over, on seeds that are not reported.
PEER_SETTINGS = [
    {"init": init, "linesearch": linesearch, "tol": tol}
    for init, linesearch, tol in itertools.product(("svd", "random"), (False, True), (1e-7, 1e-10))
]


def main(
    trials: int = 20, tuning_trials: int = 5, shapes: tuple[tuple[int, int, int], ...] = SHAPES
) -> None:
    """Report medians of the worst factor's error and of warm time, for each (order, d, rank)."""
    warnings.simplefilter("ignore")
    print_header(
        "Order",
        "d",
        "Rank",
        "Worst error, no noise",
        "Error",
        "`parafac`'s",
        "ms",
        "`parafac`'s",
        "`ok`",
    )
    for order, dim, rank in shapes:
        shape = dim, rank, order
        tuning = [random_tensor(seed, *shape, noise=1e-3) for seed in range(tuning_trials)]
        scores = [np.median([peer(*case, **it) for case in tuning], axis=0) for it in PEER_SETTINGS]
        errors, seconds = np.transpose(scores)
        # The quickest of the settings that are about as accurate as any.
        setting = PEER_SETTINGS[np.argmin(np.where(errors < 1.05 * errors.min(), seconds, np.inf))]
        ours(*tuning[0])  # Compiles it.
        rows = []
        for seed in harness.seeds(trials):
            case = random_tensor(seed, *shape, noise=1e-3)
            rows.append(
                [ours(*random_tensor(seed, *shape))[0], *ours(*case), *peer(*case, **setting)]
            )
        columns = np.transpose(rows)
        _, error, time, _, peer_error, peer_time = np.median(columns, axis=1)
        accuracy = f"{columns[0].max():.0e}", f"{error:.2e}", f"{peer_error:.2e}"
        speed = f"{1e3 * time:.1f}", f"{1e3 * peer_time:.1f}"
        print_row(order, dim, rank, *accuracy, *speed, share(columns[3]))


def ours(tensor: np.ndarray, _: np.ndarray, factors: np.ndarray) -> tuple[float, float, bool]:
    parts, seconds = timed(rr.decompose, jax.random.key(0), tensor, len(factors))
    return factor_error(parts.factors, factors), seconds, bool(parts.ok)


def peer(
    tensor: np.ndarray, _: np.ndarray, factors: np.ndarray, **setting: object
) -> tuple[float, float]:
    """Its factors of the several modes are averaged, which makes them more accurate."""
    options = {"n_iter_max": 2000, "random_state": 0, **setting}
    found, seconds = timed(lambda: tuple(parafac(tensor, len(factors), **options).factors))
    modes = [mode / np.linalg.norm(mode, axis=0) for mode in found]
    mean = sum(mode * np.sign(np.sum(mode * modes[0], axis=0)) for mode in modes)
    return factor_error((mean / np.linalg.norm(mean, axis=0)).T, factors), seconds


def compose(weights: np.ndarray, factors: np.ndarray, order: int) -> np.ndarray:
    axes = "abcd"[:order]
    return np.einsum(
        f"i,{','.join('i' + axis for axis in axes)}->{axes}", weights, *[factors] * order
    )


def random_tensor(
    seed: int, dim: int, rank: int, order: int, noise: float = 0.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A symmetric tensor with symmetric noise, its weights and its unit factors."""
    rng = np.random.default_rng([seed, 3])
    factors = rng.normal(size=(rank, dim))
    factors /= np.linalg.norm(factors, axis=1, keepdims=True)
    weights = rng.choice([-1, 1], rank) * rng.uniform(0.5, 2, rank)
    errors = noise * rng.normal(size=(dim,) * order)
    errors = np.mean([errors.transpose(axes) for axes in itertools.permutations(range(order))], 0)
    return compose(weights, factors, order) + errors, weights, factors


def factor_error(found: np.ndarray | jax.Array, truth: np.ndarray) -> float:
    """The furthest that a true factor is from a found one, up to sign."""
    found = np.concatenate([found, -np.asarray(found)])
    return np.linalg.norm(found[:, None] - truth, axis=-1).min(axis=0).max()


if __name__ == "__main__":
    harness.run(main, packages=("tensorly",), float64=True)
