"""Run every claim's script, and then the real problems and networks, and tabulate them all."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tyro

from scripts.bench.solve_problems import PROBLEMS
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
PAGE = RESULTS.parent / "docs" / "claims.md"
_MARK = "<!-- `make reproduce` writes what follows. -->\n"
_REAL_NETWORKS = "agent", "critic", "iris", "diabetes", "wine", "breast_cancer"


def main(quick: bool = False, workers: int = 2, agents: Path | None = None) -> None:
    """Write each claim's figure and numbers to results/. A run that was stopped resumes.

    Args:
        quick: Small versions, into results/quick/.
        workers: How many scripts run at once.
        agents: A folder with two agents of RL Baselines3 Zoo. Without it, their rows are skipped.
    """
    folder, started = default_folder(quick), time.monotonic()
    if agents is not None and not agents.is_dir():
        sys.exit(f"--agents must be a folder, got {agents}")

    def succeeds(name: str) -> bool:
        command = [sys.executable, "-m", f"scripts.reproduce.{name}", "--keep-progress"]
        return subprocess.run(command + ["--quick"] * quick, cwd=RESULTS.parent).returncode == 0

    with ThreadPoolExecutor(workers) as pool:
        failed = [
            name for name, ok in zip(CLAIMS, pool.map(succeeds, CLAIMS), strict=True) if not ok
        ]
    if failed:
        sys.exit(f"These scripts did not finish: {', '.join(failed)}. Run again to resume.")
    page, real = folder / "report.md" if quick else PAGE, folder / "real.md"
    page.write_text(report(folder, CLAIMS, page))
    real.write_text(real_tables(folder / ".progress", quick, agents))
    shutil.rmtree(folder / ".progress")
    minutes = (time.monotonic() - started) / 60
    print(f"This run took {minutes:.0f} minutes. See {page} and {real}")


def real_tables(progress: Path, quick: bool, agents: Path | None) -> str:
    """Two benchmarks. They are timed, so they run alone, and compile as they do for users."""
    problems = ["--names", *(["max_call_2", "--seeds", "1"] if quick else PROBLEMS)]
    networks = [
        "--only",
        *(["wine tanh", "--seeds", "1", "--peer-seeds", "0"] if quick else _REAL_NETWORKS),
    ]
    networks += [] if agents is None else ["--agents", str(agents.resolve())]
    sections = ["# Real problems and networks\n\ndocs/benchmarks.md explains these tables.\n"]
    for name, flags in (("solve", problems), ("networks", networks)):
        print(f"{name}: {' '.join(flags)}", flush=True)
        command = [sys.executable, "-m", f"scripts.bench.{name}", "--kept", str(progress / name)]
        table = subprocess.check_output(command + flags, cwd=RESULTS.parent, text=True)
        sections.append(f"## `{name}`\n\n{table}")
    return "\n".join(sections)


def report(folder: Path, claims: Sequence[str], page: Path) -> str:
    """The text of `page`: each claim, its figure, and a table of its verdicts."""

    def link(target: Path) -> str:
        return Path(os.path.relpath(target, page.parent)).as_posix()

    method = PAGE.read_text().partition(_MARK)[0]
    sections = [method + _MARK if page == PAGE else "# The papers' claims, at small sizes\n"]
    runs = {name: json.loads((folder / f"{name}.json").read_text()) for name in claims}
    minutes = sum(it["seconds"] for it in runs.values()) / 60
    sections.append(f"These measurements took {minutes:.0f} minutes, summed over the scripts.\n")
    for name, run in runs.items():
        claim = importlib.import_module(f"scripts.reproduce.{name}").__doc__
        figure, tables = link(folder / f"{name}.png"), markdown(run["tables"])
        sections.append(f"## `{name}`\n\n{claim}\n\n![{name}]({figure})\n\n{tables}")
    return "\n".join(sections)


if __name__ == "__main__":
    tyro.cli(main)
