import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_recover.numerics.arrays import select_float, sort_floats
from tests.support import gaussian


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_of_any_sign_and_size_are_sorted(dtype):
    values = np.append(gaussian(0, 99) * np.logspace(-30, 30, 99), [0, -0.0, 1, 1]).astype(dtype)
    np.testing.assert_array_equal(sort_floats(jnp.asarray(values)), np.sort(values))
    ranks = np.arange(len(values))
    selected = jax.vmap(select_float, (None, 0))(jnp.asarray(values), ranks)
    np.testing.assert_array_equal(selected, np.sort(values))
