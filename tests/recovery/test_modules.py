import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxrl_recover as rr
from jaxrl_recover.recovery.family import Hooks
from tests.planning import drift
from tests.support import KEY, gaussian


class Unit(eqx.Module):
    weights: jax.Array
    activation: object
    shifted: bool = False

    def __call__(self, x):
        return self.activation(x @ self.weights) + (1 if self.shifted else 0)


@dataclasses.dataclass(frozen=True)
class Units:
    activation: object = jax.nn.elu

    def dimension(self, d):
        return d

    def init(self, key, x, y):
        return Unit(jax.random.normal(key, x.shape[1:]), self.activation)

    def preconditioner(self, x):
        return lambda model: lambda it: eqx.tree_at(lambda it: it.weights, it, 2 * it.weights)


class Layer(nnx.Module):
    def __init__(self, key, dim):
        self.linear = nnx.Linear(dim, 1, param_dtype=float, rngs=nnx.Rngs(key))

    def __call__(self, x):
        return jnp.tanh(self.linear(x)[..., 0])


class Layers:
    def dimension(self, d):
        return d + 1

    def init(self, key, x, y):
        return Layer(key, x.shape[1])


X, TRUTH = gaussian(0, 60, 2), Unit(np.array([1.0, -2.0]), jax.nn.elu)


@pytest.mark.slow
def test_an_equinox_module_comes_back_as_one():
    fit = rr.recover(KEY, Units(), X, TRUTH(X), start=Unit(jnp.ones(2), jax.nn.elu))
    assert fit.ok and type(fit.model) is Unit and fit.model.activation is jax.nn.elu
    assert rr.parameter_error(fit.model, TRUTH) < 1e-10 and not fit.stderr(X).any()


@pytest.mark.slow
def test_equinox_modules_are_batched():
    fits = jax.vmap(lambda y: rr.recover(KEY, Units(), X, y))(jnp.stack([TRUTH(X)] * 2))
    np.testing.assert_allclose(fits.model.weights, [[1, -2]] * 2)


@pytest.mark.slow
def test_a_planner_takes_an_equinox_module():
    sim = drift.drift()
    plan = rr.plan(KEY, sim, Units(lambda z: z))
    assert plan.ok and np.allclose(plan.fits[0].model.weights[0], sim.horizon)


@pytest.mark.slow
def test_a_flax_module_is_fitted():
    fit = rr.recover(KEY, Layers(), X, np.tanh(X[:, 0] - 0.5))
    assert fit.ok and np.allclose(fit.model.linear.bias[...], -0.5)


def test_each_hook_belongs_to_one_exported_ability():
    protocols = [getattr(rr.abilities, name) for name in rr.abilities.__all__]
    members = [name for it in protocols for name in vars(it) if not name.startswith("_")]
    assert sorted(members) == sorted(name for name in vars(Hooks) if not name.startswith("_"))
