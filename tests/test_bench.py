"""The benchmarks' harness, and that every script still imports."""

import importlib
import math
import pkgutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scripts
from scripts.bench import harness
from scripts.bench.__main__ import BENCHMARKS

MODULES = [module.name for module in pkgutil.walk_packages(scripts.__path__, "scripts.")]


def test_every_script_imports():
    assert "scripts.bench.speed" in MODULES
    for name in MODULES:
        importlib.import_module(name)


def test_the_whole_run_leaves_out_no_script():
    sources = {path.stem: path.read_text() for path in Path(harness.__file__).parent.glob("*.py")}
    runnable = {name for name, text in sources.items() if '\nif __name__ == "__main__"' in text}
    assert runnable - {"__main__", "device"} == set(BENCHMARKS)


def test_a_kept_result_is_measured_once(tmp_path):
    calls = []

    def measure(x):
        calls.append(x)
        return {"square": np.float32(x**2), "ok": np.True_, "gap": math.inf}

    found = [harness.kept(tmp_path / f"rows/a.{x}", measure, x) for x in (0.5, 0.25, 0.5)]
    assert calls == [0.5, 0.25]
    assert found[0] == found[2] == {"square": 0.25, "ok": True, "gap": math.inf}


def test_a_cost_lists_what_was_compiled():
    def triple(x):
        return 3 * x

    costs = [harness.measured(jax.jit(triple), x)[1] for x in [jnp.ones(3)] * 2]
    assert [cost.programs for cost in costs] == [["triple"], []]
    assert costs[0].seconds > 0 and costs[0].core_seconds > 0


def test_only_commands_that_have_not_passed_run_again(tmp_path, capsys):
    good, bad = tmp_path / "good.txt", tmp_path / "bad.txt"
    commands = {good: ["calendar", "2000", "1"], bad: ["calendar", "soon"]}
    for _ in range(2):
        assert harness.run_commands(commands) == [tmp_path / "bad.failed"]
    assert "January 2000" in good.read_text() and not bad.exists()
    printed = capsys.readouterr().out
    assert (printed.count("-m calendar 2000"), printed.count("-m calendar soon")) == (1, 2)


@pytest.mark.parametrize(
    ("flags", "expected"), [([], [1, "b"]), (["first-part", "--size", "3"], [3])]
)
def test_a_script_runs_one_part_or_all(flags, expected, monkeypatch, capsys):
    ran = []

    def first_part(size: int = 1):
        ran.append(size)

    def second():
        ran.append("b")

    monkeypatch.setattr("sys.argv", ["script", *flags])
    harness.run(first_part, second, float64=True)
    assert ran == expected
    assert f"jax {jax.__version__}" in capsys.readouterr().out
