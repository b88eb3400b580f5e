import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.support import KEY, Line, Linear, gaussian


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


def test_a_model_may_be_a_partial_with_integer_leaves_and_a_preconditioner():
    class Powers(Linear):
        def init(self, key, x, y):
            return Partial(lambda w, power, x: x**power @ w, jnp.ones(4), jnp.int32(2))

        def preconditioner(self, x):
            return lambda model: lambda gradient: gradient

    x = gaussian(0, 40, 4)
    fit = rr.recover(KEY, Powers(), x, x**2 @ np.arange(4))
    np.testing.assert_allclose(fit.model.args[0], np.arange(4), atol=1e-12)


def test_a_start_of_integers_is_refined():
    x = gaussian(0, 40, 4)
    fit = rr.recover(KEY, Linear(), x, x[:, 0] / 2, start=Line(np.array([1, 0, 0, 0])))
    np.testing.assert_allclose(fit.model.weights, [0.5, 0, 0, 0], atol=1e-12)
