"""Theorem 4.9: on one family of MDPs, a simulator needs O(d) labels and online play O(d^p)."""

import dataclasses
from functools import partial

import jax
import numpy as np

import jaxrl_recover as rr
from scripts.reproduce import scaling
from scripts.reproduce.study import Sizes, Study, command
from scripts.reproduce.verdicts import Bound


@dataclasses.dataclass(frozen=True)
class SeparationSizes(Sizes):
    """The hard MDPs, of degrees 2 and 3.

    Attributes:
        online_seeds: The number of trials of online play.
        dims_2: Each d at degree 2.
        dims_3: Each d at degree 3.
        ratio: Of one number of labels to the next, in the search for the fewest.
    """

    seeds: int = 5
    online_seeds: int = 20
    dims_2: tuple[int, ...] = (4, 16, 64)
    dims_3: tuple[int, ...] = (6, 12, 24)
    ratio: float = 1.4


QUICK = SeparationSizes(seeds=1, online_seeds=2, dims_2=(4,), dims_3=(), ratio=4)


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


def separation(study: Study, sizes: SeparationSizes) -> None:
    degrees = {degree: dims for degree, dims in ((2, sizes.dims_2), (3, sizes.dims_3)) if dims}
    panels = study.panels("The hard MDPs of Theorem 4.9", len(degrees))
    for axes, (degree, dims) in zip(panels, degrees.items(), strict=True):
        axes.set(title=f"p = {degree}", xlabel="d", ylabel="Labels a level, or episodes")

        def labels(dim: int, degree: int = degree) -> scaling.Estimate:
            def failing(count: int) -> float:
                return np.mean(study.measure(failures, dim, degree, count, study.seeds()))

            size = rr.Ridge(degree, degree).dimension(dim)
            return scaling.search(failing, 0.5, 1.8 * size, sizes.ratio, 10 * size)

        seeds = study.seeds(sizes.online_seeds)
        played = [study.measure(episodes, dim, degree, seeds) for dim in dims]
        simulated = scaling.show_power_law(study, axes, dims, [*map(labels, dims)], "Simulator")
        online = scaling.show_power_law(
            study, axes, dims, [*map(scaling.quartiles, played)], "Online"
        )
        study.judge_exponent(f"p = {degree}, `plan`", simulated, Bound(1))
        study.judge_exponent(f"p = {degree}, online", online, Bound(degree, upper=False))


main = command(separation, QUICK)

if __name__ == "__main__":
    main()
