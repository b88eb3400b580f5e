import gc
import os

import jax
import pytest
from hypothesis import settings

# Most of the suite's time is compilation. `XLA_FLAGS= make test` compiles as users do.
_QUICK_COMPILATION = ["--xla_backend_optimization_level=0"]
if jax.__version_info__ < (0, 11):
    _QUICK_COMPILATION.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK_COMPILATION))
jax.config.update("jax_enable_x64", True)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each holds memory maps, and a process that passes the kernel's limit on those crashes."""
    yield
    jax.clear_caches()
    gc.collect()
