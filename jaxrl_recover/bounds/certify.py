"""`certify`: how far from optimal a policy of the user's own is."""

import warnings
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrl_recover._jax import PyTree, raises_host_errors
from jaxrl_recover.actions import Finite
from jaxrl_recover.bounds.estimates import Episodic
from jaxrl_recover.bounds.relaxation import Relaxation
from jaxrl_recover.bounds.sequential_test import (
    Findings,
    Goal,
    as_epsilon,
    certificate_fields,
    measure_gap,
    warn_if_uncertified,
)
from jaxrl_recover.inputs import as_count, as_dtype, as_function, as_key
from jaxrl_recover.mdp.evaluate import deep_length, episode_length, play, whole_returns
from jaxrl_recover.mdp.simulator import (
    LEVEL,
    Policy,
    Signature,
    Simulator,
    State,
    as_policy,
    check_simulator,
    expect_shape,
    find_signature,
    result_of,
)
from jaxrl_recover.mdp.snapshot import snapshot, snapshot_rule
from jaxrl_recover.solving.concavity import check_concave
from jaxrl_recover.solving.diagnose import diagnose, replay
from jaxrl_recover.solving.policy import LearnedPolicy
from jaxrl_recover.solving.result import Certificate, SolveResult
from jaxrl_recover.solving.solve import check_solvable, solve
from jaxrl_recover.status import RecoveryWarning

_PLAIN_STEPS, _FEWEST_EPISODES = 2**21, 8


@raises_host_errors
def certify(
    key: jax.Array,
    sim: Simulator,
    policy: Policy,
    *,
    epsilon: float | None = None,
    values: SolveResult | Callable[[jax.Array, State], jax.Array] | None = None,
    budget: int | None = None,
) -> Certificate:
    """Measure any policy, and bound how much more the best one earns.

    Args:
        key: A JAX random key.
        sim: As for `solve`. A bound needs `Finite` actions, or `concave=True`.
        policy: (h, state) -> action.
        epsilon: Sample until the gap is at most this at 95% confidence, which is `CERTIFIED`.
        values: (h, state) -> about the optimal value, or a result of `solve`. The bound holds
            for any, and is tight for a good one. None learns them by `solve`. The bound of a
            concave problem needs none, and is tight for a good policy.
        budget: The most simulator steps, all told. `solve` takes up to half of them.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> idle = rr.certify(key, shop.simulator, lambda h, _: 0, values=result, budget=10**6)
        >>> bool(idle.gap.mean > 2)
        True

    References:
        Brown, Smith and Sun, "Information Relaxations and Duality in Stochastic Dynamic Programs"
        (2010).

        Brown and Smith, "Information Relaxations, Duality, and Convex Stochastic Dynamic Programs"
        (2014).
    """
    solve_key, replay_key, plain_key, gap_key = jax.random.split(as_key(key), 4)
    check_simulator(sim)
    check_solvable(sim, "certify")
    policy, epsilon = as_policy(policy), as_epsilon(epsilon)
    budget = sim.default_budget if budget is None else as_count("budget", budget)
    signature, length = find_signature(sim, as_dtype(None)), episode_length(sim)
    if budget is not None and budget < (least := 16 * _FEWEST_EPISODES * length):
        raise ValueError(f"budget must be at least {least:,} steps, got {budget:,}")
    sim, policy = snapshot(sim, as_dtype(None)), snapshot_rule("policy", policy, signature)
    value_function = None if values is None else _as_values(values, signature)
    facts, steps = replay(replay_key, sim, diagnose(sim, signature.dtype), _FEWEST_EPISODES)
    steps += check_concave(replay_key, sim, facts, budget)
    work = min(_PLAIN_STEPS, (budget or 2**30) // 8)
    if not (facts.noisy or facts.random_start):  # Equal episodes may as well be fewer and longer.
        length = max(length, min(deep_length(sim), work // _FEWEST_EPISODES))
    played = play(plain_key, sim, policy, max(work // length, _FEWEST_EPISODES), least=length)
    returns, taken = jax.device_get((whole_returns(played), played.steps))
    plain, steps = Episodic.of(returns, facts), steps + int(taken.sum(dtype=np.int64))
    goal = Goal(epsilon, budget, improvable=False)
    if not np.isfinite(plain.value.mean):
        raise ValueError("the policy's return is NaN or infinite: check its actions, and step")
    if (
        value_function is None and isinstance(sim.actions, Finite) and not sim.average
    ):  # Else no bound.
        with warnings.catch_warnings(action="ignore", category=RecoveryWarning):
            solved = solve(solve_key, sim, budget=budget and budget // 2)
        value_function, steps = _as_values(solved, signature), steps + solved.steps
    problem = Relaxation(sim, cast(Policy, value_function), Partial(_each, policy))
    found = measure_gap(gap_key, problem, facts, plain, goal, Findings(steps))
    result = Certificate(**certificate_fields(plain, found, signature.dtype))
    warn_if_uncertified(result, epsilon, found)
    return result


def _as_values(values: PyTree, signature: Signature) -> Callable[[jax.Array, State], jax.Array]:
    """Check the user's values, and return them as a function of a batch of states."""
    if isinstance(values, SolveResult) and isinstance(values.policy, LearnedPolicy):
        return Partial(type(values.policy).values, values.policy)
    values = snapshot_rule("values", as_function("values", values), signature)
    found = result_of("values", lambda *at: jnp.asarray(values(*at)), LEVEL, signature.state)
    expect_shape("values", "a number", found, ())
    return Partial(_each, values)


def _each(function: Policy, h: jax.Array, states: State) -> jax.Array:
    return jax.vmap(lambda state: jnp.asarray(function(h, state)))(states)
