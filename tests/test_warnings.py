import jax
import pytest

from jaxrl_recover._warnings import warn


@pytest.mark.parametrize(
    "call", [lambda: warn("careful", FutureWarning), lambda: jax.tree.map(warn, "careful")]
)
def test_a_warning_points_at_the_first_line_outside_the_package_and_jax(call):
    with pytest.warns(Warning, match="careful") as caught:
        call()
    assert (caught[0].filename, caught[0].lineno) == (__file__, call.__code__.co_firstlineno)
