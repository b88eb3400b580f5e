"""Table 1, column 4: with an optimality gap rho, O(d / rho^2) labels give the optimal policy."""

import dataclasses
from functools import partial

from scripts.reproduce import network_columns, plans
from scripts.reproduce.study import Study, command
from scripts.reproduce.verdicts import Bound

SHARE = 15  # One wrong action, in one of the six states, costs about rho / 6 or more.


@dataclasses.dataclass(frozen=True)
class GapSizes(network_columns.NetworkSizes):
    """Noisy labels, and a gap.

    Attributes:
        inverse_gaps: Each 1 / rho at which the labels are sought at `dim`, from the least.
    """

    inverse_gaps: tuple[float, ...] = (1, 2, 4, 8, 16)


QUICK = GapSizes(seeds=2, cases=("tensor",), dims=(), inverse_gaps=(2,))


def network_gap(study: Study, sizes: GapSizes) -> None:
    by_dimension, by_gap = study.panels("Networks, stochastic with a gap (Algorithm 6)", 2)
    setting = plans.Setting("gap_mdp")
    methods = network_columns.methods(study, sizes, setting, labels=80)
    network_columns.against_dimension(study, sizes, by_dimension, setting, methods)

    def need(method: plans.Method, inverse: float, guess: float) -> plans.Need:
        narrower = dataclasses.replace(setting, options=(("gap", 1 / inverse),))
        target = network_columns.target_for(study, sizes, setting)._replace(
            size=1 / inverse / SHARE
        )
        return plans.labels_needed(study, narrower, method, sizes.dim, target, guess)

    aim = f"d = {sizes.dim}, to a suboptimality of rho / {SHARE}"
    by_gap.set(title=aim, xlabel="1 / rho", ylabel="Labels a level")
    study.table(f"Labels a level against 1 / rho, at {aim}:")
    for method in methods if sizes.inverse_gaps else ():
        start, bound = method.guess(sizes.dim), method.bound and Bound(2)
        plans.judge_needs(
            study,
            by_gap,
            method,
            sizes.inverse_gaps,
            partial(need, method),
            lambda x, n=start: n * x / 3,
            bound,
        )


main = command(network_gap, QUICK)

if __name__ == "__main__":
    main()
