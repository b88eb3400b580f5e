import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import PolynomialFeatures

import jaxrl_recover as rr
from tests.support import KEY, gaussian, largest_array, relative_error


def design(x, degree, homogeneous=False):
    return PolynomialFeatures(
        (degree * homogeneous, degree), include_bias=not homogeneous
    ).fit_transform(x)


@pytest.mark.parametrize(
    ("dim", "degree", "homogeneous"), list(itertools.product((1, 3), (1, 2, 5), (False, True)))
)
def test_monomials_are_scikit_learns(dim, degree, homogeneous):
    x = gaussian(0, 7, dim)
    columns = design(x, degree, homogeneous)
    assert rr.Polynomial(degree, homogeneous).dimension(dim) == columns.shape[1]
    model = rr.DensePolynomial(gaussian(1, columns.shape[1]), dim, degree, homogeneous)
    np.testing.assert_allclose(jax.jit(lambda: model(x))(), columns @ model.coefficients)
    np.testing.assert_allclose(np.prod(x[:, None] ** model.exponents, axis=-1), columns)


@pytest.mark.slow
@given(st.integers(0, 999), st.sampled_from([1e-9, 1, 1e9]), st.sampled_from([0, 3]), st.booleans())
def test_exact_from_2d_samples(seed, scale, shift, uneven):
    units = np.logspace(-3, 3, 4) ** uneven
    x, fresh, truth = (
        gaussian(seed, 70, 4) + shift,
        gaussian(1000, 70, 4) + shift,
        gaussian(seed, 35),
    )
    fit = rr.recover(KEY, rr.Polynomial(3), x * units, scale * design(x, 3) @ truth)
    assert fit.status == rr.Status.EXACT
    assert relative_error(fit.model(fresh * units), scale * design(fresh, 3) @ truth) < 1e-11


@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
@pytest.mark.key
def test_verdicts_on_a_batch_in_float32():
    x = np.stack([gaussian(0, 30, 4)] * 4)
    x[1, :, 3] = x[1, :, 0] - x[1, :, 1]
    x[2] /= np.linalg.norm(x[2], axis=1, keepdims=True)  # On a sphere, |x|^2 passes for 1.
    y = np.stack([design(rows, 2) @ gaussian(1, 15) for rows in x])
    y[3] += 0.01 * x[3, :, 0] ** 3
    fits = jax.vmap(lambda x, y: rr.recover(KEY, rr.Polynomial(2), x, y))(
        x.astype("float32"), y.astype("float32")
    )
    names = [rr.Status(status).name for status in fits.status.tolist()]
    assert names == ["EXACT", "UNDERDETERMINED", "UNDERDETERMINED", "MISFIT"]
    np.testing.assert_allclose(fits.model.coefficients[0], gaussian(1, 15), atol=1e-5)
    least_squares = np.linalg.lstsq(design(x[3], 2), y[3])[0]
    np.testing.assert_allclose(fits.model.coefficients[3], least_squares, atol=1e-4)


@pytest.mark.slow
def test_noisy_fit_is_least_squares_and_can_be_saved(tmp_path):
    x = gaussian(0, 2000, 3)
    y = design(x, 2) @ gaussian(1, 10) + gaussian(2, 2000)
    family, fit = rr.select(KEY, [rr.Polynomial(2), rr.Polynomial(40)], x, y, noisy=True)
    assert fit.status == rr.Status.NOISY
    np.testing.assert_allclose(
        fit.model.coefficients, np.linalg.lstsq(design(x, 2), y)[0], atol=1e-3
    )
    rr.save(tmp_path / "fit", (family, fit))
    loaded_family, loaded = rr.load(tmp_path / "fit")
    assert loaded_family == rr.Polynomial(2)
    assert rr.parameter_error(loaded.model, fit.model) == 0


def test_memory_does_not_grow_as_samples_times_coefficients():
    x = jax.ShapeDtypeStruct((200_000, 30), float)
    size = largest_array(lambda x: rr.recover(KEY, rr.Polynomial(2), x, x[:, 0]).model, x)
    assert size <= 2 * x.size


def test_a_family_too_large_to_hold_is_refused():
    assert rr.Polynomial(4).dimension(32) == 58_905
    with pytest.raises(ValueError, match=r"58,905 coefficients.*LowRank or Ridge"):
        rr.recover(KEY, rr.Polynomial(4), np.ones((5, 32)), np.ones(5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rr.Polynomial(0), "degree must be at least 1"),
        (lambda: rr.Polynomial(2, "yes"), "homogeneous must be True or False"),
        (lambda: rr.DensePolynomial([1, 2], 2, 1), r"coefficients must have shape \(3,\)"),
        (lambda: rr.DensePolynomial([1, 2], 1, 1)([1, 2]), r"x must have shape \(..., 1\)"),
        (lambda: rr.recover(KEY, rr.Polynomial(1), [[1]], [1], method="paper"), "method for"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
