"""Run every claim's script, and tabulate them all."""

import importlib
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tyro

from scripts.reproduce.study import RESULTS, default_folder, markdown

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
PAGE = "claims.md"
_LONGEST = "network_stochastic"  # It takes about as long as all the others together.


def main(quick: bool = False, workers: int = 2) -> None:
    """Write each claim's figure and numbers to results/. A run that was stopped resumes.

    Args:
        quick: Small versions, into results/quick/. They run in one process, to share programs.
        workers: How many scripts of a full run go at once.
    """
    folder, started = default_folder(quick), time.monotonic()
    if quick:
        for name in CLAIMS:
            script = importlib.import_module(f"scripts.reproduce.{name}")
            script.main(["--quick", "--keep-progress"])
    elif failed := run_in_full(workers):
        sys.exit(f"These scripts did not finish: {', '.join(failed)}. Run again to resume.")
    page = folder / PAGE
    page.write_text(report(folder, CLAIMS))
    for name in CLAIMS:
        for progress in folder.glob(f".progress/{name}-*.json"):
            progress.unlink()
    print(f"This run took {(time.monotonic() - started) / 60:.0f} minutes. See {page}")


def run_in_full(workers: int) -> list[str]:
    """Run each script in a process of its own, and return the names of those that failed."""

    def succeeds(name: str) -> bool:
        command = [sys.executable, "-m", f"scripts.reproduce.{name}", "--keep-progress"]
        return subprocess.run(command, cwd=RESULTS.parent).returncode == 0

    names = sorted(CLAIMS, key=lambda name: name != _LONGEST)
    with ThreadPoolExecutor(workers) as pool:
        return [name for name, ok in zip(names, pool.map(succeeds, names), strict=True) if not ok]


def report(folder: Path, claims: Sequence[str]) -> str:
    """Return a page for `folder`: each claim, its figure, and a table of its verdicts."""
    sections = ["# Measurements of the claims\n"]
    runs = {name: json.loads((folder / f"{name}.json").read_text()) for name in claims}
    minutes = sum(it["seconds"] for it in runs.values()) / 60
    sections.append(f"These measurements took {minutes:.0f} minutes, summed over the scripts.\n")
    for name, run in runs.items():
        claim = importlib.import_module(f"scripts.reproduce.{name}").__doc__
        tables = markdown(run["tables"])
        sections.append(f"## `{name}`\n\n{claim}\n\n![{name}]({name}.png)\n\n{tables}")
    return "\n".join(sections)


if __name__ == "__main__":
    tyro.cli(main)
