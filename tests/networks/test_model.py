import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from tests.support import ACTIVATIONS, gaussian, predict, teacher


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_network_matches_numpy_on_any_leading_shape(activation):
    network, x = teacher(0, 4, 3, activation, bias=True), gaussian(0, 2, 5, 4)
    np.testing.assert_allclose(network(x), predict(network, x), rtol=1e-12)
    assert network(x[0, 0]).shape == ()


def test_lists_and_integers_work_and_nan_shows():
    network = rr.Network([1, -1], [[1, 2], [0, 1]], b=[0, 1], c=[3])
    assert network([1, 1]) == 3 - 2 + 3
    assert np.isnan(network([np.nan, 1]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1], [1, 2]), r"w must have shape \(k, d\)"),
        (([1, 1], [[1, 2]]), "v must have shape"),
        (([1], [[1, 2]], [0, 0]), "b must have shape"),
        (([1], [[1, np.nan]]), "w must be finite"),
    ],
)
def test_bad_parameters_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        rr.Network(*arguments)


def test_wrong_input_length_is_named():
    with pytest.raises(ValueError, match=r"x must have shape \(..., 4\)"):
        teacher(0, 4, 3)(np.ones(5))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@given(order=st.permutations(range(3)), flips=st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_parameter_error_is_zero_exactly_when_the_function_is_the_same(activation, order, flips):
    truth, flips, order = teacher(0, 4, 3, activation, bias=True), np.array(flips), np.array(order)
    x = gaussian(0, 50, 4)
    for v in (truth.v, flips * truth.v):
        w, b = flips[:, None] * truth.w, flips * truth.b
        other = rr.Network(v[order], w[order], b[order], truth.c, activation)
        same_function = np.allclose(predict(other, x), predict(truth, x))
        assert (rr.parameter_error(other, truth) < 1e-14) == same_function


def test_parameter_error_is_relative_and_ignores_zero_units_and_the_size_of_v():
    truth = rr.Network([1, -1], [[3, 0], [0, 4]])
    assert rr.parameter_error(rr.Network([-1, 1], [[0, 4], [3, 1]]), truth) == pytest.approx(1 / 5)
    assert rr.parameter_error(rr.Network([3, -2, 1], [[1, 0], [0, 2], [0, 0]]), truth) == 0


def test_quadratic_is_compared_up_to_rotation():
    w, rotation = gaussian(0, 2, 4), np.array([[0.6, 0.8], [-0.8, 0.6]])
    first, second = (
        rr.Network([1, 1], rows, activation=rr.monomial(2)) for rows in (w, rotation @ w)
    )
    assert rr.parameter_error(first, second) < 1e-14


@pytest.mark.slow
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize(("dim", "width"), [(5, 3), (3, 3)])
def test_dimension_is_the_rank_of_the_jacobian(dim, width, activation, bias):
    network, x = teacher(0, dim, width, activation, bias), gaussian(0, 400, dim)
    blocks = jax.tree.leaves(jax.jacfwd(lambda it: it(x))(network))
    rank = np.linalg.matrix_rank(np.hstack([block.reshape(400, -1) for block in blocks]))
    assert rr.TwoLayer(width, activation, bias).dimension(dim) == rank


@pytest.mark.parametrize(
    ("width", "error", "message"),
    [(0, ValueError, "width must be at least 1"), (2.5, TypeError, "width must be an integer")],
)
def test_bad_width_is_named(width, error, message):
    with pytest.raises(error, match=message):
        rr.TwoLayer(width)


@pytest.mark.parametrize(("dim", "width", "degree"), [(3, 5, 4), (5, 7, 3)])
def test_dimension_in_the_defective_cases(dim, width, degree):
    x, w = gaussian(0, 100, dim), gaussian(1, width, dim)
    jacobian = ((x @ w.T)[:, :, None] ** (degree - 1) * x[:, None]).reshape(100, -1)
    rank = np.linalg.matrix_rank(jacobian)
    assert rr.TwoLayer(width, rr.monomial(degree)).dimension(dim) == rank == width * dim - 1
