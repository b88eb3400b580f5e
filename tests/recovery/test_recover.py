import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxrl_recover as rr
from tests.support import KEY, Linear

X = np.random.default_rng(0).integers(-5, 6, (30, 3))
WEIGHTS = [2, -1, 3]
Y = X @ WEIGHTS


@pytest.mark.parametrize(
    ("x", "y", "dtype"),
    [
        (X, Y, "float64"),
        (X.tolist(), Y.tolist(), "float64"),
        (X.astype(float).tolist(), Y[:, None], "float64"),
        (pd.DataFrame(X), pd.Series(Y), "float64"),
        (pd.DataFrame(X).astype("Int64"), pd.DataFrame(Y), "float64"),
        (np.asfortranarray(X, "float32"), Y, "float32"),
        (jnp.asarray(X, float), Y.astype("float32"), "float32"),
        (X.astype("float16"), Y.astype("float16"), "float32"),
    ],
)
def test_ordinary_input_just_works(x, y, dtype):
    fit = rr.recover(KEY, Linear(), x, y)
    assert fit.ok
    assert fit.queries == 30
    assert fit.status.dtype == np.int32
    assert fit.model.weights.dtype == dtype
    np.testing.assert_allclose(fit.model.weights, WEIGHTS, rtol=1e-5)


def with_entry(array, value):
    array = array.astype(float)
    array[4] = value
    return array


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[:, 0]}, ValueError, r"x must have shape \(n, d\)"),
        ({"x": X[:0], "y": Y[:0]}, ValueError, "x must have shape"),
        ({"y": Y[1:]}, ValueError, r"y must have shape \(30,\)"),
        ({"x": with_entry(X, np.nan)}, ValueError, r"x must be finite.*\(4, 0\)"),
        ({"y": jnp.asarray(with_entry(Y, np.inf))}, ValueError, r"y must be finite.*\(4,\)"),
        ({"y": np.ma.masked_greater(Y, 0)}, ValueError, "y has masked"),
        ({"x": [[1, 2], [3]]}, TypeError, "x must be a rectangular"),
        ({"x": X + 1j}, TypeError, "x must hold real"),
        ({"y": ["a"] * 30}, TypeError, "y must hold real"),
        ({"key": 0}, TypeError, "key must be"),
        ({"family": rr.TwoLayer}, TypeError, "family must be an instance"),
        ({"family": 3}, TypeError, "family must have"),
        ({"method": "newton"}, ValueError, "method must be one of"),
        ({"method": "paper"}, ValueError, 'method must be "auto"'),
        ({"noisy": 0.1}, TypeError, "noisy must be"),
        ({"tolerance": 0}, ValueError, "tolerance must be positive"),
        ({"tolerance": 1}, ValueError, "tolerance.*below 1"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        rr.recover(**{"key": KEY, "family": Linear(), "x": X, "y": Y, **changes})


def test_old_style_keys_work():
    assert rr.recover(jax.random.PRNGKey(0), Linear(), X, Y).ok


@pytest.mark.usefixtures("unchecked")
def test_float64_without_x64_warns_once_and_works_in_float32():
    with jax.enable_x64(False), pytest.warns(UserWarning, match="jax_enable_x64") as caught:
        fit = rr.recover(KEY, Linear(), X.astype(float), Y.astype(float))
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert fit.model.weights.dtype == np.float32
    assert fit.ok


def test_a_small_fit_keeps_blas_to_one_thread_and_then_restores_it():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen = []

    class Watching(Linear):
        def init(self, key, x, y):
            seen.append(threads())
            return super().init(key, x, y)

    rr.recover(KEY, Linear(), X, Y)  # This loads every BLAS that a fit uses.
    with threadpool_limits(2, user_api="blas"):
        assert rr.recover(KEY, Watching(), X, Y).ok
        assert 1 in seen[-1] and threads() == {2}
