"""Thousands of awkward problems: is a wrong answer ever `ok`, and how often is a right one not?

Outcomes are kept as they come, and a second run resumes.
"""

import collections
import itertools
import json
from pathlib import Path

from scripts.bench import harness
from scripts.bench.harness import FIRST_SEED, PROGRESS, kept, print_header, print_row, share
from scripts.bench.stress_fits import DENSE_SETTINGS, FIT_SETTINGS, INPUTS, FitSetting, Outcome
from scripts.bench.stress_plans import PLAN_SETTINGS, PlanSetting
from scripts.bench.stress_solves import SOLVE_SETTINGS, SolveSetting
from scripts.compilation import release_programs_if_many

Setting = FitSetting | PlanSetting | SolveSetting
SETTINGS = [*FIT_SETTINGS, *PLAN_SETTINGS, *DENSE_SETTINGS, *SOLVE_SETTINGS]
VERDICTS = {
    "Right and `ok`": (True, True),
    "Right, not `ok`": (False, True),
    "Wrong, not `ok`": (False, False),
    "Wrong and `ok`": (True, False),
}


def main(
    seeds: int = 11,
    first_seed: int = 3 * FIRST_SEED,
    only: str = "",
    folder: Path = PROGRESS / "stress",
    against: Path | None = None,
) -> None:
    """Run every kind of problem, on every kind of inputs, in every setting.

    Args:
        seeds: Problems for each of those. Noisy ones are far slower, and get a tenth as many.
        first_seed: The first of their seeds.
        only: Run the settings whose description holds this text, such as "float32" or "Solve".
        folder: Where outcomes are kept.
        against: Another version's folder. Count how many of its right and `ok` problems stay so.
    """
    tally: dict[tuple[int, str], collections.Counter] = collections.defaultdict(collections.Counter)
    stayed = collections.defaultdict(list)
    for number, setting in enumerate(SETTINGS):
        problems = list(itertools.product(setting.kinds, INPUTS))
        count = max(seeds // 10, 1) if setting.noisy else seeds
        for seed in range(first_seed, first_seed + count * (only in repr(setting))):
            name = f"{number}.{seed}"
            found = kept(folder.absolute() / name, _attempt_all, setting, problems, seed)
            outcomes = [Outcome(*fields) for fields in found]
            for (kind, inputs), outcome in zip(problems, outcomes, strict=True):
                for row in enumerate(_rows(setting, kind, inputs)):
                    tally[row][outcome[:2]] += 1
                if outcome.ok and not outcome.right:
                    print(f"Wrong and ok: {kind}, {inputs}, seed {seed}, {setting}, {outcome}")
            if against is not None and (earlier := against / f"{name}.json").exists():
                pairs = zip(outcomes, json.loads(earlier.read_text()), strict=True)
                stayed[setting.group] += [all(new[:2]) for new, old in pairs if all(old[:2])]
        release_programs_if_many()
    print_header("Problems", "Count", *VERDICTS)
    for (_, name), counts in sorted(tally.items()):
        print_row(name, counts.total(), *(counts[it] for it in VERDICTS.values()))
    for group, flags in stayed.items():
        print(f"{group} that were right and ok, and still are: {share(flags)}")


def _rows(setting: Setting, kind: str, inputs: str) -> tuple[str, ...]:
    group = setting.group + ", noisy" * setting.noisy
    return f"{setting.group}: {kind}", f"Inputs: {inputs}", group, "All"


def _attempt_all(setting: Setting, problems: list[tuple[str, str]], seed: int) -> list[Outcome]:
    return [setting.attempt(kind, inputs, seed) for kind, inputs in problems]


if __name__ == "__main__":
    harness.run(main, float64=True)
