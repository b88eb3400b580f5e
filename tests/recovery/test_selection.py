import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.recovery.shared import CLEAN_Y, COUNT, NOISY_X, X, Y, as_floats
from tests.support import KEY, Linear, gaussian, samples

FAMILIES = [rr.TwoLayer(4), rr.TwoLayer(3), Linear()]


@pytest.mark.parametrize(
    ("x", "y", "sigma"),
    [
        pytest.param(X, Y, 0, id="exact", marks=pytest.mark.key),
        pytest.param(NOISY_X, CLEAN_Y, 0.1, id="noisy", marks=pytest.mark.slow),
    ],
)
def test_picks_the_smallest_family_that_explains_the_data(x, y, sigma):
    noise = sigma * gaussian(1, len(y))
    for labels, expected in ((y, rr.TwoLayer(3)), (x[:, 0], Linear())):
        family, fit = rr.select(KEY, FAMILIES, *as_floats(x, labels + noise), noisy=sigma > 0)
        assert family == expected
        assert fit.ok


@pytest.mark.slow
def test_returns_the_closest_with_one_warning_if_none_explains_it():
    _, x, y = samples(0, 6, 5, COUNT)
    with pytest.warns(rr.RecoveryWarning, match="No family explains") as caught:
        family, fit = rr.select(KEY, FAMILIES[1:], x, y)
    assert len(caught) == 1
    assert family == rr.TwoLayer(3)
    assert not fit.ok


def test_misuse_is_named():
    x = gaussian(0, COUNT, 6)
    with pytest.raises(ValueError, match="families must hold"):
        rr.select(KEY, [], x, x[:, 0])
    with pytest.raises(TypeError, match="families must be a list"):
        rr.select(KEY, Linear(), x, x[:, 0])
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda y: rr.select(KEY, [Linear()], x, y)[1])(np.ones(COUNT))
