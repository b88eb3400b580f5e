import gc

import jax
import pytest
from hypothesis import settings

from scripts.compilation import compile_quickly

compile_quickly()
jax.config.update("jax_enable_x64", True)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each holds memory maps, and a process that passes the kernel's limit on those crashes."""
    yield
    jax.clear_caches()
    gc.collect()
