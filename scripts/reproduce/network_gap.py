"""Table 1, column 4: with an optimality gap rho, d / rho^2 labels give the optimal policy."""

import numpy as np

import jaxrl_recover as rr
from scripts.bench.stochastic import largest_q_error
from scripts.reproduce import network_columns, plans, scaling
from scripts.reproduce.study import Study, run

GAPS = (2.0, 1.0, 0.5, 0.25)


def errors_over_gap(labels: str, family: rr.Family, count: int, seeds: range) -> list:
    """The largest Q error at any decision state, over the gap, (gaps, seeds)."""

    def error(gap: float, seed: int) -> float:
        setting = plans.Setting("gap_mdp", labels, (("gap", gap),))
        return largest_q_error(*setting.solve(seed, network_columns.FIRST_DIM, family, count)) / gap

    return [[error(gap, seed) for seed in seeds] for gap in GAPS]


def network_gap(study: Study) -> None:
    by_dimension, by_gap = study.panels("Networks, stochastic with a gap (Algorithm 6)", 2)
    setting = plans.Setting("gap_mdp")
    methods = network_columns.methods(study, setting, labels=40, cheap_argmax=True)
    network_columns.judge_dimension(study, by_dimension, setting, methods)

    by_gap.set(title=f"gap_mdp: d = {network_columns.FIRST_DIM}, largest Q error rho / 4")
    by_gap.set(xlabel="1 / rho", ylabel="Labels a level")
    counts, laws = study.size((60, 240, 960, 3840, 15_360, 61_440), (240, 3840)), []
    for method in network_columns.at_high_precision(study, setting, methods, 3840):
        arguments = method.within(setting).labels, method.family
        errors = [study.measure(errors_over_gap, *arguments, it, study.seeds(5)) for it in counts]
        curves = np.median(errors, axis=2).T
        found = [scaling.crossing(dict(zip(counts, it, strict=True)), 0.25) for it in curves]
        inverses = [1 / gap for gap in GAPS]
        laws.append(
            scaling.show_power_law(study, by_gap, inverses, found, method.name, color=method.color)
        )
    network_columns.judge_square(study, "`TwoLayer` there, in 1/rho", laws[0])


if __name__ == "__main__":
    run(network_gap)
