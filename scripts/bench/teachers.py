"""Seeded teacher networks with their samples, and what counts as recovering one."""

from typing import Any

import jax

import jaxrl_recover as rr

EXACT_WEIGHT_ERROR = {"float64": 1e-8, "float32": 1e-4}
# A model that is `ok` must have a relative error on fresh inputs within this.
WRONG_ABOVE = {"float64": 1e-6, "float32": 1e-3}


def sample_teacher(
    seed: int, dim: int, width: int, count: int, dtype: str, **options: Any
) -> tuple[jax.Array, rr.Network, jax.Array, jax.Array]:
    """Return a learner's key, a standard teacher, and its Gaussian samples."""
    key, teacher_key, input_key = jax.random.split(jax.random.key(seed), 3)
    teacher = rr.envs.teacher(teacher_key, dim, width, dtype=dtype, **options)
    x = jax.random.normal(input_key, (count, dim), dtype)
    return key, teacher, x, jax.block_until_ready(teacher(x))


def is_exact(model: rr.Network, teacher: rr.Network) -> bool:
    """Return whether the weights are the teacher's, to the precision of its float type."""
    return bool(rr.parameter_error(model, teacher) < EXACT_WEIGHT_ERROR[teacher.w.dtype.name])
