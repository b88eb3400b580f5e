"""Stochastic policies: a mean that depends on parameters, and Gaussian noise around it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import pytree, static
from jaxrl_recover.inputs import as_count, as_dtype, check_finite, check_positive
from jaxrl_recover.planning.simulator import State
from jaxrl_recover.viol.region import Region, centre, check_region
from jaxrl_recover.viol.settings import as_function, as_parameters


@pytree
class GaussianPolicy:
    """a = mean(psi, h, state) + noise * N(0, I). Called as `policy(h, state)`, it gives the mean.

    ViOL projects each action on the simulator's set. A mean that is to be used alone, as in
    `rr.evaluate`, should stay in that set by itself.

    Attributes:
        mean: (psi, h, state) -> action, differentiable in psi and in the state.
        psi: Its parameters, a pytree of arrays.
        noise: The standard deviation of each entry of the action.
        project: psi -> the nearest allowed psi, or None if all are allowed.
        horizon: The one horizon that it is made for, or None.
    """

    mean: Callable[[Any, jax.Array, State], jax.Array]
    psi: Any
    noise: Any = 0.1
    project: Callable[[Any], Any] | None = None
    horizon: int | None = static(default=None)

    def __post_init__(self) -> None:
        check_positive("noise", self.noise)
        check_finite("noise", self.noise)
        vars(self).update(mean=as_function("mean", self.mean), psi=as_parameters("psi", self.psi))
        if self.project is not None:
            vars(self).update(project=as_function("project", self.project))

    def __call__(self, h: Any, state: State) -> jax.Array:
        return self.mean(self.psi, h, state)


def open_loop(
    horizon: int, means: Region, *, noise: Any = 0.1, dtype: Any = None
) -> GaussianPolicy:
    """The policy a_h = psi[h] + noise, with each psi[h] in `means` and at first its centre."""
    check_region("means", means)
    psi = jnp.tile(centre(means, as_dtype(dtype)), (as_count("horizon", horizon), 1))
    return GaussianPolicy(Partial(_row), psi, noise, Partial(_project_rows, means), len(psi))


def _row(psi: jax.Array, h: Any, state: State) -> jax.Array:
    return psi[h]


def _project_rows(means: Region, psi: jax.Array) -> jax.Array:
    return jax.vmap(means.project)(psi)
