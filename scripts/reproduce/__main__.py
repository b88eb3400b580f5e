"""Run every claim's script, each in a process of its own, and tabulate the verdicts."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tyro

from scripts.reproduce.study import RESULTS, default_folder

CLAIMS = (
    "polynomial_simulator",
    "polynomial_online",
    "network_deterministic",
    "network_gap",
    "network_stochastic",
    "recovery_success",
    "recovery_noise",
    "recovery_conditioning",
    "hessian",
    "gradient_descent",
    "threshold",
    "separation",
    "viol_dimension",
    "viol_needle",
)
_HELD = {True: "Yes", False: "**No**", None: ""}


def main(quick: bool = False, workers: int = 2) -> None:
    """Write each claim's figure and numbers to results/. A run that was stopped resumes.

    Args:
        quick: Small versions, into results/quick/.
        workers: How many scripts run at once.
    """
    folder = default_folder(quick)

    def succeeds(name: str) -> bool:
        command = [sys.executable, "-m", f"scripts.reproduce.{name}", "--keep-progress"]
        return subprocess.run(command + ["--quick"] * quick, cwd=RESULTS.parent).returncode == 0

    with ThreadPoolExecutor(workers) as pool:
        failed = [
            name for name, ok in zip(CLAIMS, pool.map(succeeds, CLAIMS), strict=True) if not ok
        ]
    if failed:
        sys.exit(f"These scripts did not finish: {', '.join(failed)}. Run again to resume.")
    shutil.rmtree(folder / ".progress")
    (folder / "report.md").write_text(report(folder, CLAIMS))
    print(f"The figures and verdicts are in {folder / 'report.md'}")


def report(folder: Path, claims: Sequence[str]) -> str:
    """Each claim's figure, and a table of its verdicts."""
    sections = []
    for name in claims:
        rows = [("Claim", "Predicted", "Measured", "Held"), ("---",) * 4]
        for verdict in json.loads((folder / f"{name}.json").read_text())["verdicts"]:
            *cells, held = verdict.values()
            rows.append((*cells, _HELD[held]))
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        sections.append(f"## `{name}`\n\n![{name}]({name}.png)\n\n{table}")
    return "\n".join(["# The papers' claims, measured\n", *sections])


if __name__ == "__main__":
    tyro.cli(main)
