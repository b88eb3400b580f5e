"""Table 1, column 3: on a deterministic MDP, O(d) labels give a network's optimal policy."""

import dataclasses

from scripts.reproduce import network_columns, plans, scaling
from scripts.reproduce.study import Study, command
from scripts.reproduce.verdicts import Held, by_trials, short


@dataclasses.dataclass(frozen=True)
class DeterministicSizes(network_columns.CountSizes):
    """Exact labels, of which few are needed."""

    counts: tuple[int, ...] = (32, 64, 128, 512, 2048)


QUICK = DeterministicSizes(
    seeds=2,
    cases=("paper", "tensor", "adam"),
    dims=(),
    tuning_seeds=0,
    counts=(512,),
    paper_counts=(512,),
)


def network_deterministic(study: Study, sizes: DeterministicSizes) -> None:
    by_dimension, by_labels = study.panels("Networks, deterministic (Algorithm 1)", 2)
    setting = plans.Setting("tanh_mdp")
    methods = network_columns.methods(study, sizes, setting, labels=8)
    network_columns.against_dimension(study, sizes, by_dimension, setting, methods)

    where = f"d = {sizes.dim}"
    by_labels.set(title=where, xlabel="Labels a level", ylabel="Q error")
    study.table(
        f"At {where}, the fewest labels from which plans stay optimal, or else the most tried:"
    )
    for method, counts, found in network_columns.at_counts(study, sizes, setting, methods):
        errors = [scaling.Estimate(it.q, it.q, it.q) for it in found]
        scaling.draw(by_labels, counts, errors, method.name.replace("`", ""), color=method.color)
        held = [by_trials(it.optimal) for it in found]
        at = scaling.first_lasting([it == Held.YES for it in held])
        at = -1 if at is None else at
        cells = {"Case": method.name, "Labels": short(counts[at]), **plans.error_cells(found[at])}
        optimal = f"{found[at].optimal.sum()}/{len(found[at].optimal)}"
        study.row(cells | {"Optimal": optimal, "Held": held[at] if method.bound else ""})


main = command(network_deterministic, QUICK)

if __name__ == "__main__":
    main()
