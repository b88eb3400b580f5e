import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY, Line, gaussian, samples, teacher

FAMILY = rr.TwoLayer(4)
TRUTH, X, Y = samples(0, 10, 4, 120)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1, 0, 2]])
def test_a_near_start_is_refined_in_place(order):
    v, w = TRUTH.v[np.array(order)], TRUTH.w[np.array(order)]
    start = rr.Network(2 * v, np.float32(w / 2 + 0.02 * gaussian(1, 4, 10)))
    fit = rr.recover(KEY, FAMILY, X, Y, start=start)
    assert fit.ok
    np.testing.assert_array_equal(fit.model.v, v)
    np.testing.assert_allclose(fit.model.w, w, atol=1e-12)


def test_a_useless_start_falls_back_on_the_search():
    fit = rr.recover(KEY, FAMILY, X, Y, start=teacher(5, 10, 1))
    assert fit.ok
    assert rr.parameter_error(fit.model, TRUTH) < 1e-10


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"start": teacher(0, 10, 5)}, ValueError),
        ({"start": teacher(0, 9, 4)}, ValueError),
        ({"start": teacher(0, 10, 4, bias=True)}, ValueError),
        ({"start": teacher(0, 10, 4, "abs")}, ValueError),
        ({"start": Line(np.ones(10))}, TypeError),
    ],
)
def test_a_start_outside_the_family_is_named(options, error):
    with pytest.raises(error, match="start"):
        rr.recover(KEY, FAMILY, X, Y, **options)
