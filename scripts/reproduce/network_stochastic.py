"""Table 1, column 5: under policy or Bellman completeness, labels grow as d / epsilon^2."""

from scripts.reproduce import network_columns, plans
from scripts.reproduce.study import Study, run


def network_stochastic(study: Study) -> None:
    # Each with the labels that a dimension takes, and whether episodes share their states.
    cases = [(plans.Setting("bellman_complete_mdp", "backup"), 16, False)]
    cases += study.size([(plans.Setting("policy_complete_mdp"), 64, True)], [])
    panels = iter(study.panels("Networks, stochastic (Algorithms 3 and 2)", 2, len(cases)))
    for setting, labels, shared in cases:
        methods = network_columns.methods(study, setting, labels, cheap_argmax=shared)
        network_columns.judge_dimension(study, next(panels), setting, methods)

        axes = next(panels)
        axes.set_title(f"{setting.builder}: d = {network_columns.FIRST_DIM}")
        counts = [6 * labels * multiple for multiple in study.size((1, 4, 16, 64, 256), (1, 16))]
        laws = [
            plans.against_precision(study, axes, setting, method, counts, (0.2, 0.1, 0.05, 0.025))
            for method in network_columns.at_high_precision(study, setting, methods, 96 * labels)
        ]
        network_columns.judge_square(study, "`TwoLayer` there, in 1/epsilon", laws[0])


if __name__ == "__main__":
    run(network_stochastic)
