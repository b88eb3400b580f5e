"""One script's run: its seeds, its resumable measurements, its verdicts and its files."""

import importlib.metadata
import json
import os
import platform
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxrl_recover as rr
from jaxrl_recover._jax import keep_programs_on_disk
from scripts.bench.common import FIRST_SEED
from scripts.compilation import compile_quickly, release_programs_if_many
from scripts.reproduce.verdicts import Bound, Held, PowerLaw

RESULTS = Path(__file__).parents[2] / "results"
PACKAGES = ("jaxrl_recover", "jax", "jaxlib", "optax", "numpy")
_SECONDS = "seconds"  # Spent on measuring, over all the runs that it took.

Choice = TypeVar("Choice")


class Study:
    def __init__(self, name: str, folder: Path, quick: bool) -> None:
        self.name, self.folder, self.quick = name, folder, quick
        self.progress = folder / ".progress" / f"{name}.json"
        self.figure = Figure(layout="constrained")
        self.numbers: dict[str, Any] = {}
        self.tables: list[dict[str, Any]] = []
        self._saved = json.loads(self.progress.read_text()) if self.progress.exists() else {}
        self._used: dict[str, Any] = {}

    def size(self, full: Choice, quick: Choice) -> Choice:
        return quick if self.quick else full

    def seeds(self, count: int) -> range:
        """Seeds that nothing was tuned on."""
        return range(FIRST_SEED, FIRST_SEED + self.size(count, 3))

    def measure(self, function: Callable[..., Any], *arguments: Any) -> np.ndarray:
        """`function(*arguments)` as an array of floats, unless a stopped run had got it already."""
        call = f"{function.__name__}{arguments!r}"
        if call not in self._saved:
            started = time.perf_counter()
            self._saved[call] = np.asarray(function(*arguments), float).tolist()
            self._saved[_SECONDS] = self._saved.get(_SECONDS, 0) + time.perf_counter() - started
            _write(self.progress, self._saved)
            print(f"{self.name}: {call}", flush=True)
            release_programs_if_many()
        self._used[call] = self._saved[call]
        return np.array(self._saved[call])

    def table(self, caption: str) -> None:
        """The rows that follow go under this."""
        self.tables.append({"caption": caption, "rows": []})

    def row(self, cells: dict[str, str]) -> None:
        if not self.tables:
            self.table("")
        self.tables[-1]["rows"].append(cells)

    def judge(self, case: str, measured: str, predicted: str = "", held: Held | str = "") -> None:
        """Without `held`, it is a figure that neither work predicts."""
        self.row({"Case": case, "Measured": measured, "Claim": predicted, "Held": held})

    def judge_exponent(
        self, case: str, law: PowerLaw, bound: Bound | None, cells: dict[str, str] | None = None
    ) -> None:
        verdict = {"Claim": str(bound or ""), "Held": bound.judge(law) if bound else ""}
        self.row({"Case": case, **(cells or {}), "Exponent": str(law), **verdict})

    def panels(self, title: str, columns: int, rows: int = 1) -> list[Axes]:
        self.figure.set_size_inches(max(4.6 * columns, 6), 4.6 * rows + 0.3)
        self.figure.suptitle(title)
        return list(self.figure.subplots(rows, columns, squeeze=False).flat)

    def write(self) -> None:
        versions = {name: importlib.metadata.version(name) for name in PACKAGES}
        setting = {"python": platform.python_version(), "device": jax.devices()[0].device_kind}
        content = {
            "versions": versions | setting,
            "seconds": round(self._saved.get(_SECONDS, 0)),
            "tables": self.tables,
            "numbers": self.numbers,
            "measurements": self._used,
        }
        _write(self.folder / f"{self.name}.json", content)
        self.figure.savefig(self.folder / f"{self.name}.png", dpi=100)


def markdown(tables: list[dict[str, Any]]) -> str:
    """Each table under its caption, without the columns that are empty."""
    parts = []
    for table in tables:
        rows = table["rows"]
        titles = [title for title in rows[0] if any(row[title] for row in rows)]
        lines = [[row[title] for title in titles] for row in rows]
        head, *body = (f"| {' | '.join(line)} |\n" for line in (titles, *lines))
        parts += [f"{table['caption']}\n"] * bool(table["caption"])
        parts.append("".join([head, "|---" * len(titles) + "|\n", *body]))
    return "\n".join(parts)


def default_folder(quick: bool) -> Path:
    return RESULTS / "quick" if quick else RESULTS


def run(script: Callable[[Study], None], *, small_data: bool = False) -> None:
    """The command line of one script. With `small_data`, most of a full run goes on compiling."""

    def main(quick: bool = False, folder: Path | None = None, keep_progress: bool = False) -> None:
        """Write the claim's figure and numbers. A run that was stopped resumes.

        Args:
            quick: A small version, whose verdicts mean little.
            folder: The default is results/, or results/quick/.
            keep_progress: Let the next run reuse these measurements.
        """
        compile_quickly(optimize=not (quick or small_data))
        keep_programs_on_disk()
        jax.config.update("jax_enable_x64", True)
        warnings.simplefilter("ignore", rr.RecoveryWarning)
        study = Study(script.__name__, folder or default_folder(quick), quick)
        script(study)
        study.write()
        if not keep_progress:
            study.progress.unlink()
        print(markdown(study.tables))

    tyro.cli(main)


def _write(path: Path, content: dict[str, Any]) -> None:
    """Atomically, with one line for each innermost named entry."""

    def text(node: Any, indent: str) -> str:
        if not isinstance(node, dict) or not node:
            return json.dumps(node, default=lambda array: np.asarray(array).tolist())
        inner = indent + "  "
        lines = [f"{inner}{json.dumps(name)}: {text(it, inner)}" for name, it in node.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    unfinished.write_text(text(content, "") + "\n")
    os.replace(unfinished, path)
