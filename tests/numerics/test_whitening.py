import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.numerics import chunks
from jaxrl_recover.numerics.whitening import column_moments, whiten
from jaxrl_recover.recovery.evidence import _phases
from tests.support import KEY, gaussian


@pytest.mark.slow
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("dim", [4, 150])
def test_whitened_inputs_have_unit_second_moment(dim, affine):
    x = (gaussian(0, 1000, dim) + gaussian(1, 1000, 1) + 3) * np.logspace(-3, 3, dim)
    whitening = whiten(jnp.asarray(x), affine=affine)
    identity = np.eye(dim + affine)
    white = whitening.project(x, identity)
    np.testing.assert_allclose(white.T @ white / len(x), identity, atol=1e-8)
    np.testing.assert_allclose(whitening.correlate(x, white), identity, atol=1e-8)
    moment = whitening.whole_second_moment(x, signal := gaussian(2, len(x)))
    np.testing.assert_allclose(moment, white.T * signal @ white / len(x), atol=1e-8)
    np.testing.assert_allclose(whitening.from_raw(*whitening.to_raw(identity)), identity, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 16, 37])
def test_a_large_array_is_read_in_bands_to_the_same_effect(dim, monkeypatch):
    x = jnp.asarray(100 + gaussian(0, 50, dim))
    whole = _phases(x, column_moments(x))
    monkeypatch.setattr(chunks, "_COPIED_ENTRIES", 0)
    np.testing.assert_allclose(column_moments(x), (np.mean(x, axis=0), np.std(x, axis=0)))
    np.testing.assert_allclose(_phases(x, column_moments(x)), whole, atol=1e-9)


@pytest.mark.slow
def test_a_large_recovery_makes_no_copy_of_its_inputs():
    x = jax.ShapeDtypeStruct((65_536, 2048), "float32")
    recover = jax.jit(lambda x, y: rr.recover(KEY, rr.TwoLayer(8), x, y))
    program = recover.lower(x, jax.ShapeDtypeStruct(x.shape[:1], x.dtype)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * x.size / 2
