import doctest
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl_recover as rr

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL, *sorted(ROOT.glob("results/*.md"))]
MODULES = [rr, rr.viol, rr.envs, rr.baselines, rr.stages, rr.numerics, rr.convert, rr.plot]


def public(module):
    return {name: member for name in module.__all__ if callable(member := getattr(module, name))}


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def path_of(page):
    return str(page.relative_to(ROOT))


def run_python(*arguments, folder):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.fixture
def as_users_run_it(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("XLA_", "JAX_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)


@pytest.mark.slow
@pytest.mark.usefixtures("as_users_run_it")
def test_demo_learns_the_optimal_return(tmp_path):
    flags = ["--dim", "6", "--width", "2", "--horizon", "3", "--seed", "1"]
    result = run_python("-m", "jaxrl_recover", "demo", *flags, folder=tmp_path)
    assert result.returncode == 0, result.stderr
    learned, optimal, myopic = map(float, re.findall(r"return +(\S+)", result.stdout))
    assert learned == pytest.approx(optimal, rel=1e-8)
    assert myopic < optimal
    assert result.stdout.count("EXACT") == 3
    assert "3/3" in result.stderr
    assert list(tmp_path.glob("**/jaxrl_recover/*-cache")), "its programs are kept for the next run"


@pytest.mark.slow
@pytest.mark.usefixtures("as_users_run_it")
def test_demo_solves_the_shop_the_option_and_the_chain(tmp_path):
    result = run_python("-m", "jaxrl_recover", "demo-solve", folder=tmp_path)
    assert result.returncode == 0, result.stderr
    values, bounds, known = (
        np.array(re.findall(rf"^{name} +([-\d.]+)", result.stdout, re.MULTILINE), float)
        for name in ("value", "bound", "known")
    )
    np.testing.assert_allclose(known, [-174.75, -4.40, 26.156, -10.73], rtol=0.005)
    np.testing.assert_allclose([*values, *bounds], [*known, *known[:3]], rtol=0.01)


def test_demo_explains_a_bad_flag(tmp_path):
    result = run_python("-m", "jaxrl_recover", "demo", "--dim", "2", folder=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith("error: dim must be at least")


def test_import_changes_no_setting(tmp_path):
    code = "import jax; old = dict(jax.config.values); import jaxrl_recover; "
    code += "assert all(jax.config.values[name] == value for name, value in old.items())"
    assert run_python("-c", code, folder=tmp_path).returncode == 0


def test_no_two_classes_share_a_name():
    sources = (path.read_text() for path in ROOT.glob("jaxrl_recover/**/*.py"))
    names = Counter(name for text in sources for name in re.findall(r"(?m)^class _?(\w+)", text))
    assert "Simulator" in names and [name for name, count in names.items() if count > 1] == []


def test_status_numbers_are_fixed():
    names = "EXACT NOISY UNREFINED MISFIT UNDERDETERMINED NOT_CONVERGED NON_FINITE UNBOUNDED"
    names += " BUDGET_SPENT BAD_SIMULATOR"
    assert [rr.Status[name] for name in names.split()] == list(range(10))


@pytest.mark.parametrize("module", MODULES)
def test_the_reference_holds_everything_public(module):
    assert f"::: {module.__name__}\n" in (ROOT / "docs" / "reference.md").read_text()
    assert [name for name, member in public(module).items() if ">>> " not in member.__doc__] == []


@pytest.mark.slow
@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_examples_in_the_docstrings_print_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for name, member in public(module).items():
        given = {"jax": jax, "jnp": jax.numpy, "np": np, "rr": rr, "key": jax.random.key(0)}
        given["__name__"] = "example"
        runner.run(doctest.DocTestParser().get_doctest(member.__doc__, given, name, None, None))
    assert runner.failures == 0


def test_the_manual_stays_short():
    generated = re.compile("<!-- figures -->.*<!-- end -->", re.DOTALL)  # By `make gpu-check`.
    assert len(MANUAL) <= 16
    assert sum(len(generated.sub("", page.read_text()).split()) for page in MANUAL) <= 14_000


# Where they can, the pages use the docstrings' shapes and simulators, and so their programs.
@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=path_of)
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": page.stem}
    for block in python_blocks(page):
        exec(block, scope)


@pytest.mark.parametrize("page", PAGES, ids=path_of)
def test_links_in_the_docs_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ]
