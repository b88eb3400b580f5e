"""Table 1, column 5: under policy or Bellman completeness, labels grow as d / epsilon^2."""

from matplotlib.axes import Axes

from scripts.reproduce import network_columns, plans, scaling
from scripts.reproduce.study import Study, run


def network_stochastic(study: Study) -> None:
    # Each with the labels that a dimension takes, and the least Q error that is asked for.
    cases = [(plans.Setting("bellman_complete_mdp", "backup"), 16, 0.025)]
    cases += study.size([(plans.Setting("policy_complete_mdp"), 64, 0.05)], [])
    title = "Networks, stochastic (Algorithms 3 and 2)"
    panels = iter(study.panels(title, study.size(2, 1), len(cases)))
    for setting, labels, least in cases:
        methods = network_columns.methods(study, setting, labels, cheap_argmax=False)
        if not study.quick:
            network_columns.judge_dimension(study, next(panels), setting, methods)

        axes = next(panels)
        axes.set_title(f"{setting.builder}: d = {network_columns.FIRST_DIM}")
        counts = study.size((96, 384, 1536, 6144, 24_576), (96, 1536))
        targets = [least * 2**power for power in (3, 2, 1, 0)]
        laws = [
            plans.against_precision(study, axes, setting, method, counts, targets)
            for method in network_columns.at_high_precision(study, setting, methods, 1536)
        ]
        network_columns.judge_square(study, "`TwoLayer` there, in 1/epsilon", laws[0])
        if setting.labels == "backup" and not study.quick:
            _at_small_errors(study, axes, setting, methods.ours)


def _at_small_errors(study: Study, axes: Axes, setting: plans.Setting, ours: plans.Method) -> None:
    """Each point is a number of labels and the error that it gave, with no interpolation."""
    counts = 6144, 24_576, 98_304
    inverses = [1 / plans.median_error(study, setting, ours, ours.dims[0], it) for it in counts]
    points = [scaling.Estimate(count, count, count) for count in counts]
    law = scaling.show_power_law(study, axes, inverses, points, "TwoLayer, small errors", color="k")
    network_columns.judge_square(study, "The same, at smaller errors", law)


if __name__ == "__main__":
    run(network_stochastic)
