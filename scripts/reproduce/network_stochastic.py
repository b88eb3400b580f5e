"""Table 1, column 5: under Bellman or policy completeness, labels grow as O(d / epsilon^2)."""

from scripts.reproduce import network_columns, plans, scaling
from scripts.reproduce.study import Study, run
from scripts.reproduce.verdicts import Bound


def network_stochastic(study: Study) -> None:
    # Each with about the labels that a dimension takes.
    cases = [(plans.Setting("bellman_complete_mdp", "backup"), 64)]
    cases += study.size([(plans.Setting("policy_complete_mdp"), 1400)], [])
    panels = iter(study.panels("Networks, stochastic (Algorithms 3 and 2)", 2, len(cases)))
    for setting, labels in cases:
        methods = network_columns.methods(study, setting, labels)
        network_columns.against_dimension(study, next(panels), setting, methods)

        axes, where = next(panels), f"d = {network_columns.FIRST_DIM}"
        axes.set(title=f"{setting.builder}, {where}", xlabel="Labels a level")
        axes.set(ylabel="Suboptimality")
        study.table(f"Suboptimality against labels there, at {where}:")
        for method in study.size(methods, methods[1:2]):
            counts = study.size((512, 2048, 8192, 32_768), (512, 2048))
            counts, found = network_columns.at_sizes(study, setting, method, counts)
            losses = [scaling.Estimate(*[it.suboptimality] * 3) for it in found]
            law = scaling.show_power_law(
                study, axes, counts, losses, method.name, color=method.color
            )
            cells = plans.error_cells(found[-1])
            study.judge_exponent(method.name, law, method.bound and Bound(-0.5), cells)


if __name__ == "__main__":
    run(network_stochastic)
