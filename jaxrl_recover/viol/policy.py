"""Policies for `rl`: a mean with parameters, Gaussian noise around it, and ascent in them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

from jaxrl_recover._jax import PyTree, pytree, replace, static
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.inputs import (
    FloatType,
    Scalar,
    as_count,
    as_dtype,
    as_function,
    check_positive,
    column_names,
)
from jaxrl_recover.mdp.answers import answer
from jaxrl_recover.mdp.faults import Faults, is_broken, is_past
from jaxrl_recover.mdp.layout import Layout
from jaxrl_recover.mdp.reading import read
from jaxrl_recover.mdp.simulator import State, as_level, conform
from jaxrl_recover.numerics.arrays import rms
from jaxrl_recover.numerics.maximize import climb_from
from jaxrl_recover.viol.learners import as_parameters
from jaxrl_recover.viol.region import Region, as_region, centre


@pytree
class GaussianPolicy:
    """a = mean(psi, h, state) + noise * N(0, I). Called as `policy(h, state)`, it gives the mean.

    ViOL projects each action on the simulator's set. A mean that is to be used alone, as in
    `rr.evaluate`, should stay in that set by itself. A NaN state or a level outside the horizon
    raises `ValueError`, or if traced gives NaN.

    Attributes:
        mean: (psi, h, state) -> action, differentiable in psi and in the state.
        psi: Its parameters, a pytree of arrays.
        noise: The standard deviation of each entry of the action.
        project: psi -> the nearest allowed psi, or None if all are allowed.
        horizon: The one horizon that it is made for, or None.
        layout: The shapes and names of a state, which `rl` sets. The policy then takes a batch too.

    Examples:
        >>> policy = rr.viol.GaussianPolicy(lambda gain, h, state: -gain * state, jnp.array(0.5))
        >>> policy(0, jnp.array([2.0])).tolist()
        [-1.0]
    """

    mean: Callable[[PyTree, ArrayLike, State], jax.Array]
    psi: PyTree
    noise: Scalar = 0.1
    project: Callable[[PyTree], PyTree] | None = None
    horizon: int | None = static(default=None)
    _: dataclasses.KW_ONLY
    layout: Layout | None = static(default=None, repr=False)

    def __post_init__(self) -> None:
        check_positive("noise", self.noise, finite=True)
        vars(self).update(mean=as_function("mean", self.mean), psi=as_parameters("psi", self.psi))
        if self.project is not None:
            vars(self).update(project=as_function("project", self.project))

    def __call__(self, h: ArrayLike, state: State) -> Shaped[Array, "..."]:
        if self.layout is not None:
            level = h if self.horizon is None else as_level(h, self.horizon)
            return answer(_act, self, level, read(self.layout, state))
        if column_names(state) is not None:
            raise TypeError("only a policy that rl returns knows a state's columns. Use jax.vmap.")
        return checked_action(Partial(self.mean, self.psi), self.horizon, h, state)


def _act(policy: GaussianPolicy, h: ArrayLike, state: State) -> tuple[jax.Array, Faults]:
    assert policy.layout is not None
    state = conform("state", state, policy.layout.like)
    faults = Faults(is_past(jnp.asarray(h), policy.horizon), is_broken(state))
    return faults.mark(jnp.asarray(policy.mean(policy.psi, h, state))), faults


def open_loop(
    horizon: int, means: Region, *, noise: Scalar = 0.1, dtype: FloatType = None
) -> GaussianPolicy:
    """Return the policy a_h = psi[h] + noise. Each psi[h] starts at the centre of `means`.

    Examples:
        >>> rr.viol.open_loop(horizon=5, means=rr.Ball(4)).psi.shape
        (5, 4)
    """
    means = as_region("means", means)
    psi = jnp.tile(centre(means, as_dtype(dtype)), (as_count("horizon", horizon), 1))
    return GaussianPolicy(
        Partial(row_of_level), psi, noise, Partial(_project_rows, means), len(psi)
    )


def row_of_level(
    actions: Shaped[Array, "H ..."], h: ArrayLike, state: State
) -> Shaped[Array, "..."]:
    """Return `actions[h]` whatever the state, as an open-loop policy does."""
    return actions[h]


def checked_action(
    rule: Callable[..., jax.Array],
    horizon: int | None,
    h: ArrayLike,
    state: State,
    actions: ActionSet | None = None,
) -> jax.Array:
    """Return `rule(h, state)`, unless the level or the state has no answer."""
    h = h if horizon is None else as_level(h, horizon)
    faults = Faults(is_past(jnp.asarray(h), horizon), is_broken(state))
    faults.check(h, state)
    return faults.mark(jnp.asarray(rule(h, state)), actions)


def improve(
    key: jax.Array,
    objective: Callable[[GaussianPolicy], jax.Array],
    policy: GaussianPolicy,
    starts: int,
) -> GaussianPolicy:
    """Return the best policy from gradient ascents that start at `policy` and near it."""
    here, unravel = ravel_pytree(policy.psi)

    def project(flat: jax.Array) -> jax.Array:
        if policy.project is None:
            return flat
        return ravel_pytree(policy.project(unravel(flat)))[0].astype(flat.dtype)

    def value(flat: jax.Array) -> jax.Array:
        return objective(replace(policy, psi=unravel(flat)))

    # The perturbations lead off a saddle, and set the length of the first step.
    size = 0.1 * jnp.maximum(rms(here), len(here) ** -0.5)
    perturbations = size * jax.random.normal(key, (starts - 1, len(here)), here.dtype)
    points = jnp.vstack([here, jax.vmap(project)(here + perturbations)])
    return replace(policy, psi=unravel(climb_from(points, value, project)[0]))


def _project_rows(means: Region, psi: Float[Array, "H m"]) -> Float[Array, "H m"]:
    return jax.vmap(means.project)(psi)
