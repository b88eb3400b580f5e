import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_recover.numerics.whitening import whiten
from tests.support import gaussian


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("dim", [4, 150])
def test_whitened_inputs_have_unit_second_moment(dim, affine):
    x = (gaussian(0, 1000, dim) + gaussian(1, 1000, 1) + 3) * np.logspace(-3, 3, dim)
    whitening = whiten(jnp.asarray(x), affine=affine)
    identity = np.eye(dim + affine)
    white = whitening.project(x, identity)
    np.testing.assert_allclose(white.T @ white / len(x), identity, atol=1e-8)
    np.testing.assert_allclose(whitening.correlate(x, white), identity, atol=1e-8)
    np.testing.assert_allclose(whitening.from_raw(*whitening.to_raw(identity)), identity, atol=1e-9)
