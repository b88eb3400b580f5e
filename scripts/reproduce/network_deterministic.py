"""Table 1, column 3: on a deterministic MDP, O(d) labels give a network's optimal policy."""

from scripts.reproduce import network_columns, plans, scaling
from scripts.reproduce.study import Study, run
from scripts.reproduce.verdicts import Held, by_trials, short


def network_deterministic(study: Study) -> None:
    by_dimension, by_labels = study.panels("Networks, deterministic (Algorithm 1)", 2)
    setting = plans.Setting("tanh_mdp")
    methods = network_columns.methods(study, setting, labels=8)
    network_columns.against_dimension(study, by_dimension, setting, methods)

    where = f"d = {network_columns.FIRST_DIM}"
    by_labels.set(title=where, xlabel="Labels a level", ylabel="Q error")
    study.table(
        f"At {where}, the fewest labels at which plans are optimal, or else the most tried:"
    )
    for method in methods:
        counts = study.size((32, 64, 128, 512, 2048), (64,))
        counts, found = network_columns.at_sizes(study, setting, method, counts)
        errors = [scaling.Estimate(it.q, it.q, it.q) for it in found]
        scaling.draw(by_labels, counts, errors, method.name.replace("`", ""), color=method.color)
        held = [by_trials(it.optimal) for it in found]
        at = held.index(Held.YES) if Held.YES in held else -1
        cells = {"Case": method.name, "Labels": short(counts[at]), **plans.error_cells(found[at])}
        optimal = f"{found[at].optimal.sum()}/{len(found[at].optimal)}"
        study.row(cells | {"Optimal": optimal, "Held": held[at] if method.bound else ""})


if __name__ == "__main__":
    run(network_deterministic)
