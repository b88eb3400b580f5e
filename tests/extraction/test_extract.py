import itertools
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPRegressor

import jaxrl_recover as rr
from jaxrl_recover.extraction import extract, subspace
from jaxrl_recover.extraction.oracle import ExtractionSettings, Oracle
from tests.polynomials.teachers import random_power_sum, random_ridge
from tests.support import KEY, Linear, by_precision, gaussian, predict, relative_error, teacher

DIM, WIDTH = 300, 3
RELU, BIASED = rr.TwoLayer(WIDTH), rr.TwoLayer(WIDTH, bias=True)


class Counted:
    def __init__(self, function):
        self.function = function if not isinstance(function, rr.Network) else as_oracle(function)
        self.batches, self.longest = [], 0

    def __call__(self, x):
        assert type(x) is np.ndarray
        self.batches.append(len(x))
        self.longest = max(self.longest, np.linalg.norm(x, axis=1).max())
        return self.function(x)


def as_oracle(network):
    return lambda x: predict(network, x)


def extract_exactly(family, function, dim=DIM, error=1e-9, deviation=1.0, key=KEY, **options):
    oracle = Counted(function)
    fit = rr.extract(key, family, oracle, dim, **options)
    x = deviation * gaussian(7, 2000, dim)
    assert fit.status == rr.Status.EXACT
    assert relative_error(fit.model(x), oracle.function(x)) < error
    assert fit.queries == sum(oracle.batches)
    return fit, oracle


def extract_and_fail(status, message, function, family=RELU, **options):
    oracle = Counted(function)
    with pytest.warns(rr.RecoveryWarning, match=message):
        fit = rr.extract(KEY, family, oracle, DIM, **options)
    assert fit.status == status
    assert fit.queries == sum(oracle.batches)
    assert fit.model.w.shape == (WIDTH, DIM)
    return fit


def use_attempts(monkeypatch, *sample_factors):
    """Spare a test the programs and the long searches of the later attempts' larger cores."""
    chosen = ExtractionSettings(sample_factors=sample_factors)
    monkeypatch.setattr(extract, "Oracle", partial(Oracle, settings=chosen))


@pytest.mark.key
def test_a_relu_network_from_about_one_query_a_weight():
    fit, _ = extract_exactly(RELU, teacher(0, DIM, WIDTH), error=by_precision(1e-9, 1e-4))
    assert fit.queries < DIM * WIDTH + 1200


@pytest.mark.slow
@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([WIDTH, 10, DIM]), st.integers(-30, 30))
def test_relu_weights_from_about_one_query_each(seed, live_columns, exponent):
    small = teacher(seed, live_columns, WIDTH)
    w = 10.0**exponent * np.pad(small.w, ((0, 0), (DIM - live_columns, 0)))
    truth = rr.Network(small.v, w)
    fit, oracle = extract_exactly(RELU, truth, key=jax.random.key(seed))
    assert rr.parameter_error(fit.model, truth) < 1e-10
    assert fit.queries < DIM * WIDTH + 1200
    assert len(oracle.batches) < 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "bias"),
    [("relu", True), ("squared_relu", False), ("abs", True), (rr.monomial(2), True)],
)
def test_activations_and_biases(activation, bias):
    truth = teacher(1, DIM, WIDTH, activation, bias)
    fit, _ = extract_exactly(rr.TwoLayer(WIDTH, activation, bias), truth)
    assert fit.queries < 1.7 * DIM * WIDTH


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "function", "cost"),
    [
        (rr.LowRank((4, 3, 2, 1), True), random_power_sum(0, DIM, (4, 3, 2, 1), 2.0), 1.2),
        (rr.Ridge(3, 3), random_ridge(0, DIM, 3, 3), 1.25),
        (rr.Ridge(3, 3), random_ridge(0, DIM, 1, 2), 0.6),
    ],
)
def test_polynomials(family, function, cost):
    fit, _ = extract_exactly(family, function)
    assert fit.queries < cost * family.dimension(DIM)


ROWS = np.asarray(teacher(2, DIM, WIDTH).w)
DEGENERATE = {
    "a spare unit": ([1, -1], ROWS[:2], [0.5, 0]),
    "opposite rows": ([1, 1, -1], [ROWS[0], -ROWS[0], ROWS[1]], [0, 0, 1]),
    "parallel kinks": ([1, -1, 1], [ROWS[0], ROWS[0], ROWS[1]], [1, -1, 0]),
    "dependent rows": ([1, 1, -1], [ROWS[0], ROWS[1], ROWS[0] + ROWS[1]], [0, 0, 0]),
    "a faint unit": ([1, -1, 1], ROWS * [[1], [1], [1e-4]], [0, 0, 0]),
    "a rare unit": ([1, -1, 1], ROWS, [0, 0, -4 * np.linalg.norm(ROWS[2])]),
    "a unit that is always on": ([1, -1, 1], ROWS, [0, 0, 1e3]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_teachers(name):
    truth = rr.Network(*DEGENERATE[name], 0.5)
    extract_exactly(BIASED, truth, deviation=3.0)


@pytest.mark.slow
def test_a_flat_function_needs_no_extension():
    fit = rr.extract(KEY, BIASED, lambda x: np.full(len(x), 2), DIM)
    assert fit.ok
    assert fit.queries < DIM * WIDTH
    np.testing.assert_allclose(fit.model(gaussian(0, 5, DIM)), 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_trained_network_from_its_predict_alone():
    images, digits = load_digits(return_X_y=True)
    trained = MLPRegressor(hidden_layer_sizes=(WIDTH,), max_iter=60, random_state=0)
    trained.fit(images / 16, digits)
    fit, _ = extract_exactly(BIASED, trained.predict, 64)
    np.testing.assert_allclose(fit.model(images / 16), trained.predict(images / 16), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 5])
def test_a_users_family_is_recovered_from_random_queries(dim):
    fit, oracle = extract_exactly(Linear(), lambda x: x @ np.arange(1, dim + 1), dim, radius=0.5)
    np.testing.assert_allclose(fit.model.weights, np.arange(1, dim + 1))
    assert oracle.longest <= 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("family", "radius"), [(RELU, 1e-3), (BIASED, 20.0)])
def test_queries_stay_within_the_radius(family, radius):
    truth = teacher(3, DIM, WIDTH, bias=family.bias)
    fit, oracle = extract_exactly(family, truth, radius=radius)
    assert oracle.longest <= radius
    assert rr.parameter_error(fit.model, truth) < 1e-9


@pytest.mark.slow
def test_a_radius_that_could_hide_a_kink_is_not_ok(monkeypatch):
    use_attempts(monkeypatch, 1, 1, 1, 1)
    # Queries have a deviation of 0.1 along a unit row, so none crosses the last kink.
    truth = rr.Network([1, -1, 1], ROWS, [0, 0, -0.5 * np.linalg.norm(ROWS[2])])
    fit = extract_and_fail(rr.Status.UNDERDETERMINED, "widen the radius", truth, BIASED, radius=2)
    assert fit.residual < 1e-9


@pytest.mark.slow
def test_scale_reaches_kinks_far_from_the_origin():
    near = teacher(3, DIM, WIDTH, bias=True)
    extract_exactly(BIASED, rr.Network(near.v, near.w, 1e4 * near.b), deviation=1e4, scale=1e4)


def test_batches_are_bounded_and_do_not_change_the_answer():
    truth = teacher(4, DIM, WIDTH)
    whole, _ = extract_exactly(RELU, truth)
    pieces, oracle = extract_exactly(RELU, truth, batch_size=100)
    assert max(oracle.batches) == 100
    np.testing.assert_allclose(pieces.model.w, whole.model.w, atol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1, 200, 800])
def test_a_budget_that_is_too_small_is_kept(budget):
    fit = extract_and_fail(rr.Status.BUDGET_SPENT, "budget", teacher(4, DIM, WIDTH), budget=budget)
    assert fit.queries <= budget
    assert not fit.residual < 0.1


@pytest.mark.slow
def test_a_tight_budget_shrinks_the_core():
    checks = extract.count_checks(RELU, extract.blank_model(RELU, DIM, float), DIM, float)
    size = 2 * WIDTH + 8
    budget = checks + WIDTH * (DIM - size + 2) + 2 * RELU.dimension(size) + 48  # The least core.
    fit, _ = extract_exactly(RELU, teacher(4, DIM, WIDTH), budget=budget)
    assert fit.queries <= budget < 1200


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "squared_relu"])
def test_differences_that_cross_a_kink_are_taken_again(monkeypatch, activation):
    choose_step = subspace.choose_step

    def too_long(*arguments):
        step, error = choose_step(*arguments)
        return 4 * step, error

    monkeypatch.setattr(subspace, "choose_step", too_long)
    fit, oracle = extract_exactly(
        rr.TwoLayer(WIDTH, activation), teacher(5, DIM, WIDTH, activation)
    )
    assert len(oracle.batches) > 5
    assert fit.queries < 2 * DIM * WIDTH


@pytest.mark.slow
def test_an_unlucky_core_is_drawn_again(monkeypatch):
    recover, calls = subspace.fit_outputs, itertools.count()

    def unlucky(key, family, x, y, *rest):
        return recover(key, family, x, y + (next(calls) == 0) * x[:, 0] ** 2, *rest)

    monkeypatch.setattr(subspace, "fit_outputs", unlucky)
    extract_exactly(RELU, teacher(5, DIM, WIDTH))
    assert next(calls) == 2


@pytest.mark.slow
def test_fresh_queries_catch_a_wrong_extension(monkeypatch):
    extend, calls = subspace._extend, itertools.count()
    monkeypatch.setattr(subspace, "_extend", lambda *it: extend(*it) + 1e-7 * (next(calls) == 0))
    extract_exactly(RELU, teacher(5, DIM, WIDTH), error=1e-11)
    assert next(calls) == 2


@pytest.mark.slow
def test_a_noisy_oracle_is_told_early_and_sent_to_recover():
    truth, rng = teacher(6, DIM, WIDTH), np.random.default_rng(0)
    fit = extract_and_fail(
        rr.Status.MISFIT, "rr.recover", lambda x: predict(truth, x) + 1e-7 * rng.normal(size=len(x))
    )
    assert fit.queries < DIM * WIDTH
    with pytest.raises(rr.RecoveryError, match="recover"):
        fit.check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [lambda x: 1e-5 * np.maximum(x[:, 0], 0), lambda x: 1e-5 * np.tanh(x[:, 0] * x[:, 1])],
)
def test_an_oracle_outside_the_family_is_not_ok(fault, monkeypatch):
    use_attempts(monkeypatch, 1, 4)
    truth = teacher(6, DIM, WIDTH)
    fit = extract_and_fail(rr.Status.MISFIT, "outside", lambda x: predict(truth, x) + fault(x))
    assert rr.parameter_error(fit.model, truth) < 1e-2


@pytest.mark.slow
def test_an_output_that_is_rarely_clipped_is_not_ok(monkeypatch):
    use_attempts(monkeypatch, 1, 4)
    truth = teacher(6, DIM, WIDTH)
    limit = np.quantile(np.abs(predict(truth, gaussian(0, 20_000, DIM))), 0.9995)
    extract_and_fail(rr.Status.MISFIT, "outside", lambda x: predict(truth, x).clip(-limit, limit))


@pytest.mark.slow
def test_nearly_parallel_units_get_more_samples():
    extract_exactly(RELU, rr.Network([1, 1, -1], [ROWS[0], ROWS[0] + 0.03 * ROWS[1], ROWS[2]]))


@pytest.mark.parametrize("good_calls", [0, 2, 3])
def test_a_nan_answer_is_a_status(good_calls):
    truth, calls = teacher(6, DIM, WIDTH), itertools.count()
    extract_and_fail(
        rr.Status.NON_FINITE,
        "answered NaN",
        lambda x: predict(truth, x) * (1 if next(calls) < good_calls else np.nan),
    )


@pytest.mark.slow
def test_a_float32_oracle_gives_a_float32_model():
    truth = teacher(7, DIM, WIDTH)
    fit, _ = extract_exactly(RELU, lambda x: predict(truth, x).astype("float32"), error=1e-4)
    assert fit.model.w.dtype == fit.residual.dtype == np.float32


def test_an_oracle_may_answer_in_lists_and_overwrite_its_input():
    truth = teacher(7, DIM, WIDTH)

    def untidy(x):
        answer = predict(truth, x)[:, None].tolist()
        x[:] = 0
        return answer

    assert rr.parameter_error(rr.extract(KEY, RELU, untidy, DIM).model, truth) < 1e-10


def test_the_oracles_exception_arrives_as_it_was_raised():
    with pytest.raises(ZeroDivisionError):
        rr.extract(KEY, RELU, lambda x: 1 / 0, DIM)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"oracle": None}, TypeError, "oracle must be a function"),
        ({"oracle": lambda x: None}, TypeError, "returned None"),
        ({"oracle": lambda x: x}, ValueError, r"oracle must map \d+ queries"),
        ({"oracle": lambda x: 1j * x[:, 0]}, TypeError, "real numbers"),
        ({"dim": 0}, ValueError, "dim must be at least 1"),
        ({"radius": 0}, ValueError, "radius must be positive"),
        ({"scale": np.inf}, ValueError, "scale must be finite"),
        ({"budget": 0.5}, TypeError, "budget must be an integer"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"tolerance": 2}, ValueError, "tolerance"),
        ({"family": rr.Polynomial(3)}, ValueError, "limit"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"family": RELU, "oracle": lambda x: pytest.fail("queried"), "dim": DIM}
    with pytest.raises(error, match=message):
        rr.extract(KEY, **(arguments | changes))


def test_it_refuses_to_be_traced():
    with pytest.raises(TypeError, match="driven from the host"):
        jax.jit(lambda: rr.extract(KEY, RELU, np.sum, DIM))()
