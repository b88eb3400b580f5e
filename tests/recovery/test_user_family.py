import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY, gaussian


class Wave(NamedTuple):
    height: jax.Array
    direction: jax.Array

    def __call__(self, x):
        return self.height * jnp.tanh(x @ self.direction)


@dataclasses.dataclass(frozen=True)
class Waves:
    def dimension(self, d):
        return d + 1

    def init(self, key, x, y):
        return Wave(jnp.std(y), 0.1 * jax.random.normal(key, x.shape[1:]))


def test_two_methods_are_enough():
    x, direction = gaussian(0, 40, 4), gaussian(1, 4)
    fit = rr.recover(KEY, Waves(), x, 2 * np.tanh(x @ direction))
    assert fit.status == rr.Status.EXACT
    assert rr.parameter_error(fit.model, Wave(2.0, direction)) < 1e-12


def test_a_model_that_is_no_pytree_is_refused():
    class Closures(Waves):
        def init(self, key, x, y):
            return lambda x: x[..., 0]

    with pytest.raises(TypeError, match="callable pytree"):
        rr.recover(KEY, Closures(), gaussian(0, 40, 4), gaussian(1, 40))
