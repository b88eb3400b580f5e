import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_recover.extraction.subspace import Rotation


@given(st.integers(0, 1000), st.integers(1, 40))
def test_the_axes_are_orthonormal_and_combine_is_their_product(seed, dim):
    rng = np.random.default_rng(seed)
    rotation, coordinates = Rotation(rng, dim), rng.normal(size=(3, dim))
    axes = rotation.axes(np.arange(dim))
    np.testing.assert_allclose(axes @ axes.T, np.eye(dim), atol=1e-12)
    np.testing.assert_allclose(rotation.combine(coordinates), coordinates @ axes, atol=1e-12)
