"""One script's run: its sizes, its resumable measurements, its verdicts and its files."""

import dataclasses
import hashlib
import importlib.metadata
import json
import platform
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import jax
import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxrl_recover as rr
from jaxrl_recover._jax import keep_programs_on_disk
from jaxrl_recover.inputs import as_count
from scripts.bench.harness import FIRST_SEED, RESULTS, write
from scripts.compilation import compile_quickly, release_programs_if_many
from scripts.reproduce.verdicts import Bound, Held, PowerLaw

PACKAGES = ("jaxrl_recover", "jax", "jaxlib", "optax", "numpy")
_SECONDS = "seconds"  # Spent on measuring, over all the runs that it took.


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A script adds its own fields, and each becomes a flag. The defaults are the full run's.

    Attributes:
        seeds: The number of trials in each measurement.
        first_seed: The others follow it. Nothing was tuned on seeds from 1000.
    """

    seeds: int = 10
    first_seed: int = FIRST_SEED

    def __post_init__(self) -> None:
        as_count("seeds", self.seeds)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:8]


ScriptSizes = TypeVar("ScriptSizes", bound=Sizes)


class Study:
    def __init__(self, name: str, folder: Path, sizes: Sizes) -> None:
        self.name, self.folder, self.sizes = name, folder, sizes
        self.progress = folder / ".progress" / f"{name}-{sizes.digest}.json"
        self.figure = Figure(layout="constrained")
        self.numbers: dict[str, Any] = {}
        self.tables: list[dict[str, Any]] = []
        self._saved = json.loads(self.progress.read_text()) if self.progress.exists() else {}
        self._used: dict[str, Any] = {}

    def seeds(self, count: int | None = None) -> range:
        """The run's seeds, or another number of them from the same first one."""
        return range(self.sizes.first_seed, self.sizes.first_seed + (count or self.sizes.seeds))

    def measure(self, function: Callable[..., Any], *arguments: Any) -> np.ndarray:
        """`function(*arguments)` as an array of floats, unless a stopped run had got it already."""
        call = f"{function.__name__}{arguments!r}"
        if call not in self._saved:
            started = time.perf_counter()
            self._saved[call] = np.asarray(function(*arguments), float).tolist()
            seconds = time.perf_counter() - started
            self._saved[_SECONDS] = self._saved.get(_SECONDS, 0) + seconds
            _write(self.progress, self._saved)
            print(f"{self.name}, {seconds:.0f} s: {call}", flush=True)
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
            "sizes": dataclasses.asdict(self.sizes),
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
        if not (rows := table["rows"]):
            continue
        titles = [title for title in rows[0] if any(row[title] for row in rows)]
        lines = [[row[title] for title in titles] for row in rows]
        head, *body = (f"| {' | '.join(line)} |\n" for line in (titles, *lines))
        parts += [f"{table['caption']}\n"] * bool(table["caption"])
        parts.append("".join([head, "|---" * len(titles) + "|\n", *body]))
    return "\n".join(parts)


def default_folder(quick: bool) -> Path:
    return RESULTS / "quick" if quick else RESULTS


def command(
    script: Callable[[Study, ScriptSizes], None], small: ScriptSizes, *, small_data: bool = False
) -> Callable[[Sequence[str] | None], None]:
    """Return the command line of one script, with a flag for each of its sizes.

    Args:
        script: It measures, judges and draws.
        small: The sizes of a quick run. Their class's defaults are those of the full run.
        small_data: Most of a full run goes on compiling.
    """
    name, full = script.__name__, type(small)()

    def main(flags: Sequence[str] | None = None) -> None:
        flags = sys.argv[1:] if flags is None else flags
        usual = small if "--quick" in flags else full

        def run(
            sizes: Annotated[type(full), tyro.conf.arg(name="")] = usual,
            quick: bool = False,
            folder: Path | None = None,
            keep_progress: bool = False,
        ) -> None:
            """Write the claim's figure and numbers. A run that was stopped resumes.

            Args:
                quick: Start from small sizes, whose verdicts mean little.
                folder: The default is results/, results/quick/ or, if any size is changed, a
                    folder for those sizes in results/other/.
                keep_progress: Let the next run reuse these measurements.
            """
            other = RESULTS / "other" / f"{name}-{sizes.digest}"
            folder = folder or (default_folder(quick) if sizes == usual else other)
            if folder.resolve() == RESULTS.resolve() and (quick or sizes != full):
                sys.exit("results/ holds the full runs. Give other sizes another --folder.")
            compile_quickly(optimize=not (quick or small_data))
            keep_programs_on_disk()
            jax.config.update("jax_enable_x64", True)
            study = Study(name, folder, sizes)
            with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):
                script(study, sizes)
            study.write()
            if not keep_progress:
                study.progress.unlink(missing_ok=True)
            print(f"{markdown(study.tables)}\nSee {folder / name}.png and .json")

        tyro.cli(run, args=flags)

    return main


def _write(path: Path, content: dict[str, Any]) -> None:
    """Write JSON with one line for each innermost named entry."""

    def text(node: Any, indent: str) -> str:
        if not isinstance(node, dict) or not node:
            return json.dumps(node, default=lambda array: np.asarray(array).tolist())
        inner = indent + "  "
        lines = [f"{inner}{json.dumps(name)}: {text(it, inner)}" for name, it in node.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

    write(path, text(content, "") + "\n")
