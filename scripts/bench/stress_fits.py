"""Awkward samples for `recover`, and whether each fit is right on fresh inputs."""

import itertools
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxrl_recover as rr
from scripts.bench.common import WRONG_ABOVE

STANDARD_ERRORS = 5
INPUTS = ("Gaussian", "clustered", "heavy-tailed", "discrete", "one-hot", "off-centre")
POLYNOMIAL_KINDS = (
    "plain", "too narrow", "too wide", "faint", "few distinct", "repeated", "rank-deficient",
    "nearly deficient", "slight leak",
)  # fmt: skip
NETWORK_KINDS = (
    *POLYNOMIAL_KINDS, "parallel", "nearly parallel", "opposite", "wrong activation", "offset",
    "slight offset", "shifted", "constant labels", "labels x 1e9", "labels x 1e-9",
)  # fmt: skip
# The furthest that an off-centre column's mean is from zero, in deviations: years, Unix seconds.
_FURTHEST = {"float32": 250, "float64": 35_000}

Truth = Callable[[np.ndarray], np.ndarray]


class Outcome(NamedTuple):
    ok: bool
    right: bool
    error: float


class FitSetting(NamedTuple):
    """What is fixed at compile time."""

    family: rr.TwoLayer | rr.Polynomial | rr.LowRank | rr.Ridge
    dim: int
    count: int
    dtype: str
    noisy: bool = False

    @property
    def group(self) -> str:
        return "Networks" if isinstance(self.family, rr.TwoLayer) else "Polynomials"

    @property
    def kinds(self) -> tuple[str, ...]:
        return NETWORK_KINDS if isinstance(self.family, rr.TwoLayer) else POLYNOMIAL_KINDS

    def attempt(self, kind: str, inputs: str, seed: int) -> Outcome:
        rng = generator(self, kind, inputs, seed)
        make = awkward_network if isinstance(self.family, rr.TwoLayer) else awkward_polynomial
        standard = make(rng, self, kind)
        origin, units = frame(rng, inputs, self.dim, self.dtype)
        movable = self.family.homogeneity is None and not isinstance(self.family, rr.LowRank)

        def truth(x: np.ndarray) -> np.ndarray:
            return standard((x - movable * origin) / units)

        z = spoil(
            rng, draw(rng, inputs, self.count, self.dim), kind, self.family.dimension(self.dim)
        )
        x = (origin + units * z).astype(self.dtype)
        y = truth(x.astype(float))
        if self.noisy:
            y = y + rng.choice([0.01, 0.1, 1]) * np.sqrt(np.mean(y**2)) * rng.normal(size=len(y))
        with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):
            labels = y.astype(self.dtype)
            fit = rr.recover(jax.random.key(seed), self.family, x, labels, noisy=self.noisy)
        # A constant column has no scale of its own, and must still vary.
        spread = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0, dtype=float), units)
        fresh = x.mean(axis=0, dtype=float) + spread * rng.normal(size=(20_000, self.dim))
        expected = truth(fresh)
        size = np.linalg.norm(expected) or 1.0
        error = float(np.linalg.norm(_predict(fit.model, fresh) - expected) / size)
        limit = WRONG_ABOVE[self.dtype]
        if self.noisy and fit.status != rr.Status.EXACT:
            limit = STANDARD_ERRORS * np.linalg.norm(_stderr(fit, fresh)) / size
        return Outcome(bool(fit.ok), bool(error <= limit), error)


_predict = jax.jit(lambda model, x: model(x))
_stderr = jax.jit(rr.Fit.stderr)

FIT_SETTINGS = [
    FitSetting(family, dim, count, dtype, noisy)
    for (family, dim, count, noisy), dtype in itertools.product(
        [
            (rr.TwoLayer(3), 8, 200, False),
            (rr.TwoLayer(3, bias=True), 3, 150, False),  # k = d
            (rr.TwoLayer(2, bias=True), 1, 40, False),  # d = 1
            (rr.TwoLayer(4), 2, 120, False),  # k > d
            (rr.TwoLayer(1), 6, 20, False),  # k = 1, with hardly enough samples
            (rr.TwoLayer(3, "squared_relu"), 6, 150, False),
            (rr.TwoLayer(3), 6, 3000, True),
            (rr.Polynomial(3), 3, 60, False),
            (rr.LowRank((3, 3)), 5, 40, False),
            (rr.Ridge(2, 3), 5, 60, False),
        ],
        WRONG_ABOVE,
    )
]


def generator(*names: object) -> np.random.Generator:
    return np.random.default_rng([zlib.crc32(repr(name).encode()) for name in names])


def draw(rng: np.random.Generator, inputs: str, count: int, dim: int) -> np.ndarray:
    """Of about unit scale."""
    z = rng.normal(size=(count, dim))
    match inputs:
        case "clustered":
            centres = rng.normal(size=(rng.integers(2, 9), dim))
            return rng.choice(centres, count) + 10 ** rng.uniform(-1.5, -0.5) * z
        case "heavy-tailed":
            return rng.standard_t(rng.uniform(2, 4), z.shape)
        case "discrete":
            return rng.choice(np.linspace(-1.5, 1.5, rng.integers(2, 12)), z.shape)
        case "one-hot":  # Half of the time with one level left out, as a regression would.
            columns = rng.integers(1, min(dim, 4) + 1)
            levels = max(columns + rng.integers(2), 2)
            z[:, :columns] = np.eye(levels)[rng.integers(levels, size=count), :columns]
    return z


def frame(rng: np.random.Generator, inputs: str, dim: int, dtype: str) -> np.ndarray:
    """Each column's origin and units."""
    if inputs != "off-centre":
        return np.stack([np.zeros(dim), np.ones(dim)])
    units, distances = 10 ** rng.uniform(-2, 2, dim), _FURTHEST[dtype] ** rng.uniform(size=dim)
    return np.stack([rng.choice([-1, 1], dim) * distances * units, units])


def spoil(rng: np.random.Generator, z: np.ndarray, kind: str, parameters: int) -> np.ndarray:
    match kind:
        case "few distinct":
            return z[np.arange(len(z)) % rng.integers(max(parameters - 3, 1), parameters + 3)]
        case "repeated":
            return z[rng.integers(len(z) // 2, size=len(z))]
        case "rank-deficient" | "nearly deficient":
            normal = np.linalg.qr(rng.normal(size=(z.shape[1], 1)))[0]
            kept = 10 ** rng.uniform(-12, -1) if kind == "nearly deficient" else 0
            return z - (1 - kept) * z @ normal @ normal.T
        case "shifted":
            return z + rng.normal(size=z.shape[1]) / 2
    return z


def awkward_network(rng: np.random.Generator, setting: FitSetting, kind: str) -> Truth:
    """Faults that are "slight", "faint" or "nearly" there have every size down to round-off."""
    family = setting.family
    width = family.width + {"too narrow": 1, "too wide": -rng.integers(1, 3)}.get(kind, 0)
    rows = rng.normal(size=(max(width, 1), setting.dim + 1)) / setting.dim**0.5
    rows[:, -1] = family.bias * rng.uniform(-1, 1, len(rows)) * np.linalg.norm(rows[:, :-1], axis=1)
    v, c = rng.choice([-1.0, 1.0], len(rows)), family.bias * rng.normal()
    slope, power, small = 0.0, 1 + (family.activation == "squared_relu"), 10 ** rng.uniform(-8, -1)
    match kind:
        case "parallel":
            rows[-1] = rng.uniform(0.2, 0.8) * rows[0]
        case "nearly parallel":
            rows[-1] = rng.uniform(0.2, 0.8) * rows[0] + small**0.5 * rows[-1]
        case "opposite":
            rows[-1] = -rng.choice([0.5, 1]) * rows[0]
        case "faint":
            v[-1] *= small
        case "wrong activation":  # Leaky ReLU, abs, or a cube.
            slope, power = ((0.1, 1), (-1, 1), (1, 3))[rng.integers(3)]
        case "slight leak":
            slope, power = small, 1
        case "offset" | "slight offset":
            c += 10 ** rng.uniform(-2, 1) if kind == "offset" else small
        case "constant labels":
            v, c = 0 * v, rng.choice([0.0, 2.0])
        case "labels x 1e9" | "labels x 1e-9":
            v, c = (part * float(kind.split()[-1]) for part in (v, c))

    def network(z: np.ndarray) -> np.ndarray:
        inner = z @ rows[:, :-1].T + rows[:, -1]
        return np.maximum(inner, slope * inner) ** power @ v + c

    return network


def awkward_polynomial(rng: np.random.Generator, setting: FitSetting, kind: str) -> Truth:
    """Cubics of two projections, or of three for the dense family. A leak is of degree 4."""
    family, small = setting.family, 10 ** rng.uniform(-8, -1)
    rows = rng.normal(size=(3, setting.dim)) / setting.dim**0.5
    weights = rng.normal(size=(5, 3))  # By degree and projection.
    weights[4] *= {"too narrow": 1, "slight leak": small}.get(kind, 0)
    weights[:, 1] *= {"too wide": 0, "faint": small}.get(kind, 1)
    weights[:, 2] *= isinstance(family, rr.Polynomial)
    weights[:3] *= not isinstance(family, rr.LowRank)
    return lambda z: np.polynomial.polynomial.polyval(z @ rows.T, weights, tensor=False).sum(axis=1)
