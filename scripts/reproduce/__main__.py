"""Run every claim's script, each in a process of its own, and tabulate the verdicts."""

import importlib
import json
import os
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
PAGE = RESULTS.parent / "docs" / "claims.md"
_MARK = "<!-- `make reproduce` writes what follows. -->\n"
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
    page = folder / "report.md" if quick else PAGE
    page.write_text(report(folder, CLAIMS, page))
    print(f"The figures and verdicts are in {page}")


def report(folder: Path, claims: Sequence[str], page: Path) -> str:
    """The text of `page`: each claim, its figure, and a table of its verdicts."""

    def link(target: Path) -> str:
        return Path(os.path.relpath(target, page.parent)).as_posix()

    method = PAGE.read_text().partition(_MARK)[0]
    sections = [method + _MARK if page == PAGE else "# The papers' claims, at small sizes\n"]
    for name in claims:
        claim = importlib.import_module(f"scripts.reproduce.{name}").__doc__
        figure, table = link(folder / f"{name}.png"), _table(folder / f"{name}.json")
        sections.append(f"## `{name}`\n\n{claim}\n\n![{name}]({figure})\n\n{table}")
    return "\n".join(sections)


def _table(numbers: Path) -> str:
    rows = [("Claim", "Predicted", "Measured", "Held"), ("---",) * 4]
    for verdict in json.loads(numbers.read_text())["verdicts"]:
        *cells, held = verdict.values()
        rows.append((*cells, _HELD[held]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    tyro.cli(main)
