"""The optimal and myopic returns of the stochastic MDPs, at their default sizes."""

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common


def main(trials: int = 200) -> None:
    """Medians over instances. No planner is involved."""
    jax.config.update("jax_enable_x64", True)
    common.print_header("Builder", "Optimal", "Middle 80% of optimal", "Myopic")
    seeds = range(common.FIRST_SEED, common.FIRST_SEED + trials)
    for build in (rr.envs.policy_complete_mdp, rr.envs.bellman_complete_mdp, rr.envs.gap_mdp):
        problems = [build(jax.random.key(seed)) for seed in seeds]
        low, median, high = np.quantile([it.optimal_return for it in problems], [0.1, 0.5, 0.9])
        myopic = np.median([it.myopic_return for it in problems])
        cells = f"{median:.2f}", f"{low:.2f} to {high:.2f}", f"{myopic:.2f}"
        common.print_row(f"`{build.__name__}`", *cells)


if __name__ == "__main__":
    tyro.cli(main)
