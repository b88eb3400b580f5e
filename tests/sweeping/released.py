"""Sweeps whose files of format 1 are in tests/data.

Each file was written by version 0.1.0 from `SWEEPS[name]`, and stopped after two of its three
problems.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.planning.drift import drift, scaled_step
from tests.support import KEY

FAMILY = rr.Polynomial(1, homogeneous=True)
SCALES = [1.0, 2.0, 3.0]


def push(key, sim):
    value = rr.evaluate(key, sim, lambda h, state: jnp.array([1.0]) * (h == 0), episodes=2)
    return {"ok": jnp.isfinite(value.mean), "return": value.mean}


def gamble(key, sim):
    value = rr.evaluate(key, sim, lambda h, state: 0, episodes=3)
    return {"ok": jnp.isfinite(value.mean), "return": value.mean}


def sweep_gambles(**options):
    sim = rr.envs.from_numpy(
        horizon=2,
        actions=rr.Finite([0]),
        features=lambda h, states, actions: states[:, None],
        step=lambda rng, h, states, actions: (rng.normal(size=len(states)), states),
        reset=lambda rng, count: np.zeros(count),
        stochastic=True,
    )
    return rr.sweep(jax.random.split(KEY, 3), partial(gamble, sim=sim), chunk=2, **options)


def bandit(key, theta):
    learner = rr.viol.SparseLinear(3, 2)
    return rr.viol.bandit(key, Partial(jnp.dot, theta), learner, rr.Ball(3), rounds=20)


def climb_hill(key):
    hill = rr.envs.hill_mdp(KEY, 4)
    return rr.viol.rl(
        key, hill.simulator, hill.learner, hill.policy, reward=hill.reward, episodes=4
    )


# Every argument is exact in binary: a sweep knows them by their bits.
X, NOISE = np.split(np.round(64 * np.random.RandomState(0).normal(size=(200, 4))) / 64, [3], 1)
ROWS = np.array([[1, 0.5, 0], [0, -1, 0.5]])
TENSORS = np.multiply.outer(SCALES, np.einsum("ri,rj,rk->ijk", ROWS, ROWS, ROWS))
NOISY = np.outer(SCALES, np.maximum(X @ ROWS.T, 0).sum(axis=1) + NOISE[:, 0] / 16)
BASE = drift()
SIMULATORS = [replace(BASE, step=Partial(scaled_step, jnp.asarray(it))) for it in SCALES]
SWEEPS = {
    "plans": partial(rr.sweep, KEY, rr.plan, SIMULATORS, FAMILY, chunk=1),
    "returns": partial(rr.sweep, KEY, push, SIMULATORS, chunk=1),
    "tensors": partial(rr.sweep, KEY, partial(rr.decompose, rank=2), TENSORS, chunk=1),
    "noisy": partial(
        rr.sweep, KEY, partial(rr.recover, noisy=True), rr.TwoLayer(2), [X] * 3, NOISY, chunk=1
    ),
    "bandits": partial(rr.sweep, KEY, bandit, np.outer(SCALES, ROWS[0]), chunk=1),
    "host": sweep_gambles,
    "policies": partial(rr.sweep, jax.random.split(KEY, 3), climb_hill, chunk=1),
}
