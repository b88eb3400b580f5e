import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.recovery.search import Options, fit_and_judge
from tests.recovery.shared import FAMILY, TRUTH, X, Y
from tests.support import KEY, Line, gaussian, teacher


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_a_near_start_is_refined_in_place(order):
    v, w = TRUTH.v[np.array(order)], TRUTH.w[np.array(order)]
    start = rr.Network(2 * v, np.float32(w / 2 + 0.02 * gaussian(1, 3, 6)))
    fit = rr.recover(KEY, FAMILY, X, Y, start=start)
    assert fit.ok
    np.testing.assert_array_equal(fit.model.v, v)
    np.testing.assert_allclose(fit.model.w, w, atol=1e-12)


@pytest.mark.slow
def test_a_useless_start_falls_back_on_the_search():
    fit = rr.recover(KEY, FAMILY, X, Y, start=teacher(5, 6, 1))
    assert fit.ok
    assert rr.parameter_error(fit.model, TRUTH) < 1e-10


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"start": teacher(0, 6, 4)}, ValueError),
        ({"start": teacher(0, 5, 3)}, ValueError),
        ({"start": teacher(0, 6, 3, bias=True)}, ValueError),
        ({"start": teacher(0, 6, 3, "abs")}, ValueError),
        ({"start": Line(np.ones(6))}, TypeError),
    ],
)
def test_a_start_outside_the_family_is_named(options, error):
    with pytest.raises(error, match="start"):
        rr.recover(KEY, FAMILY, X, Y, **options)


@pytest.mark.slow
@pytest.mark.parametrize("scales", [[2, -1, 0.01], [1, 0, -3], None])
def test_a_neighbouring_model_spares_the_descent_only_if_it_has_the_rows(scales):
    truth = teacher(7, 6, 3) if scales is None else rr.Network(scales, TRUTH.w)
    arguments = jnp.asarray(X), truth(X), np.asarray(1e-10), Options()
    fit = fit_and_judge(KEY, FAMILY, *arguments, warm_start=TRUTH)
    assert fit.ok
    assert rr.parameter_error(fit.model, truth) < 1e-10
    assert (fit.history["decomposition"][1][0] > 1e-10) == (scales is None)
