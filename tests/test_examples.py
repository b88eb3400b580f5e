"""The gallery's scripts, each of which checks its own answer and draws a figure."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(ROOT.glob("examples/*.py"))


def test_the_gallery_shows_every_script_with_its_figure():
    page = (ROOT / "docs" / "gallery.md").read_text()
    assert SCRIPTS
    for script in SCRIPTS:
        assert f"](../examples/{script.name})\n" in page
        assert f"](figures/{script.stem}.png)\n" in page


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_passes_its_checks_without_a_warning(script, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    # The other worker may be writing the entry. JAX then compiles its own.
    filters = "-Werror::UserWarning", "-Wignore:Error reading persistent compilation cache"
    command = [sys.executable, *filters, script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / f"{script.stem}.png").exists()
