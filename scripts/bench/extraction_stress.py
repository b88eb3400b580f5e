"""`extract` on awkward teachers: how often it is right, and whether `ok` can be believed."""

import warnings
from collections import Counter
from typing import Any

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common
from scripts.bench.common import WRONG_ABOVE

DIM, WIDTH = 100, 3
KINDS = ("faint", "parallel", "opposite", "rare", "spare", "extra", "rare extra", "radius")
OUTCOMES = ("Right and `ok`", "Right, not `ok`", "Wrong, not `ok`", "Wrong and `ok`")


def main(trials: int = 20, first_seed: int = common.FIRST_SEED) -> None:
    """ReLU networks with biases. Each fault's size is drawn over many orders of magnitude."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    common.print_header("Fault", *OUTCOMES)
    seeds = range(first_seed, first_seed + trials)
    for kind in KINDS:
        counts = Counter(outcome(seed, kind, dtype) for seed in seeds for dtype in WRONG_ABOVE)
        common.print_row(kind, *(counts[name] for name in OUTCOMES))


def outcome(seed: int, kind: str, dtype: str) -> str:
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    v, w, b = awkward_teacher(rng, kind, np.finfo(dtype).eps)
    radius = 10 ** rng.uniform(-0.5, 1) if kind == "radius" else np.inf

    def teacher(x: Any) -> np.ndarray:
        return np.maximum(x @ w.T + b, 0) @ v + 0.5

    family = rr.TwoLayer(WIDTH, bias=True)
    fit = rr.extract(jax.random.key(seed), family, teacher, DIM, radius=radius, dtype=dtype)
    x = rng.normal(size=(20_000, DIM)) * min(1, 0.85 * radius / DIM**0.5)
    error = np.linalg.norm(fit.model(x) - teacher(x)) / np.linalg.norm(teacher(x))
    if error <= WRONG_ABOVE[dtype]:
        return OUTCOMES[0 if fit.ok else 1]
    return OUTCOMES[3 if fit.ok else 2]


def awkward_teacher(rng: np.random.Generator, kind: str, eps: float) -> tuple[np.ndarray, ...]:
    """The fault is in the last unit."""
    width = WIDTH + ("extra" in kind) - (kind == "spare")
    v, b = rng.choice([-1.0, 1.0], width), rng.normal(size=width) / 2
    w, size = rng.normal(size=(width, DIM)) / DIM**0.5, eps ** rng.uniform(0, 0.8)
    if kind in ("faint", "extra"):
        w[-1], b[-1] = size * w[-1], size * b[-1]
    if kind in ("parallel", "opposite"):
        side = 1 if kind == "parallel" else -1
        w[-1], b[-1] = side * w[0] / 2 + size * w[-1], side * b[0] / 2 + size * b[-1]
    if "rare" in kind:
        b[-1] = rng.choice([-1, 1]) * 10 ** rng.uniform(0.3, 1.7)
    return v, w, b


if __name__ == "__main__":
    tyro.cli(main)
