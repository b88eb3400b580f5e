"""One large plan: whether it is optimal, and where its time goes."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import tyro

import jaxrl_recover as rr
from jaxrl_recover._jax import compiled
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.planning.labels import Record, act_greedily, features_of
from jaxrl_recover.planning.policy import GreedyPolicy
from scripts.bench import common

PARTS = ("Rollouts", "Argmax", "Recovery")


def main(dim: int = 512, width: int = 4, horizon: int = 20, trials: int = 3) -> None:
    """Plan on `budget_mdp` in float32, with the default number of labels. Seconds are warm.

    One compiled program holds a level's rollouts and argmaxes, so the parts are timed in a replay
    under the finished policy, on fresh queries. Their sum need not be the whole plan's time.
    """
    common.print_setting()
    sizes = "d", "k", "H", "Labels a level"
    verdicts = "`ok`", "Return error", "Myopic return error"
    common.print_header(*sizes, *verdicts, "Plan, seconds", *PARTS, "Replayed levels `ok`")
    for trial in range(trials):
        problem_key, plan_key, test_key = jax.random.split(
            jax.random.key(common.FIRST_SEED + trial), 3
        )
        problem = rr.envs.budget_mdp(problem_key, dim, width, horizon, dtype="float32")
        arguments = plan_key, problem.simulator, problem.family
        if trial == 0:
            plan, cold = common.timed(rr.plan, *arguments)
            replay(test_key, plan, problem.family, range(horizon)[-2:])
        plan, seconds = common.timed(rr.plan, *arguments)
        value = rr.evaluate(test_key, problem.simulator, plan.policy, episodes=1).mean
        errors = (abs(it / problem.optimal_return - 1) for it in (value, problem.myopic_return))
        spent, oks = replay(test_key, plan, problem.family, range(horizon))
        common.print_row(
            dim,
            width,
            horizon,
            f"{plan.queries // horizon:,}",
            bool(plan.ok),
            *(f"{error:.0e}" for error in errors),
            f"{seconds:.2f}",
            *(f"{spent[part]:.2f} ({spent[part] / spent.total():.0%})" for part in PARTS),
            common.share(oks),
        )
        if trial == trials - 1:
            print(f"\nThe first plan took {cold:.1f} s with its compilation.")


def replay(key: jax.Array, plan: rr.Plan, family: rr.Family, levels: range) -> tuple[Counter, list]:
    """The seconds in each part, and whether each level's new fit is `ok`."""
    policy, spent, oks = plan.policy, Counter(), []

    def timed(part: str, function: Callable, *arguments: Any) -> Any:
        result, seconds = common.timed(function, *arguments)
        spent[part] += seconds
        return result

    for h in levels:
        query_key, step_key, fit_key = jax.random.split(jax.random.fold_in(key, h), 3)
        count = int(plan.level_queries[h])
        x, episodes, actions = timed("Rollouts", query, query_key, policy, h, count)
        for level in range(h, policy.sim.horizon):
            if level > h:
                actions = timed("Argmax", argmax, policy, level, episodes)
            episodes = timed("Rollouts", step, step_key, policy, level, episodes, actions)
        oks.append(timed("Recovery", rr.recover, fit_key, family, x, episodes.returns).ok)
    return spent, oks


@compiled("count")
def query(key: jax.Array, policy: GreedyPolicy, h: int, count: int) -> tuple:
    sim, wanted = policy.sim, jax.random.normal(key, (count, policy.sim.dim), policy.dtype)
    states, actions = jax.vmap(sim.locate, (None, 0))(h, wanted)
    episodes = begin(sim, find_signature(sim, policy.dtype), h, states, count)
    return features_of(policy, h, states, actions), episodes, actions


@compiled()
def argmax(policy: GreedyPolicy, h: int, episodes: Episodes) -> jax.Array:
    record = Record(*jnp.ones((len(Record._fields), policy.sim.horizon), bool))
    return act_greedily(policy, h, episodes, record)[0]


@compiled()
def step(
    key: jax.Array, policy: GreedyPolicy, h: int, episodes: Episodes, actions: jax.Array
) -> Episodes:
    return advance(key, policy.sim, find_signature(policy.sim, policy.dtype), h, episodes, actions)


if __name__ == "__main__":
    tyro.cli(main)
