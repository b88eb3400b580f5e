"""Thousands of awkward problems: is a wrong model ever ok, and how often is a right one not?"""

import collections
import itertools
import warnings
from typing import NamedTuple

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common
from scripts.bench.common import WRONG_ABOVE

STANDARD_ERRORS = 5
AWKWARD = (
    "plain", "too narrow", "too wide", "parallel", "opposite", "faint", "wrong activation",
    "offset", "few distinct", "repeated", "rank-deficient", "shifted", "constant labels",
    "labels x 1e9", "labels x 1e-9",
)  # fmt: skip
# Faults of every size down to round-off, which aim at the line between right and wrong.
BORDERLINE = ("nearly parallel", "nearly deficient", "slight leak", "slight offset")
KINDS = AWKWARD + BORDERLINE


class Setting(NamedTuple):
    """What is fixed at compile time."""

    family: rr.TwoLayer
    dim: int
    count: int
    dtype: str
    noisy: bool = False


SETTINGS = [
    Setting(family, dim, count, dtype, noisy)
    for (family, dim, count, noisy), dtype in itertools.product(
        [
            (rr.TwoLayer(3), 8, 200, False),
            (rr.TwoLayer(3, bias=True), 3, 150, False),  # k = d
            (rr.TwoLayer(2, bias=True), 1, 40, False),  # d = 1
            (rr.TwoLayer(4), 2, 120, False),  # k > d
            (rr.TwoLayer(1), 6, 20, False),  # k = 1, with hardly enough samples
            (rr.TwoLayer(3, "squared_relu"), 6, 150, False),
            (rr.TwoLayer(3), 6, 3000, True),
        ],
        WRONG_ABOVE,
    )
]


class Outcome(NamedTuple):
    status: rr.Status
    right: bool
    error: float
    touched: bool  # Whether the samples separate each kink of the truth from every other.

    @property
    def ok(self) -> bool:
        return self.status in (rr.Status.EXACT, rr.Status.NOISY)


def main(seeds: int = 10, first_seed: int = 2 * common.FIRST_SEED, part: str = "") -> None:
    """Run every kind of problem in every setting.

    Args:
        seeds: Problems for each kind and setting.
        first_seed: The first of their seeds.
        part: "float32" or "float64" runs that half only.
    """
    jax.config.update("jax_enable_x64", True)
    common.print_setting()
    tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for setting, kind in itertools.product(SETTINGS, KINDS):
        for seed in range(first_seed, first_seed + seeds * (part in ("", setting.dtype))):
            outcome = attempt(setting, kind, seed)
            verdict = ("right" if outcome.right else "wrong") + (", ok" if outcome.ok else "")
            verdict += ", untouched" * (verdict == "wrong, ok" and not outcome.touched)
            for row in (kind, "All awkward" if kind in AWKWARD else "All borderline"):
                tally[row][verdict] += 1
            if outcome.ok != outcome.right:
                print(f"{verdict}: {kind}, seed {seed}, {setting}, {outcome}", flush=True)
    verdicts = ("right, ok", "right", "wrong", "wrong, ok, untouched", "wrong, ok")
    common.print_header("Kind", *verdicts)
    for row in (*AWKWARD, "All awkward", *BORDERLINE, "All borderline"):
        common.print_row(row, *(tally[row][verdict] for verdict in verdicts))


def attempt(setting: Setting, kind: str, seed: int) -> Outcome:
    rng = np.random.default_rng([seed, KINDS.index(kind), setting.dim])
    truth = awkward_network(rng, setting, kind)
    x, fresh = awkward_inputs(rng, setting, kind)
    x = x.astype(setting.dtype)
    y = np.asarray(truth(x.astype(float)))
    if setting.noisy:
        y = y + rng.choice([0.01, 0.1, 1]) * np.sqrt(np.mean(y**2)) * rng.normal(size=len(y))
    with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):
        labels = y.astype(setting.dtype)
        fit = rr.recover(jax.random.key(seed), setting.family, x, labels, noisy=setting.noisy)

    status, expected = rr.Status(int(fit.status)), np.asarray(truth(fresh))
    size = np.linalg.norm(expected) or 1.0
    error = float(np.linalg.norm(fit.model(fresh) - expected) / size)
    limit = WRONG_ABOVE[setting.dtype]
    if setting.noisy and status != rr.Status.EXACT:
        limit = STANDARD_ERRORS * np.linalg.norm(fit.stderr(fresh)) / size
    return Outcome(status, bool(error <= limit), error, separates_kinks(truth, x))


def separates_kinks(truth: rr.Network, x: np.ndarray) -> bool:
    """False if a kink lies beyond all samples, or two that differ have none between them."""
    used = np.asarray(truth.v) != 0
    rows = np.column_stack([truth.w, truth.b])[used]
    on = np.asarray(truth.preactivations(x.astype(float)) > 0)[:, used]
    on = on ^ on[0]
    unseen = not on.any(axis=0).all() or any(
        np.array_equal(on[:, i], on[:, j]) and np.linalg.matrix_rank(rows[[i, j]], rtol=1e-12) == 2
        for i, j in itertools.combinations(range(len(rows)), 2)
    )
    # Data that do not fill the space are no excuse: that can be seen, and must be reported.
    spread = np.linalg.svd(x, compute_uv=False)
    return bool(spread[-1] < 0.01 * spread[0]) or not unseen


def awkward_network(rng: np.random.Generator, setting: Setting, kind: str) -> rr.Network:
    family = setting.family
    width = family.width + {"too narrow": 1, "too wide": -rng.integers(1, 3)}.get(kind, 0)
    rows = rng.normal(size=(max(width, 1), setting.dim + 1)) / setting.dim**0.5
    rows[:, -1] = family.bias * rng.uniform(-1, 1, len(rows)) * np.linalg.norm(rows[:, :-1], axis=1)
    v, c = rng.choice([-1.0, 1.0], len(rows)), family.bias * rng.normal()
    activation, small = family.activation, 10 ** rng.uniform(-8, -1)
    match kind:
        case "parallel":
            rows[-1] = rng.uniform(0.2, 0.8) * rows[0]
        case "nearly parallel":
            rows[-1] = rng.uniform(0.2, 0.8) * rows[0] + small**0.5 * rows[-1]
        case "opposite":
            rows[-1] = -rng.choice([0.5, 1]) * rows[0]
        case "faint":
            v[-1] *= small
        case "wrong activation":
            activation = (rr.leaky_relu(0.1), "abs", rr.monomial(3))[rng.integers(3)]
        case "slight leak":
            activation = rr.leaky_relu(small)
        case "offset" | "slight offset":
            c += 10 ** rng.uniform(-2, 1) if kind == "offset" else small
        case "constant labels":
            v, c = 0 * v, rng.choice([0.0, 2.0])
        case "labels x 1e9" | "labels x 1e-9":
            v, c = (part * float(kind.split()[-1]) for part in (v, c))
    return rr.Network(v, rows[:, :-1], rows[:, -1], c, activation)


def awkward_inputs(
    rng: np.random.Generator, setting: Setting, kind: str
) -> tuple[np.ndarray, np.ndarray]:
    """The samples' inputs, and fresh full-dimensional ones of their scale."""
    x, fresh = (rng.normal(size=(count, setting.dim)) for count in (setting.count, 20_000))
    parameters = setting.family.dimension(setting.dim)
    match kind:
        case "few distinct":
            x = x[np.arange(len(x)) % rng.integers(max(parameters - 3, 1), parameters + 3)]
        case "repeated":
            x = x[rng.integers(len(x) // 2, size=len(x))]
        case "rank-deficient" | "nearly deficient":
            normal = np.linalg.qr(rng.normal(size=(setting.dim, 1)))[0]
            kept = 10 ** rng.uniform(-12, -1) if kind == "nearly deficient" else 0
            x = x - (1 - kept) * x @ normal @ normal.T
            if setting.dim == 1 and kept:  # With one column, small is only another scale.
                fresh = kept * fresh
        case "shifted":
            shift = rng.normal(size=setting.dim) / 2
            x, fresh = x + shift, fresh + shift
    return x, fresh


if __name__ == "__main__":
    tyro.cli(main)
