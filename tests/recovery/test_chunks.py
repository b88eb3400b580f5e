import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.polynomials.wide import null_direction
from tests.recovery.shared import CLEAN_Y as Y
from tests.recovery.shared import FAMILY, TRUTH
from tests.recovery.shared import NOISY_COUNT as COUNT
from tests.recovery.shared import NOISY_X as X
from tests.support import (
    KEY,
    Linear,
    by_precision,
    compilations,
    gaussian,
    largest_array,
    predict,
    samples,
)

ROWS = 250


def chunks(x):
    return rr.Chunks.from_array(x, rows=ROWS)


@pytest.mark.slow
@pytest.mark.key
def test_a_mapped_file_gives_the_teacher_and_another_needs_no_compilation(tmp_path):
    x, y = (array.astype(by_precision("float64", "float32")) for array in (X, Y))
    np.save(tmp_path / "x.npy", x)
    fit = rr.recover(KEY, FAMILY, chunks(np.load(tmp_path / "x.npy", mmap_mode="r")), y, noisy=True)
    assert fit.status == rr.Status.EXACT
    assert rr.parameter_error(fit.model, TRUTH) < by_precision(1e-10, 1e-4)
    with compilations() as names:
        assert rr.recover(KEY, FAMILY, chunks(x[::-1]), y[::-1], noisy=True).ok
    assert not {"descend", "reweight", "_examine"} & set(names)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_noisy_fit_is_that_of_the_whole_array():
    _, x, y = samples(0, 10, 3, 4000)  # As in test_noise.py.
    y = y + 0.1 * np.exp(x[:, 0]) * gaussian(1, len(y))
    forms = x, rr.Chunks.from_array(x, rows=1500)
    whole, pieces = (rr.recover(KEY, FAMILY, form, y, noisy=True) for form in forms)
    assert pieces.status == rr.Status.NOISY
    assert rr.parameter_error(pieces.model, whole.model) < 1e-6
    np.testing.assert_allclose(pieces.stderr(x[:20]), whole.stderr(x[:20]), rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "status"),
    [
        (X[:, 1] + X[:, 2], rr.Status.UNDERDETERMINED),
        (np.where(np.arange(COUNT) == COUNT - 1, np.nan, X[:, 0]), rr.Status.NON_FINITE),
    ],
)
def test_the_verdict_reads_every_chunk(column, status):
    x = np.column_stack([column, X[:, 1:]])
    with pytest.warns(rr.RecoveryWarning):
        fit = rr.recover(KEY, FAMILY, chunks(x), predict(TRUTH, np.nan_to_num(x)), noisy=True)
    assert fit.status == status


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 5, 30])
def test_rows_and_their_statistics_do_not_depend_on_the_chunk_size(rows):
    def draw(key):
        return 100 + jax.random.uniform(key, (3,))

    x = rr.Chunks.from_key(KEY, 23, 3, draw=draw, rows=rows)
    whole = np.stack([draw(jax.random.fold_in(KEY, row)) for row in range(23)])
    np.testing.assert_allclose(x.map(lambda it: it), whole)
    whitening = jax.jit(lambda x: whiten(x, affine=True))(x)
    np.testing.assert_allclose(whitening.mean, whole.mean(axis=0))
    np.testing.assert_allclose(whitening.scale, whole.std(axis=0))
    np.testing.assert_allclose(
        whitening.factor, np.linalg.cholesky(np.corrcoef(whole.T)), atol=1e-9
    )


@pytest.mark.slow
def test_nothing_is_as_large_as_the_data():
    count, dim = 100_000, 4096

    def fit(key):
        x = rr.Chunks.from_key(key, count, dim, rows=100)
        return rr.recover(key, rr.TwoLayer(3, bias=True), x, jnp.ones(count), noisy=True)

    assert largest_array(fit, KEY) < min(count * dim / 30, dim**2)


def test_changes_that_are_only_in_memory_are_not_lost(tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="c")
    x[:] = 1
    assert np.all(chunks(x).map(lambda it: it) == 1)


def test_a_wide_polynomial_task_finds_a_missing_direction_without_a_square_array():
    x = gaussian(0, 1500, 600)
    assert not jax.jit(null_direction)(x, True).any()
    x[:, 0] = x[:, 1] + x[:, 2]
    direction = jax.jit(null_direction)(x, True)
    np.testing.assert_allclose(direction[:3] / direction[0], [1, -1, -1], atol=0.01)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rr.Chunks.from_array([1, 2]), ValueError, r"shape \(n, d\)"),
        (lambda: rr.Chunks.from_array(X * 1j), TypeError, "real numbers"),
        (lambda: rr.Chunks.from_array(X, rows=0), ValueError, "rows must be at least 1"),
        (lambda: rr.Chunks.from_key(KEY, 2**30, 3), ValueError, "at most"),
        (lambda: rr.Chunks.from_key(KEY, 5, 3, draw=jax.random.normal), ValueError, "draw must"),
        (lambda: rr.recover(KEY, FAMILY, chunks(X), Y[1:]), ValueError, "y must have shape"),
        (lambda: rr.recover(KEY, Linear(), chunks(X), Y), TypeError, "only for TwoLayer"),
        (lambda: rr.recover(KEY, FAMILY, chunks(X), Y, method="paper"), TypeError, "auto"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
