"""Run every benchmark at its defaults, each in a process of its own. It takes several hours."""

import sys
from collections.abc import Sequence

import tyro

from scripts.bench.harness import PROGRESS, run_commands

# `device` is for a GPU, and `make gpu-check` runs it. Most of `peers` need packages of their own.
BENCHMARKS = (
    "cold", "speed", "large", "sweeps", "accuracy", "noise", "networks", "polynomials", "tensors",
    "extraction", "planning", "rehearsal", "gym", "viol", "solve", "ablation", "certify",
    "certify_concave", "certify_rare", "logged", "stress",
)  # fmt: skip


def main(names: Sequence[str] = BENCHMARKS) -> None:
    """Run the scripts that have not finished, and keep their tables in results/.progress/bench.

    Args:
        names: The scripts. Delete a script's file of tables to run it again.
    """
    commands = {PROGRESS / "bench" / f"{name}.md": [f"scripts.bench.{name}"] for name in names}
    if failed := run_commands(commands):
        sys.exit(f"See {', '.join(map(str, failed))}. Run again to resume.")
    print(f"The tables are in {PROGRESS / 'bench'}.")


if __name__ == "__main__":
    tyro.cli(main)
