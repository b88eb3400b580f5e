"""Awkward samples for `recover`, and whether each fit is right on fresh inputs."""

import itertools
import warnings
import zlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.special

import jaxrl_recover as rr
from scripts.bench.teachers import WRONG_ABOVE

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

SMOOTH = {
    "tanh": np.tanh,
    "sigmoid": scipy.special.expit,
    "softplus": scipy.special.softplus,
    "silu": lambda z: z * scipy.special.expit(z),
}

Truth = Callable[[np.ndarray], np.ndarray]


class Outcome(NamedTuple):
    ok: bool
    right: bool
    error: float


class FitSetting(NamedTuple):
    """What is fixed at compile time."""

    family: rr.TwoLayer | rr.Deep | rr.Polynomial | rr.LowRank | rr.Ridge
    dim: int
    count: int
    dtype: str
    noisy: bool = False

    @property
    def group(self) -> str:
        if not isinstance(self.family, rr.TwoLayer | rr.Deep):
            return "Polynomials"
        if isinstance(self.family, rr.Deep):
            return "Deep networks"
        return "Smooth networks" if self.family.activation in SMOOTH else "Networks"

    @property
    def kinds(self) -> tuple[str, ...]:
        return POLYNOMIAL_KINDS if self.group == "Polynomials" else NETWORK_KINDS

    def attempt(self, kind: str, inputs: str, seed: int) -> Outcome:
        rng = generator(self, kind, inputs, seed)
        make = awkward_polynomial if self.group == "Polynomials" else awkward_network
        standard = make(rng, self, kind)
        origin, units = frame(rng, inputs, self.dim, self.dtype)
        movable = getattr(self.family, "bias", not isinstance(self.family, rr.LowRank))

        def truth(x: np.ndarray) -> np.ndarray:
            return standard((x - movable * origin) / units)

        z = spoil(
            rng, draw(rng, inputs, self.count, self.dim), kind, self.family.dimension(self.dim)
        )
        x = (origin + units * z).astype(self.dtype)
        y = truth(x.astype(float))
        if self.noisy:
            y = y + rng.choice([0.01, 0.1, 1]) * np.sqrt(np.mean(y**2)) * rng.normal(size=y.shape)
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


# They come last, since outcomes are kept by each setting's number.
DENSE_SETTINGS = [
    FitSetting(family, dim, count, dtype, noisy)
    for (family, dim, count, noisy), dtype in itertools.product(
        [
            (rr.TwoLayer(3, "tanh", bias=True), 6, 200, False),
            (rr.TwoLayer(5, "tanh", bias=True), 2, 200, False),
            (rr.TwoLayer(3, "softplus", bias=True, outputs=2), 4, 100, False),
            (rr.TwoLayer(6, bias=True), 3, 600, False),
            (rr.Deep((3, 2)), 4, 300, False),
            (rr.TwoLayer(3, "sigmoid", bias=True), 4, 2000, True),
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
    family, deep = setting.family, isinstance(setting.family, rr.Deep)
    first = rr.TwoLayer(family.widths[0], family.activation, True) if deep else family
    bend, heads = SMOOTH.get(family.activation), family.widths[1] if deep else family.outputs
    width = first.width + {"too narrow": 1, "too wide": -rng.integers(1, 3)}.get(kind, 0)
    rows = rng.normal(size=(max(width, 1), setting.dim + 1)) / setting.dim**0.5
    rows[:, -1] = first.bias * rng.uniform(-1, 1, len(rows)) * np.linalg.norm(rows[:, :-1], axis=1)
    v, c = rng.choice([-1.0, 1.0], len(rows)), first.bias * rng.normal()
    slope, power, small = 0.0, 1 + (family.activation == "squared_relu"), 10 ** rng.uniform(-8, -1)
    if bend:  # From nearly linear units to nearly steps.
        rows *= 10 ** rng.uniform(-0.5, 1, (len(rows), 1))
    if heads:
        v = rng.normal(size=(len(rows), heads))
    top = rng.normal(size=heads) if deep else None
    scale = 1.0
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
        case "labels x 1e9" | "labels x 1e-9" if deep:
            scale = float(kind.split()[-1])
        case "labels x 1e9" | "labels x 1e-9":
            v, c = (part * float(kind.split()[-1]) for part in (v, c))

    def network(z: np.ndarray) -> np.ndarray:
        inner = z @ rows[:, :-1].T + rows[:, -1]
        units = bend(inner) + slope * np.abs(inner) if bend else np.maximum(inner, slope * inner)
        sums = units**power @ v + c
        return scale * bend(sums) @ top if deep else sums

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
