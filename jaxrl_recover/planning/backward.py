"""`plan`: the backward loop of Algorithm 1, for any family."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jaxrl_recover.inputs import as_count, as_dtype, as_key, check_choice
from jaxrl_recover.numerics.arrays import cast_floats, take, zeros_like_result
from jaxrl_recover.planning.claims import find_violations, raise_violation
from jaxrl_recover.planning.episodes import begin_at_reset
from jaxrl_recover.planning.labels import ArgmaxRecord, act_greedily, label_by_rollout
from jaxrl_recover.planning.policy import Families, GreedyPolicy, typed
from jaxrl_recover.planning.result import Plan, describe_failure
from jaxrl_recover.planning.signature import find_signature
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.recovery.attempts import Options, fit_and_judge
from jaxrl_recover.recovery.family import Family, check_family
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.judge import default_tolerance
from jaxrl_recover.recovery.samples import METHODS
from jaxrl_recover.status import RecoveryWarning, Status, first_status, is_ok
from jaxrl_recover.tracing import compiled, is_traced

_START_STATES = 16


class _Settings(NamedTuple):
    families: Families  # The distinct ones.
    schedule: tuple[int, ...]  # Each level's index into them.
    samples: tuple[int, ...]  # For each family.
    method: str
    dtype: Any


class _Progress(NamedTuple):
    fits: tuple[Fit, ...]  # For each family, a stack of H.
    record: ArgmaxRecord
    steps: jax.Array


def plan(
    key: jax.Array,
    sim: Simulator,
    family: Family | Sequence[Family],
    *,
    samples: int | None = None,
    labels: str = "rollout",
    design: str = "random",
    method: str = "auto",
    dtype: Any = None,
    progress: bool = False,
) -> Plan:
    """Recover Q level by level, from the last to the first, and return the greedy policy.

    It runs under `jit` and `vmap`, where failure shows only in `plan.status`. Called eagerly,
    it raises `ValueError` if the simulator contradicts its description, and gives a
    `RecoveryWarning` when the plan is not `ok`.

    Args:
        key: A JAX random key.
        sim: It needs `locate` or `probe`.
        family: Holds each level's Q-function. A list gives one family a level.
        samples: Labels a level. None asks the family for a number that works.
        labels: "rollout" labels a query with the return of the levels already planned.
        design: "random" queries Gaussian features, or the simulator's `probe`.
        method: Passed on to `recover`.
        dtype: float32 or float64. None is JAX's default.
        progress: Show a progress bar over the levels, when called eagerly.
    """
    claim_key, level_key, policy_key, start_key = jax.random.split(as_key(key), 4)
    check_choice("labels", labels, ("rollout",))
    check_choice("design", design, ("random",))
    check_choice("method", method, METHODS)
    if dtype is not None and isinstance(sim, Simulator):
        dtype = as_dtype(dtype)
        sim = cast_floats(sim, dtype)
    dtype = find_signature(sim, dtype or as_dtype(None)).dtype
    settings = _settings(sim, family, samples, method, dtype)

    violations = find_violations(claim_key, sim, dtype)
    eager = not is_traced((violations, level_key))
    if eager:
        raise_violation(violations, sim)

    def plan_level(done: Any, state: _Progress) -> _Progress:
        h = jnp.asarray(sim.horizon - 1 - done, jnp.int32)
        return _plan_level(level_key, policy_key, sim, h, state, settings)

    state = _nothing_planned(level_key, settings, sim.dim, sim.stochastic)
    if eager:
        for done in tqdm(range(sim.horizon), "Planning", unit="level", disable=not progress):
            state = jax.block_until_ready(plan_level(done, state))
    else:
        state = jax.lax.fori_loop(0, sim.horizon, plan_level, state)

    result = _assemble(start_key, policy_key, sim, state, violations.by_level, settings)
    if eager and not np.all(is_ok(result.status) | (result.status == int(Status.UNREFINED))):
        warnings.warn(describe_failure(result), RecoveryWarning, stacklevel=2)
    return result


def _settings(
    sim: Simulator, family: Any, samples: int | None, method: str, dtype: Any
) -> _Settings:
    listed = isinstance(family, list | tuple) and not hasattr(family, "dimension")
    by_level = list(family) if listed else [family] * sim.horizon
    if len(by_level) != sim.horizon:
        raise ValueError(f"family must list one entry a level, {sim.horizon}, got {len(by_level)}")
    for entry in by_level:
        check_family(entry)
    distinct = list(dict.fromkeys(map(typed, by_level)))
    families = Families(entry for _, entry in distinct)
    schedule = tuple(distinct.index(typed(entry)) for entry in by_level)
    counts = tuple(
        _default_samples(entry, sim.dim, method)
        if samples is None
        else as_count("samples", samples)
        for entry in families
    )
    return _Settings(families, schedule, counts, method, dtype)


def _default_samples(family: Family, dim: int, method: str) -> int:
    if not hasattr(family, "default_samples"):
        return 6 * family.dimension(dim) + 200
    return family.default_samples(dim, **({} if method == "auto" else {"method": method}))


def _recover(
    key: jax.Array, settings: _Settings, index: int, x: jax.Array, y: jax.Array, noisy: bool
) -> Fit:
    tolerance = jnp.asarray(default_tolerance(y.dtype), y.dtype)
    return fit_and_judge(
        key, settings.families[index], x, y, tolerance, Options(settings.method, noisy)
    )


def _policy(key: jax.Array, sim: Simulator, state: _Progress, settings: _Settings) -> GreedyPolicy:
    models = tuple(stack.model for stack in state.fits)
    key = jax.random.bits(key, (2,), jnp.uint32)
    return GreedyPolicy(sim, models, key, settings.families, settings.schedule, settings.dtype)


@compiled("settings", "dim", "noisy")
def _nothing_planned(key: jax.Array, settings: _Settings, dim: int, noisy: bool) -> _Progress:
    horizon = len(settings.schedule)

    def empty_stack(index: int) -> Fit:
        x = jnp.zeros((settings.samples[index], dim), settings.dtype)
        fit = zeros_like_result(lambda x: _recover(key, settings, index, x, x[:, 0], noisy), x)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (horizon, *leaf.shape)), fit)

    fits = tuple(map(empty_stack, range(len(settings.families))))
    record = ArgmaxRecord(jnp.ones(horizon, bool), jnp.ones(horizon, bool))
    return _Progress(fits, record, jnp.zeros(horizon, jnp.int32))


@compiled("settings")
def _plan_level(
    key: jax.Array,
    policy_key: jax.Array,
    sim: Simulator,
    h: jax.Array,
    state: _Progress,
    settings: _Settings,
) -> _Progress:
    """Label level h under the later levels' policy, and recover its Q. One program serves all h."""
    label_key, fit_key = jax.random.split(jax.random.fold_in(key, h))
    signature = find_signature(sim, settings.dtype)
    policy = _policy(policy_key, sim, state, settings)

    def under(index: int) -> _Progress:
        degree = getattr(settings.families[index], "homogeneity", None)
        count = settings.samples[index]
        data = label_by_rollout(label_key, policy, signature, h, count, degree, state.record)
        fit = _recover(fit_key, settings, index, data.x, data.y, sim.stochastic)
        fits = list(state.fits)
        fits[index] = jax.tree.map(lambda stack, leaf: stack.at[h].set(leaf), fits[index], fit)
        return _Progress(tuple(fits), data.record, state.steps.at[h].set(data.steps))

    return policy.for_level(h, under)


def _assemble(
    key: jax.Array,
    policy_key: jax.Array,
    sim: Simulator,
    state: _Progress,
    contradicted: jax.Array,
    settings: _Settings,
) -> Plan:
    policy = _policy(policy_key, sim, state, settings)
    record = _record_first_level(key, policy, state.record)
    fits = tuple(take(state.fits[index], h) for h, index in enumerate(settings.schedule))
    by_family = jnp.stack([stack.status for stack in state.fits])
    fitted = by_family[np.array(settings.schedule), np.arange(sim.horizon)]
    status = first_status(
        (contradicted, Status.BAD_SIMULATOR),
        (~record.bounded & (fitted != int(Status.NON_FINITE)), Status.UNBOUNDED),
        otherwise=fitted,
    )
    return Plan(policy, fits, status, record.exact, state.steps)


@compiled()
def _record_first_level(key: jax.Array, policy: GreedyPolicy, record: ArgmaxRecord) -> ArgmaxRecord:
    """No rollout acts at level 0, so its argmax is tried at the start states."""
    signature = find_signature(policy.sim, policy.dtype)
    episodes = begin_at_reset(key, policy.sim, signature, _START_STATES)
    return act_greedily(policy, jnp.int32(0), episodes, record)[1]
