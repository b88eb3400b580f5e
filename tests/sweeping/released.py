"""Sweeps of simulators, whose files of format 1 are in tests/data.

Each file was written by version 0.1.0 from `SWEEPS[name]`, and stopped after two of its three
problems.
"""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.planning.drift import drift, step
from tests.support import KEY

FAMILY = rr.Polynomial(1, homogeneous=True)
SCALES = [1.0, 2.0, 3.0]


def scaled_step(scale, *arguments):
    reward, following = step(*arguments)
    return scale * reward, following


def push(key, sim):
    value = rr.evaluate(key, sim, lambda h, state: jnp.array([1.0]) * (h == 0), episodes=2)
    return {"ok": jnp.isfinite(value.mean), "return": value.mean}


BASE = drift()
SIMULATORS = [replace(BASE, step=Partial(scaled_step, jnp.asarray(it))) for it in SCALES]
SWEEPS = {
    "plans": partial(rr.sweep, KEY, rr.plan, SIMULATORS, FAMILY, chunk=1),
    "returns": partial(rr.sweep, KEY, push, SIMULATORS, chunk=1),
}
