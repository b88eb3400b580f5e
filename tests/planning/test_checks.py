import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jaxrl_recover as rr
from tests.planning.drift import drift, features, probe, reset, step
from tests.support import KEY, Linear


def slips_now_and_then(key, h, state, action):
    return step(key, h, state, jnp.where((h == 2) & (jax.random.uniform(key) < 0.05), 0, action))


def bent(h, state, action):
    return features(h, state, action + 1e-6 * (h == 3) * action**3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": lambda *_: jnp.zeros(2)}, r"features must return .* \(3,\), got \(2,\)"),
        ({"step": lambda k, h, s, a: (a, s)}, r"step must return a reward of shape \(\)"),
        ({"step": lambda k, h, s, a: (0.0, s, False)}, "step must return a pair"),
        ({"step": lambda k, h, s, a: (0.0, a)}, "step must return a state shaped like reset's"),
        ({"probe": lambda k, h: (reset(k), jnp.zeros(2))}, "probe must return an action"),
        ({"locate": lambda h, x: x}, "locate must return a pair"),
        ({"terminal": lambda h, s: jnp.zeros(2, bool)}, "terminal must return a bool"),
        ({"probe": None}, "needs locate or probe"),
        ({"probe": None, "locate": lambda h, x: probe(KEY, h)}, "locate does not invert features"),
        ({"actions": rr.Box(0, 1)}, "probe returns an action that is not in actions"),
        ({"features": bent}, "affine=True, but .* level 3"),
        ({"features": lambda h, s, a: features(h, s, jnp.abs(a))}, "affine=True"),
        ({"step": slips_now_and_then}, "stochastic=False, but step .* level 2"),
    ],
)
def test_a_wrong_simulator_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        rr.plan(KEY, drift(**changes), Linear())


@pytest.mark.slow
def test_a_large_feature_does_not_hide_a_bent_one():
    def large(h, state, action):
        return jnp.array([2e4 + state["position"], action[0] - action[0] ** 3, 0])

    with pytest.raises(ValueError, match="affine=True"):
        rr.plan(KEY, drift(features=large), Linear(), dtype="float32")


def test_the_users_exception_arrives_with_the_functions_name():
    with pytest.raises(ZeroDivisionError) as caught:
        rr.plan(KEY, drift(terminal=lambda h, state: 1 / 0), Linear())
    assert any("`terminal`" in note for note in caught.value.__notes__)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"horizon": 0}, ValueError, "horizon must be at least 1"),
        ({"dim": "3"}, TypeError, "dim must be an integer"),
        ({"actions": [0, 1]}, TypeError, "actions must be Finite"),
        ({"step": None}, TypeError, "step must be a function"),
        ({"radius": 0}, ValueError, "radius must be positive"),
    ],
)
def test_impossible_descriptions_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(drift(), **changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sim": None}, TypeError, "sim must be a Simulator"),
        ({"family": [Linear()] * 3}, ValueError, "family must list one entry a level"),
        ({"samples": 0}, ValueError, "samples must be at least 1"),
        ({"labels": "guess"}, ValueError, "labels must be one of"),
        ({"design": "grid"}, ValueError, "design must be one of"),
        ({"dtype": "int32"}, ValueError, "dtype must be"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        rr.plan(**{"key": KEY, "sim": drift(), "family": Linear(), **changes})
