"""Small simulators, and the pieces that the parts of `Backward` are given."""

import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.model import BatchedSimulator
from jaxrl_recover.solving.backward.noise import NoiseSource

FLOAT = np.dtype(float)


def rng(seed=0):
    return np.random.default_rng(seed)


def simulator(step, reset=lambda key: jnp.zeros(()), actions=(-1.0, 0.0, 1.0), horizon=8, **more):
    return rr.Simulator(horizon=horizon, actions=rr.Finite(actions), step=step, reset=reset, **more)


def model_of(sim, batch=64, weighted=True):
    signature = find_signature(sim, FLOAT)
    noise = NoiseSource(rng(), sim, signature, weighted)
    return BatchedSimulator(sim, signature, make_choices(sim.actions, FLOAT), noise, batch)
