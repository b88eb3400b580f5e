"""ViOL on the RL problem, beside the same planner given the true dynamics."""

import warnings
from typing import Any

import jax
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common
from scripts.bench.viol import CLOSE, count

CASES = (("1,000 models", 50), ("1,000 models", 1000), ("Neural", 4), ("Neural", 16))


def main(
    trials: int = 20, first_seed: int = common.FIRST_SEED, episodes: int = 15, float64: bool = False
) -> None:
    jax.config.update("jax_enable_x64", float64)
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting()
    titles = "Episodes", "Worst", "First return", "Last", "True model", "Gap closed", "Least"
    common.print_header("Learner", "d", *titles, "`ok`")
    for name, dim in CASES:
        seeds = range(first_seed, first_seed + trials)
        rows = [trial(seed, dim, name == "Neural", episodes) for seed in seeds]
        needed, first, last, best, ok = np.transpose(rows)
        closed = (last - first) / (best - first)
        cells = count(np.median(needed)), count(needed.max())
        returns = [f"{np.median(values):.3f}" for values in (first, last, best)]
        shares = f"{np.median(closed):.1%}", f"{closed.min():.1%}", common.share(ok)
        common.print_row(name, f"{dim:,}", *cells, *returns, *shares)


def trial(seed: int, dim: int, neural: bool, episodes: int) -> tuple[Any, ...]:
    """Episodes to come close, the first, last and best expected returns, and the verdict."""
    key, problem_key = jax.random.split(jax.random.key(seed))
    problem = rr.envs.hill_mdp(problem_key, dim)
    sim, policy = problem.simulator, problem.policy
    learner = rr.viol.neural_dynamics(sim) if neural else problem.learner
    run = rr.viol.rl(key, sim, learner, policy, reward=problem.reward, episodes=episodes)
    informed = rr.viol.rl(key, sim, problem.true_learner, policy, reward=problem.reward, episodes=3)
    values, best = jax.vmap(problem.value)(run.psis), problem.value(informed.policy.psi)
    close = np.flatnonzero(values >= best - CLOSE)
    needed = close[0] + 1 if len(close) else np.inf
    return needed, problem.value(policy.psi), values[-1], best, run.ok


if __name__ == "__main__":
    tyro.cli(main)
