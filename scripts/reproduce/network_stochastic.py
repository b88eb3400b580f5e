"""Table 1, column 5: under Bellman or policy completeness, labels grow as O(d / epsilon^2)."""

import dataclasses
from typing import Literal

from scripts.reproduce import network_columns, plans, scaling
from scripts.reproduce.study import Study, command
from scripts.reproduce.verdicts import Bound

# Each with about the labels that a dimension takes.
MDPS = {
    "bellman": (plans.Setting("bellman_complete_mdp", "backup"), 64),
    "policy": (plans.Setting("policy_complete_mdp"), 1400),
}


@dataclasses.dataclass(frozen=True)
class StochasticSizes(network_columns.CountSizes):
    """Noisy labels, and no gap.

    Attributes:
        mdps: The kinds of completeness. The policy-complete MDP gets half the seeds.
    """

    mdps: tuple[Literal["bellman", "policy"], ...] = ("bellman", "policy")


# The search in `network_gap` starts at 256 labels, so their fit is compiled already.
QUICK = StochasticSizes(seeds=2, cases=("tensor",), dims=(), counts=(256,), mdps=("bellman",))


def network_stochastic(study: Study, sizes: StochasticSizes) -> None:
    panels = iter(study.panels("Networks, stochastic (Algorithms 3 and 2)", 2, len(sizes.mdps)))
    for setting, labels in map(MDPS.get, sizes.mdps):
        methods = network_columns.methods(study, sizes, setting, labels)
        network_columns.against_dimension(study, sizes, next(panels), setting, methods)

        axes, where = next(panels), f"d = {sizes.dim}"
        axes.set(title=f"{setting.builder}, {where}", xlabel="Labels a level")
        axes.set(ylabel="Suboptimality")
        there = "there" if sizes.dims else f"on `{setting.builder}`"
        study.table(f"Suboptimality against labels {there}, at {where}:")
        for method, counts, found in network_columns.at_counts(study, sizes, setting, methods):
            losses = [scaling.Estimate(*[it.suboptimality] * 3) for it in found]
            law = scaling.show_power_law(
                study, axes, counts, losses, method.name, color=method.color
            )
            cells = plans.error_cells(found[-1])
            study.judge_exponent(method.name, law, method.bound and Bound(-0.5), cells)


main = command(network_stochastic, QUICK)

if __name__ == "__main__":
    main()
