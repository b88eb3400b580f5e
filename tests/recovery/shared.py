"""Problems whose shapes several test files share, so that their programs compile once."""

import jax.numpy as jnp

import jaxrl_recover as rr
from tests.support import samples

FAMILY, DIM, COUNT, NOISY_COUNT = rr.TwoLayer(3), 6, 180, 600
TRUTH, X, Y = samples(0, DIM, 3, COUNT)
_, NOISY_X, CLEAN_Y = samples(0, DIM, 3, NOISY_COUNT)


def as_floats(*arrays):
    """Return NumPy's float64 arrays in JAX's default type, as a key test needs them."""
    return [jnp.asarray(array, float) for array in arrays]
