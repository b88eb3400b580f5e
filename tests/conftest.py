import jax
import pytest
from hypothesis import settings

from scripts.compilation import compile_quickly, release_programs_if_many

compile_quickly(optimize=False)
jax.config.update("jax_enable_x64", True)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    yield
    release_programs_if_many()


def pytest_runtest_setup(item):
    compile_quickly(optimize=item.get_closest_marker("optimized") is not None)
