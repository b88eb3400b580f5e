"""How close a plan's return and Q-functions come to the known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common


def main(trials: int = 10, horizon: int = 10) -> None:
    """Plan on both deterministic MDPs in float64, with the default number of labels."""
    jax.config.update("jax_enable_x64", True)
    common.print_setting()
    common.print_header(
        "MDP", "d", "k", "Labels a level", "`ok`", "Worst return error", "Worst Q error"
    )
    for build in (rr.envs.budget_mdp, rr.envs.tanh_mdp):
        for dim, width in ((8, 3), (128, 3)):
            rows = []
            for seed in range(common.FIRST_SEED, common.FIRST_SEED + trials):
                problem_key, plan_key, test_key = jax.random.split(jax.random.key(seed), 3)
                problem = build(problem_key, dim, width, horizon)
                plan = rr.plan(plan_key, problem.simulator, problem.family)
                value = rr.evaluate(test_key, problem.simulator, plan.policy, episodes=1).mean
                gap = abs(value / problem.optimal_return - 1)
                rows.append((plan.ok, gap, worst_q_error(test_key, problem, plan)))
            ok, gaps, errors = np.transpose(rows)
            common.print_row(
                f"`{build.__name__}`",
                dim,
                width,
                plan.queries // horizon,
                common.share(ok),
                f"{gaps.max():.0e}",
                f"{errors.max():.0e}",
            )


@jax.jit
def worst_q_error(key: jax.Array, problem: rr.envs.Problem, plan: rr.Plan) -> jax.Array:
    """The worst level's relative RMS error, on 1,000 Gaussian features drawn in to the radius."""
    sim = problem.simulator
    x = jax.random.normal(key, (1000, sim.dim))
    x /= jnp.maximum(1, jnp.linalg.norm(x, axis=1, keepdims=True) / sim.radius)

    def on_level(h: jax.Array) -> jax.Array:
        pairs = jax.vmap(sim.locate, (None, 0))(h, x)
        found, truth = (jax.vmap(q, (None, 0, 0))(h, *pairs) for q in (plan.q, problem.q))
        return jnp.linalg.norm(found - truth) / jnp.linalg.norm(truth)

    return jax.lax.map(on_level, jnp.arange(sim.horizon)).max()


if __name__ == "__main__":
    tyro.cli(main)
