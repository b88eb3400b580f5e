import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from jaxrl_recover import _jax
from scripts.compilation import compile_quickly, release_programs_if_many
from tests import shapes

PROGRAMS = str(Path(__file__).parents[1] / ".pytest_cache" / "programs")

# The key tests also pass as users run the library: in float32 and optimised, and here strictly too.
AS_USERS = bool(os.environ.get("AS_USERS"))

if not AS_USERS:
    compile_quickly(optimize=False)
_jax.keep_programs_on_disk(PROGRAMS)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", PROGRAMS)  # For child processes.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
jax.config.update("jax_enable_x64", not AS_USERS)
jax.config.update("jax_numpy_dtype_promotion", "strict" if AS_USERS else "standard")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
shapes.install("jaxrl_recover")


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    # Or earlier files would decide when programs are dropped, amid a test that counts them.
    _jax._PROGRAMS.releases.clear()
    yield
    release_programs_if_many()


@pytest.fixture
def unchecked():
    """For a test of where a warning points."""
    with shapes.unchecked():
        yield


def pytest_runtest_setup(item):
    if not AS_USERS:
        compile_quickly(optimize=item.get_closest_marker("optimized") is not None)
