"""Table 1, column 4: with an optimality gap rho, O(d / rho^2) labels give the optimal policy."""

import dataclasses
from functools import partial

from scripts.reproduce import network_columns, plans
from scripts.reproduce.study import Study, run
from scripts.reproduce.verdicts import Bound

SHARE = 15  # One wrong action, in one of the six states, costs about rho / 6 or more.


def labels_needed(
    study: Study, setting: plans.Setting, method: plans.Method, inverse: float, guess: float
) -> plans.Need:
    setting = dataclasses.replace(setting, options=(("gap", 1 / inverse),))
    target = network_columns.TARGET._replace(size=1 / inverse / SHARE)
    return plans.labels_needed(study, setting, method, network_columns.FIRST_DIM, target, guess)


def network_gap(study: Study) -> None:
    by_dimension, by_gap = study.panels("Networks, stochastic with a gap (Algorithm 6)", 2)
    setting, dim = plans.Setting("gap_mdp"), network_columns.FIRST_DIM
    methods = network_columns.methods(study, setting, labels=80)
    network_columns.against_dimension(study, by_dimension, setting, methods)

    aim = f"d = {dim}, to a suboptimality of rho / {SHARE}"
    by_gap.set(title=aim, xlabel="1 / rho", ylabel="Labels a level")
    study.table(f"Labels a level against 1 / rho, at {aim}:")
    for method in study.size(methods, methods[1:2]):
        need, start = partial(labels_needed, study, setting, method), method.guess(dim)
        inverses, bound = study.size((1, 2, 4, 8, 16), (2,)), method.bound and Bound(2)
        plans.judge_needs(
            study, by_gap, method, inverses, need, lambda x, n=start: n * x / 3, bound
        )


if __name__ == "__main__":
    run(network_gap)
