"""Table 1, column 3: for a network on a deterministic MDP, labels grow with d and not 1/epsilon."""

from scripts.reproduce import network_columns, plans
from scripts.reproduce.study import Study, run


def network_deterministic(study: Study) -> None:
    by_dimension, by_precision = study.panels("Networks, deterministic (Algorithm 1)", 2)
    setting = plans.Setting("tanh_mdp")
    methods = network_columns.methods(study, setting, labels=6, cheap_argmax=True)
    network_columns.judge_dimension(study, by_dimension, setting, methods)

    by_precision.set_title(f"tanh_mdp: d = {network_columns.FIRST_DIM}")
    counts = study.size((18, 36, 72, 288, 1152, 4608), (18, 36))
    targets = (0.3, 0.1, 0.03, 0.01, 0.003)
    laws = [
        plans.against_precision(study, by_precision, setting, method, counts, targets)
        for method in network_columns.at_high_precision(study, setting, methods, 288)
    ]
    study.judge("`TwoLayer` there, in 1/epsilon", "0", str(laws[0]), laws[0].is_near(0))


if __name__ == "__main__":
    run(network_deterministic, small_data=True)
