import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float

import jaxrl_recover as rr
from tests.shapes import checked


@checked
def column_sums(x: Float[Array, "n d"], y: Float[Array, " n"] | None) -> tuple[Float[Array, " d"]]:
    return (jnp.sum(jnp.asarray(x), axis=0 if y is None else 1),)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_arrays_of_the_wrong_shape_or_kind_are_caught(transform):
    run, x = transform(column_sums), np.ones((3, 2))
    np.testing.assert_array_equal(run(x, None)[0], [3, 3])
    for arguments, name in [((x, x[0]), "y"), ((x, x[:, 0]), "return"), ((x > 0, None), "x")]:
        with pytest.raises(AssertionError, match=f"column_sums: {name} is not"):
            run(*arguments)


def test_the_package_is_checked():
    assert rr.numerics.curve.extend_curve.__code__.co_filename.endswith("shapes.py")
