"""Problems and reference answers in NumPy, which owe nothing to the code under test."""

import dataclasses
from typing import NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import scipy.special

import jaxrl_recover as rr
from scripts.bench.harness import compilations as compilations

KEY = jax.random.key(0)
ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0),
    "squared_relu": lambda z: np.maximum(z, 0) ** 2,
    "abs": np.abs,
    rr.leaky_relu(0.25): lambda z: np.where(z > 0, z, z / 4),
    rr.monomial(2): np.square,
    rr.monomial(3): lambda z: z**3,
    rr.monomial(4): lambda z: z**4,
}
SMOOTH = {
    "tanh": np.tanh,
    "sigmoid": scipy.special.expit,
    "softplus": lambda z: np.logaddexp(0, z),
    "silu": lambda z: z * scipy.special.expit(z),
    "gelu": lambda z: z * (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2,
    "gelu_exact": lambda z: z * scipy.special.ndtr(z),
}


def by_precision(float64, float32):
    """Choose a key test's tolerance, since it runs in both."""
    return float64 if jax.config.jax_enable_x64 else float32


def predict(network, x):
    if isinstance(network, rr.DeepNetwork):
        sums = np.asarray(x, float) @ np.asarray(network.w, float).T + np.asarray(network.b, float)
        return predict(network.top, (ACTIVATIONS | SMOOTH)[network.top.activation](sums))
    b, c = (0 if part is None else np.asarray(part, float) for part in (network.b, network.c))
    z = np.asarray(x, float) @ np.asarray(network.w, float).T + b
    return (ACTIVATIONS | SMOOTH)[network.activation](z) @ np.asarray(network.v, float) + c


def teacher(seed, dim, width, activation="relu", bias=False, kappa=2):
    rng = np.random.default_rng([seed, 1])
    left, right = (np.linalg.qr(rng.normal(size=(rows, width)))[0] for rows in (width, dim))
    w = left * np.linspace(1, kappa, width) @ right.T
    b, c = (rng.normal(size=width) / 2, rng.normal()) if bias else (None, None)
    return rr.Network(rng.choice([-1, 1], width), w, b, c, activation)


def random_network(seed, dim, width, activation, outputs=1, bias=True):
    """Of any width, with real outer weights. A pair of widths gives two hidden layers."""
    rng = np.random.default_rng([seed, 4])
    if isinstance(width, tuple):
        top = random_network(seed + 1, *width, activation, outputs)
        return rr.DeepNetwork(
            rng.normal(size=(width[0], dim)) * 1.4 / dim**0.5, rng.normal(size=width[0]) / 2, top
        )
    v = rng.choice([-1, 1], (width, outputs)) * rng.uniform(0.5, 2, (width, outputs))
    w = rng.normal(size=(width, dim))
    w *= rng.uniform(1, 2, (width, 1)) / np.linalg.norm(w, axis=1, keepdims=True)
    b, c = (rng.normal(size=width) / 2, rng.normal(size=outputs)) if bias else (None, None)
    return rr.Network(v, w, b, c, activation)


def gaussian(seed, *shape):
    return np.random.default_rng([seed, 2]).normal(size=shape)


def samples(seed, dim, width, count, **options):
    truth, x = teacher(seed, dim, width, **options), gaussian(seed, count, dim)
    return truth, x, predict(truth, x)


def relative_error(found, truth):
    return np.linalg.norm(np.asarray(found) - truth) / np.linalg.norm(truth)


def fresh_error(model, truth):
    x = gaussian(12345, 5000, truth.w.shape[1])
    return relative_error(predict(model, x), predict(truth, x))


def largest_array(function, *arguments):
    """The most numbers that any intermediate value of the traced function holds."""

    def sizes(jaxpr):
        for equation in jaxpr.eqns:
            yield from (getattr(variable.aval, "size", 0) for variable in equation.outvars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from sizes(inner)

    return max(sizes(jax.make_jaxpr(function)(*arguments).jaxpr))


class Line(NamedTuple):
    weights: jax.Array

    def __call__(self, x):
        return x @ self.weights


@dataclasses.dataclass(frozen=True)
class Linear:
    """A user's family with nothing but the two required methods."""

    def dimension(self, d):
        return d

    def init(self, key, x, y):
        return Line(jnp.zeros(x.shape[1]))
