"""A model that was learned from a data frame reads its inputs by name."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl_recover as rr
from jaxrl_recover.inputs import match_columns
from jaxrl_recover.recovery.columns import by_position, with_columns
from tests.support import KEY, Line, Linear, gaussian

NAMES, OTHER = ("price", "ads", "day"), ["ads", "day", "price"]
X = gaussian(0, 30, 3)
TABLE, Y = pd.DataFrame(X, columns=NAMES), X @ [3, -1, 0.5]
ROWS = gaussian(1, 2, 3)
MODELS = [
    rr.Network([1, -1], ROWS),
    rr.DeepNetwork(ROWS, [0, 1], rr.Network([1, -1], np.eye(2))),
    rr.PowerSum([1, 2], ROWS, (2, 3)),
    rr.RidgePolynomial(np.arange(6), ROWS, 2),
    rr.DensePolynomial(np.arange(10), 3, 2),
    rr.DensePolynomial(np.arange(6), 3, 2, homogeneous=True),
]


def test_every_kind_of_named_input_is_put_in_order():
    table = TABLE[OTHER].assign(note="spare")
    for rows in (table, dict(table), table.to_dict("list"), table.to_records(), pd.DataFrame(X), X):
        np.testing.assert_array_equal(match_columns("x", rows, NAMES), X)
    for row in (table.iloc[0], dict(table.iloc[0]), next(table.itertuples()), pd.Series(X[0])):
        np.testing.assert_array_equal(match_columns("x", row, NAMES), X[0])
    np.testing.assert_array_equal(match_columns("x", pd.DataFrame(X)[[2, 0, 1]], tuple("012")), X)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (TABLE.rename(columns={"ads": "cost"}), r"lacks the columns \['ads'\]"),
        (TABLE.add_prefix("new_"), "lacks the columns"),
        (TABLE[[*OTHER, "ads"]], "some repeat"),
        (dict(TABLE) | {"ads": TABLE.ads.sort_values()}, "index in different orders"),
    ],
)
def test_names_that_do_not_match_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        match_columns("x", given, NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=lambda it: type(it).__name__)
def test_each_model_keeps_its_names_in_a_file_and_can_be_reordered(model, tmp_path):
    rr.save(tmp_path / "model", with_columns(model, NAMES))
    loaded = rr.load(tmp_path / "model")
    np.testing.assert_allclose(loaded(TABLE[OTHER]), model(X))
    np.testing.assert_allclose(by_position(loaded, tuple(OTHER))(X[:, [1, 2, 0]]), model(X))


@pytest.mark.slow
def test_fits_read_by_name():
    fit = rr.recover(KEY, rr.Polynomial(1), TABLE, Y)
    _, other = rr.select(KEY, [rr.Polynomial(1)], TABLE[OTHER], Y)
    np.testing.assert_allclose([fit.model(TABLE[OTHER]), other.model(TABLE)], [Y, Y])
    assert rr.parameter_error(fit.model, other.model) < 1e-12
    row = {"day": 2.0, "ads": 1.0, "price": 1.0}
    assert jax.jit(lambda fit, row: fit.model(row))(fit, row) == pytest.approx(3)
    assert fit.stderr(row) == 0


@pytest.mark.slow
def test_a_model_of_your_own_reads_by_name_and_shows_its_fields():
    model = rr.recover(KEY, Linear(), TABLE, Y).model
    np.testing.assert_allclose(model(TABLE[OTHER]), Y)
    assert rr.parameter_error(model, Line(model.weights)) == 0
