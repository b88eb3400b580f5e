import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.planning import drift
from tests.support import KEY, Line, Linear, compilations, gaussian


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_model_may_be_a_partial_with_integer_leaves_and_a_preconditioner():
    class Powers(Linear):
        def init(self, key, x, y):
            return Partial(lambda w, power, x: x**power @ w, jnp.ones(4), jnp.int32(2))

        def preconditioner(self, x):
            return lambda model: lambda gradient: gradient

    x = gaussian(0, 40, 4)
    fit = rr.recover(KEY, Powers(), x, x**2 @ np.arange(4))
    np.testing.assert_allclose(fit.model.args[0], np.arange(4), atol=1e-12)


@pytest.mark.slow
def test_a_start_of_integers_is_refined():
    x = gaussian(0, 40, 4)
    fit = rr.recover(KEY, Linear(), x, x[:, 0] / 2, start=Line(np.array([1, 0, 0, 0])))
    np.testing.assert_allclose(fit.model.weights, [0.5, 0, 0, 0], atol=1e-12)


def shifted_lines(shift):
    class Shifted(Line):
        def __call__(self, x):
            return x @ self.weights + shift()

    class Lines(Linear):
        def init(self, key, x, y):
            return Shifted(jnp.zeros(x.shape[1]))

    return Lines()


@pytest.mark.slow
def test_a_model_is_compiled_again_when_what_it_reads_has_changed():
    now, x = {"shift": 1.0}, gaussian(0, 30, 2)
    family, y = shifted_lines(lambda: now["shift"]), x[:, 0] + 1
    assert rr.recover(KEY, family, x, y).ok
    with compilations() as names:
        rr.recover(KEY, family, x, y)
    assert not names
    now["shift"] = 5.0
    assert not jax.jit(lambda y: rr.recover(KEY, family, x, y).ok)(y)


def test_a_model_that_draws_is_refused():
    family, x = shifted_lines(np.random.normal), gaussian(0, 30, 2)
    for call in (
        lambda: rr.recover(KEY, family, x, x[:, 0]),
        lambda: rr.select(KEY, [family], x, x[:, 0]),
        lambda: rr.extract(KEY, family, lambda x: x[:, 0], 2),
        lambda: rr.plan(KEY, drift.drift(), family),
    ):
        with pytest.raises(ValueError, match=r"^family's model gives different results"):
            call()
