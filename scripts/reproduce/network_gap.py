"""Table 1, column 4: with an optimality gap rho, d / rho^2 labels give the optimal policy."""

from functools import partial

import numpy as np

import jaxrl_recover as rr
from scripts.bench.stochastic import largest_q_error
from scripts.reproduce import network_columns, plans, scaling
from scripts.reproduce.study import Study, run


def largest_errors(labels: str, family: rr.Family, gap: float, count: int, seeds: range) -> list:
    """The largest Q error at any decision state."""
    setting = plans.Setting("gap_mdp", labels, (("gap", gap),))
    solved = (setting.solve(seed, network_columns.FIRST_DIM, family, count) for seed in seeds)
    return [largest_q_error(problem, plan) for problem, plan in solved]


def labels_needed(study: Study, labels: str, family: rr.Family, gap: float) -> scaling.Estimate:
    def error_at(count: int) -> float:
        return np.median(study.measure(largest_errors, labels, family, gap, count, study.seeds(5)))

    # One ladder for every gap, whose runs then share their compiled programs.
    guess = 960 / gap**2
    return scaling.search(error_at, gap / 4, guess, 4, min(16 * guess, 61_440))


def network_gap(study: Study) -> None:
    panels = study.panels("Networks, stochastic with a gap (Algorithm 6)", study.size(2, 1))
    setting = plans.Setting("gap_mdp")
    methods = network_columns.methods(study, setting, labels=40, cheap_argmax=True)
    if not study.quick:
        network_columns.judge_dimension(study, panels[0], setting, methods)

    by_gap = panels[-1]
    by_gap.set(title=f"gap_mdp: d = {network_columns.FIRST_DIM}, largest Q error rho / 4")
    by_gap.set(xlabel="1 / rho", ylabel="Labels a level")
    gaps, laws = study.size((2.0, 1.0, 0.5, 0.25), (2.0, 1.0)), []
    inverses = [1 / gap for gap in gaps]
    for method in network_columns.at_high_precision(study, setting, methods, 3840):
        needed = partial(labels_needed, study, method.within(setting).labels, method.family)
        found = scaling.while_in_reach(needed, gaps)
        laws.append(
            scaling.show_power_law(study, by_gap, inverses, found, method.name, color=method.color)
        )
    network_columns.judge_square(study, "`TwoLayer` there, in 1/rho", laws[0])


if __name__ == "__main__":
    run(network_gap)
