"""Theorem 4.9: on one family of MDPs, a simulator needs O(d) labels and online play O(d^p)."""

from functools import partial

import jax
import numpy as np

import jaxrl_recover as rr
from scripts.reproduce import scaling
from scripts.reproduce.study import Study, run
from scripts.reproduce.verdicts import Bound


def _instance(seed: int, dim: int, degree: int) -> tuple[jax.Array, rr.envs.Problem]:
    problem_key, key = jax.random.split(jax.random.key(seed))
    return key, rr.envs.hard_mdp(problem_key, dim, degree)


def failures(dim: int, degree: int, count: int, seeds: range) -> list[bool]:
    """Whether each plan from a simulator is anything but optimal and `ok`."""
    found = []
    for key, problem in map(partial(_instance, dim=dim, degree=degree), seeds):
        sim = problem.simulator
        plan = rr.plan(key, sim, rr.Ridge(degree, degree), samples=count, labels="backup")
        value = rr.evaluate(key, sim, plan.policy, episodes=1).mean
        found.append(not plan.ok or value < problem.optimal_return - 1e-9)
    return found


def episodes(dim: int, degree: int, seeds: range) -> list[jax.Array]:
    instances = map(partial(_instance, dim=dim, degree=degree), seeds)
    return [rr.baselines.arm_elimination(key, it.simulator).episodes for key, it in instances]


def separation(study: Study) -> None:
    sizes = study.size({2: (4, 16, 64), 3: (6, 12, 24)}, {2: (4, 8)})
    panels = study.panels("The hard MDPs of Theorem 4.9", len(sizes))
    for axes, (degree, dims) in zip(panels, sizes.items(), strict=True):
        axes.set(title=f"p = {degree}", xlabel="d", ylabel="Labels a level, or episodes")

        def labels(dim: int, degree: int = degree) -> scaling.Estimate:
            def failing(count: int) -> float:
                return np.mean(study.measure(failures, dim, degree, count, study.seeds(5)))

            size = rr.Ridge(degree, degree).dimension(dim)
            return scaling.search(failing, 0.5, study.size(1.8, 1.3) * size, 1.4, 10 * size)

        played = [study.measure(episodes, dim, degree, study.seeds(20)) for dim in dims]
        simulated = scaling.show_power_law(study, axes, dims, [*map(labels, dims)], "Simulator")
        online = scaling.show_power_law(
            study, axes, dims, [*map(scaling.quartiles, played)], "Online"
        )
        study.judge_exponent(f"p = {degree}, `plan`", simulated, Bound(1))
        study.judge_exponent(f"p = {degree}, online", online, Bound(degree, upper=False))


if __name__ == "__main__":
    run(separation)
