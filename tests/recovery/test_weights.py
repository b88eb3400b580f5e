import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover.recovery.weights import refill
from tests.support import KEY, gaussian

LINE = rr.Polynomial(1)
X = np.asarray(gaussian(0, 600, 3))
DESIGN = np.column_stack([np.ones(600), X])


def weighted_predictions(y, weights):
    roots = np.sqrt(weights)
    return DESIGN @ np.linalg.lstsq(DESIGN * roots[:, None], y * roots)[0]


@given(st.lists(st.sampled_from([0.0, 0.5, 3.0]), min_size=7, max_size=7).filter(any))
def test_each_row_of_positive_weight_is_kept_once_and_the_rest_are_its_copies(weights):
    rows, weights = np.arange(7.0), np.array(weights)
    x, y, found = refill(rows[:, None], rows, weights)
    assert x[:, 0].tolist() == y.tolist() and set(y.tolist()) == set(rows[weights > 0])
    assert y[found.original].tolist() == rows[weights > 0].tolist()
    np.testing.assert_allclose(
        found.precisions / weights[y.astype(int)], found.precisions[0] / weights[int(y[0])]
    )
    assert found.copies == pytest.approx(np.sum(np.bincount(y.astype(int)) ** 2) / 7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:MISFIT")
def test_labels_that_cannot_be_matched_get_weighted_least_squares():
    y, weights = X[:, 0] ** 3, np.exp(X[:, 0]) * (X[:, 1] < 1)
    fit = rr.recover(KEY, LINE, X, y, weights=weights)
    expected = weighted_predictions(y, weights)
    np.testing.assert_allclose(fit.model(X), expected, atol=1e-5)
    assert fit.status == rr.Status.MISFIT and fit.queries == np.sum(weights > 0)
    assert fit.residual == pytest.approx((weights @ (expected - y) ** 2 / (weights @ y**2)) ** 0.5)


@pytest.mark.slow
def test_a_row_of_weight_zero_may_hold_anything_and_weights_come_in_any_form():
    x, y, kept = X.copy(), X[:, 0] + 2, np.arange(600) % 3 > 0
    x[0], y[3], y[6] = np.nan, np.inf, 99
    for weights in (kept, kept.astype(int).tolist(), pd.Series(1e200 * kept)):
        fit = rr.recover(KEY, LINE, x, y, weights=weights)
        assert fit.ok and fit.queries == 400
        np.testing.assert_allclose(fit.model(X), X[:, 0] + 2, atol=1e-12)
    assert rr.select(KEY, [LINE], x, y, weights=kept)[1].queries == 400


@pytest.mark.slow
@pytest.mark.parametrize("kept", [150, 400])
def test_noisy_fits_have_the_estimate_and_the_errors_of_weighted_least_squares(kept):
    rng = np.random.default_rng(kept)
    precisions = rng.choice([1.0, 25.0], 600)
    weights, ratios = precisions * (rng.permutation(600) < kept), []
    covariance = np.linalg.inv(DESIGN.T * weights @ DESIGN)
    stderr = np.sqrt(np.sum(DESIGN @ covariance * DESIGN, axis=1))
    for _ in range(20):
        y = X[:, 0] + rng.normal(size=600) / precisions**0.5
        fit = rr.recover(KEY, LINE, X, y, noisy=True, weights=weights)
        assert np.max(abs(fit.model(X) - weighted_predictions(y, weights)) / stderr) < 0.5
        ratios.append(np.mean(fit.stderr(X) / stderr))
    assert np.mean(ratios) == pytest.approx(1, abs=0.1)
    with pytest.warns(rr.RecoveryWarning, match="MISFIT"):
        rr.recover(KEY, LINE, X, y + 5 * X[:, 1] ** 2, noisy=True, weights=weights)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (-np.arange(600), "not be negative, got -1 for row 1"),
        (np.zeros(600), "all zero"),
        (np.full(600, np.nan), "weights"),
        (np.ones(5), r"shape \(600,\)"),
    ],
)
def test_unusable_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        rr.recover(KEY, LINE, X, X[:, 0], weights=weights)
