"""ViOL for reinforcement learning: learn the dynamics online, and ascend a policy on them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover.host_errors import raises_host_errors
from jaxrl_recover.inputs import as_count, as_key
from jaxrl_recover.numerics.arrays import all_finite, choose
from jaxrl_recover.planning.simulator import Simulator, check_simulator
from jaxrl_recover.status import Status, first_status
from jaxrl_recover.tracing import compiled, replace
from jaxrl_recover.viol.feedback import Transitions
from jaxrl_recover.viol.imagination import KnownReward, improve, set_stage, surprise, virtual_return
from jaxrl_recover.viol.learner import Learner, as_learner, diverged, leader
from jaxrl_recover.viol.policy import GaussianPolicy
from jaxrl_recover.viol.policy_run import PolicyRun
from jaxrl_recover.viol.region import check_region
from jaxrl_recover.viol.run import warn_unless_ok
from jaxrl_recover.viol.settings import as_function, check_share, float_type

_CONFIRMATIONS = 3


class _Progress(NamedTuple):
    run: PolicyRun
    belief: Any
    settled: jax.Array  # The last ascent found nothing that matters.


@raises_host_errors
def rl(
    key: jax.Array,
    sim: Simulator,
    learner: Learner,
    policy: GaussianPolicy,
    *,
    reward: KnownReward,
    episodes: int,
    samples: int = 32,
    tolerance: Any = 0.01,
    dtype: Any = None,
) -> PolicyRun:
    """Find a locally best policy from real episodes, by ViOL (Dong, Yang and Ma, 2021).

    After each episode the learner suffers sum_h |eta(theta, s_h, a_h) - s_{h+1}|^2, and the
    policy climbs its mean return under the learner's mixture.

    Args:
        key: A JAX random key.
        sim: The real problem. Its `step` runs only in the episodes and is never differentiated.
            States are pytrees of floats, and `features` is not used.
        learner: Its eta is (theta, state, action) -> next state.
        policy: The class of policies, and the first one.
        reward: (h, state, action, next_state) -> scalar, the known reward, in JAX.
        episodes: How many real episodes to run.
        samples: Virtual episodes in the estimate of a policy's return.
        tolerance: The relative prediction error and virtual gain that an `ok` run may have.
        dtype: None is the coarsest float type in `sim`, `learner` and `policy`.
    """
    check_simulator(sim)
    check_region("sim.actions", sim.actions)
    if sim.sequential:
        raise ValueError("sim must not be sequential: virtual episodes need its start states")
    if not isinstance(policy, GaussianPolicy):
        raise TypeError(f"policy must be a rr.viol.GaussianPolicy, got {policy!r:.200}")
    if policy.horizon not in (None, sim.horizon):
        raise ValueError(f"policy has horizon {policy.horizon}, but sim has {sim.horizon}")
    check_share("tolerance", tolerance)
    learner, reward = as_learner(learner), as_function("reward", reward)
    counts = as_count("episodes", episodes), as_count("samples", samples)
    dtype = float_type(dtype, sim, learner, policy)
    run = _learn(as_key(key), sim, learner, policy, reward, tolerance, *counts, dtype)
    warn_unless_ok(run, stacklevel=4)
    return run


@compiled("episodes", "samples", "dtype")
def _learn(
    key: jax.Array,
    sim: Simulator,
    learner: Learner,
    policy: GaussianPolicy,
    reward: KnownReward,
    tolerance: Any,
    episodes: int,
    samples: int,
    dtype: Any,
) -> PolicyRun:
    stage = set_stage(sim, reward, dtype)
    psi = policy.psi if policy.project is None else policy.project(policy.psi)
    policy = replace(policy, psi=jax.tree.map(lambda leaf: leaf.astype(dtype), psi))
    example_key, init_key, loop_key = jax.random.split(key, 3)

    def play(key: jax.Array, move: Any, policy: GaussianPolicy) -> tuple[jax.Array, Transitions]:
        reset_key, noise_key = jax.random.split(key)
        draws = jax.random.normal(noise_key, (sim.horizon, stage.actions.dim), dtype)
        return stage.play(move, policy, stage.reset(reset_key), draws)

    def run_episode(progress: _Progress) -> _Progress:
        run, belief, _ = progress
        keys = jax.random.split(jax.random.fold_in(loop_key, run.episodes), 5)
        rewards, seen = play(keys[0], Partial(_real_move, keys[1], sim), run.policy)
        error = surprise(stage, learner, belief, reward, run.policy, rewards, seen).astype(dtype)
        learned = learner.update(keys[2], belief, seen)
        objective = virtual_return(keys[3], stage, learner, learned, reward, samples, dtype)
        improved = improve(keys[4], objective, run.policy)
        first, before, after = map(objective, (policy, run.policy, improved))
        finite = all_finite((rewards, seen))
        status = first_status(
            (~finite, Status.NON_FINITE),
            (diverged(learner, learned) | ~all_finite((after, improved.psi)), Status.NOT_CONVERGED),
            otherwise=run.status,
        )
        belief, psi = choose(
            status == run.status, (learned, improved.psi), (belief, run.policy.psi)
        )
        logs = run.psis, run.returns, run.errors
        logged = jax.tree.map(
            lambda log, entry: log.at[run.episodes].set(entry), logs, (psi, rewards.sum(), error)
        )
        psis, returns, errors = choose(finite, logged, logs)
        done, steps = run.episodes + finite, run.steps + seen.live.sum(dtype=jnp.int32)
        run = PolicyRun(replace(policy, psi=psi), psis, returns, errors, done, steps, status)
        return _Progress(run, belief, after - before <= tolerance * jnp.abs(after - first))

    def goes_on(progress: _Progress) -> jax.Array:
        run = progress.run
        return (run.status == int(Status.BUDGET_SPENT)) & (run.episodes < episodes)

    _, example = play(example_key, lambda h, state, action: (0.0, state), policy)
    psis, unknown = jax.tree.map(
        lambda leaf: jnp.full((episodes, *jnp.shape(leaf)), jnp.nan, dtype), (policy.psi, 0)
    )
    zero = jnp.int32(0)
    blank = PolicyRun(policy, psis, unknown, unknown, zero, zero, jnp.int32(Status.BUDGET_SPENT))
    start = _Progress(blank, learner.init(init_key, example, episodes), jnp.bool_(False))
    run, belief, settled = jax.lax.while_loop(goes_on, run_episode, start)
    status = first_status(
        (~(run.errors[-_CONFIRMATIONS:] <= tolerance).all(), Status.MISFIT),
        (~settled | (episodes < _CONFIRMATIONS), Status.BUDGET_SPENT),
        otherwise=Status.EXACT,
    )
    status = jnp.where(run.status == int(Status.BUDGET_SPENT), status, run.status)
    weights, theta = leader(learner, belief)
    return replace(run, status=status, weights=weights, theta=theta)


def _real_move(key: jax.Array, sim: Simulator, h: jax.Array, state: Any, action: jax.Array) -> Any:
    return sim.step(jax.random.fold_in(key, h), h, state, action)
