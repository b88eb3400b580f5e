"""Random networks of a set condition number."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover.inputs import as_count, as_dtype, as_key, check_positive
from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.model import Network


def teacher(
    key: jax.Array,
    dim: int,
    width: int,
    *,
    kappa: float = 2.0,
    activation: str | Activation = "relu",
    bias: bool = False,
    dtype: Any = None,
) -> Network:
    """The standard teacher of Zhong et al. (2017), with random signs v.

    w = U diag(linspace(1, kappa)) V^T, for random U and V with orthonormal columns. With
    `bias`, b and c are Gaussian, with deviations of half a row's length and 1.
    """
    dim, width, dtype = as_count("dim", dim), as_count("width", width), as_dtype(dtype)
    check_positive("kappa", kappa)
    left_key, right_key, sign_key, bias_key, offset_key = jax.random.split(as_key(key), 5)
    rank = min(dim, width)
    left = jax.random.orthogonal(left_key, width, dtype=dtype, m=rank)
    right = jax.random.orthogonal(right_key, dim, dtype=dtype, m=rank)
    w = jnp.matmul(left * jnp.linspace(1, kappa, rank, dtype=dtype), right.T, precision="highest")
    v = jax.random.rademacher(sign_key, (width,), dtype)
    if not bias:
        return Network(v, w, activation=activation)
    b = jax.random.normal(bias_key, (width,), dtype) * jnp.linalg.norm(w, axis=1) / 2
    return Network(v, w, b, jax.random.normal(offset_key, (), dtype), activation)
