"""Every entry point's key tests, and then the headline benchmarks, on whatever device JAX finds.

Each piece is a process that is stopped before ten minutes. One that passed is not run again.
"""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import tyro

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
_LIMIT = 570  # Seconds.
_FIGURES = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end -->)", re.DOTALL)

# Each benchmark's flags on a GPU, and at sizes that suit a CPU. The first say the most.
_BENCHMARKS = {
    "One large recovery": ("device bandwidth --dim 16384", "device bandwidth --dim 32 --width 2"),
    "Many small recoveries": (
        "batches --count 4096 --chunks --peer-chunks 256 1024 --trials 2 --no-loop",
        "batches --count 8 --dim 8 --width 2 --chunks --peer-chunks 4 --trials 1 --no-loop",
    ),
    "A large plan": ("device plan --dim 4096 --width 4", "device plan --dim 8 --width 3"),
    "A large regulator": (
        "device regulator --dim 1000",
        "device regulator --dim 8 --budget 500000",
    ),
    "Many policies at once": (
        "sweeps --part pathwise",
        "sweeps --part pathwise --count 2 --chunk 2",
    ),
    "Many tables": ("sweeps", "sweeps --count 2"),
    "Beside tuned optimisers": (
        "speed --widths 8 --tuning-trials 4",
        "speed --dim 16 --widths 2 --trials 2 --tuning-trials 1",
    ),
    "Noisy labels": ("waits --parts noisy", "waits --parts noisy --trials 1"),
    "Waiting for the host": (
        "device stalls --dim 1024 --width 8",
        "device stalls --dim 16 --width 3",
    ),
    "An option on many assets": (
        "device max_call --dim 500",
        "device max_call --dim 5 --budget 1000000",
    ),
}


def _commands(small: bool) -> dict[str, list[str]]:
    workers = str(min(os.cpu_count() or 1, 12))  # The tests mostly compile, on the host.
    tests = {"Key tests": ["pytest", "-q", "-m", "key", "-n", workers, "-p", "no:warnings"]}
    return tests | {it: f"scripts.bench.{_BENCHMARKS[it][small]}".split() for it in _BENCHMARKS}


def _run(command: list[str]) -> tuple[bool, str]:
    """Whether it passed, and what it printed."""
    # Programs are fully optimised, and no process reserves the device's memory.
    environment = {"XLA_FLAGS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
    try:
        done = subprocess.run([sys.executable, "-m", *command], timeout=_LIMIT, **options)
    except subprocess.TimeoutExpired:
        return False, f"It was stopped after {_LIMIT} s."
    if done.returncode:
        return False, done.stdout + done.stderr
    return True, done.stdout.splitlines()[-1] if command[0] == "pytest" else done.stdout


def _setting() -> str:
    """From another process, so that this one holds none of the device's memory."""
    code = "from scripts.bench.common import print_setting; print_setting('optax')"
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip()


def main(out: Path | None = None, pieces: int | None = None, only: Sequence[str] = ("",)) -> None:
    """Run what is left, and write `gpu.md` beside the pieces' outputs.

    On a GPU, a complete run also rewrites the figures in the manual.

    Args:
        out: Where the outputs are kept. The default is under `results/.progress`.
        pieces: Stop after running so many.
        only: Run the pieces whose titles hold one of these.
    """
    setting = _setting()
    small = setting.startswith("cpu")
    out = out or ROOT / "results" / ".progress" / ("gpu-check-on-cpu" if small else "gpu-check")
    out.mkdir(parents=True, exist_ok=True)
    paths = {it: out / f"{it.lower().replace(' ', '-')}.txt" for it in _commands(small)}
    left = [it for it in paths if not paths[it].exists() and any(part in it for part in only)]
    failed = []
    for title in left[:pieces]:
        print(f"{title} ...", flush=True)
        passed, output = _run(_commands(small)[title])
        paths[title].with_suffix(".txt" if passed else ".failed").write_text(output)
        failed += [] if passed else [title]
        print(output, flush=True)

    sections = [f"Measured on {setting}.\n"]
    for title, path in paths.items():
        lines = path.read_text().splitlines() if path.exists() else ["It has not passed."]
        body = "\n".join(it for it in lines if not it.startswith(setting.split(",")[0])).strip()
        sections.append(f"### {title}\n\n{body}\n")
    (out / "gpu.md").write_text(report := "\n".join(sections))
    if not small and all(path.exists() for path in paths.values()):
        PAGE.write_text(_FIGURES.sub(lambda _: report, PAGE.read_text()))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. Their outputs are in {out}.")


if __name__ == "__main__":
    tyro.cli(main)
