"""Every entry point's key tests, and then the headline benchmarks, on whatever device JAX finds.

Each piece is a process that is stopped before ten minutes. One that passed is not run again.
"""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import tyro

from scripts.bench.harness import PROGRESS, ROOT, cold, machine, run_commands, write

PAGE = ROOT / "docs" / "benchmarks.md"
_LIMIT = 570  # Seconds.
_FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end -->)", re.DOTALL)

# Each benchmark's flags on a GPU, and at sizes that suit a CPU. The first say the most.
_BENCHMARKS = {
    "One large recovery": ("device bandwidth", "device bandwidth --dim 32 --width 2"),
    "Many small recoveries": (
        "speed batches --count 4096 --chunks --peer-chunks 256 1024 --trials 2 --no-loop",
        "speed batches --count 8 --dim 8 --width 2 --chunks --peer-chunks 4 --trials 1 --no-loop",
    ),
    "A large plan": ("device plan", "device plan --dim 8 --width 3"),
    "A large regulator": ("device regulator", "device regulator --dim 8 --budget 500000"),
    "Many policies at once": (
        "sweeps --part pathwise",
        "sweeps --part pathwise --count 2 --chunk 2",
    ),
    "Many tables": ("sweeps", "sweeps --count 2"),
    "Beside tuned optimisers": (
        "speed exact --widths 8 --tuning-trials 4",
        "speed exact --dim 16 --widths 2 --trials 2 --tuning-trials 1",
    ),
    "Noisy labels": ("speed noisy", "speed noisy --trials 1 --dim 8 --width 2 --count 2048"),
    "Waiting for the host": ("device stalls", "device stalls --dim 16 --width 3"),
    "An option on many assets": ("device max-call", "device max-call --dim 5 --budget 1000000"),
}
# The key tests run as users do. No process reserves the device's memory.
_ENVIRONMENT = {"AS_USERS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def _commands(small: bool) -> dict[str, list[str]]:
    workers = str(min(os.cpu_count() or 1, 12))  # The tests mostly compile, on the host.
    tests = {"Key tests": ["pytest", "-q", "-m", "key", "-n", workers, "-p", "no:warnings"]}
    return tests | {
        title: f"scripts.bench.{flags[small]}".split() for title, flags in _BENCHMARKS.items()
    }


def _section(title: str, path: Path) -> str:
    """Return a piece's output, less a benchmark's line on the machine or the tests' progress."""
    lines = path.read_text().splitlines() if path.exists() else []
    body = "\n".join(lines[-1:] if title == "Key tests" else lines[1:]).strip()
    return f"### {title}\n\n{body or 'It has not passed.'}\n"


def main(out: Path | None = None, pieces: int | None = None, only: Sequence[str] = ("",)) -> None:
    """Run what is left, and write `gpu.md` beside the pieces' outputs.

    On a GPU, a complete run also rewrites the figures in the manual.

    Args:
        out: Where the outputs are kept. The default is under `results/.progress`.
        pieces: Stop after running so many.
        only: Run the pieces whose titles hold one of these.
    """
    setting = cold(machine, "optax")  # This process then holds none of the device's memory.
    small = setting.startswith("cpu")
    out = out or PROGRESS / ("gpu-check-on-cpu" if small else "gpu-check")
    commands = _commands(small)
    paths = {title: out / f"{title.lower().replace(' ', '-')}.txt" for title in commands}
    wanted = [title for title in paths if any(part in title for part in only)]
    left = [title for title in wanted if not paths[title].exists()][:pieces]
    failed = run_commands({paths[title]: commands[title] for title in left}, _LIMIT, **_ENVIRONMENT)

    report = "\n".join([f"Measured on {setting}.\n", *map(_section, paths, paths.values())])
    write(out / "gpu.md", report)
    if not small and all(path.exists() for path in paths.values()):
        PAGE.write_text(_FIGURES.sub(lambda _: report, PAGE.read_text()))
    if failed:
        sys.exit(f"Some pieces failed. See {', '.join(map(str, failed))}.")


if __name__ == "__main__":
    tyro.cli(main)
