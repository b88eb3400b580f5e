import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover.polynomials.models import PowerSum
from tests.polynomials.teachers import (
    AWKWARD_INPUTS,
    DEFICIENT_INPUTS,
    assert_exact,
    assert_honest,
    error_on_fresh_inputs,
    orthonormal,
    power_sum,
    random_power_sum,
    repeated,
)
from tests.support import KEY, by_precision, gaussian

# Most tests share two families and one shape of data, and so two compilations.
DEGREES, DIM = (3, 2, 1, 3, 2, 4, 1), 6
MIXED = rr.LowRank(DEGREES, constant=True)
X = gaussian(0, 2 * MIXED.dimension(DIM), DIM)
TEACHER = random_power_sum(0, DIM, DEGREES, 0.5)
QUARTIC = rr.LowRank((4, 4, 4))


def in_ball(seed, radius):
    """2D points for `QUARTIC`: a sphere's first d of d + 2 coordinates are uniform in the ball."""
    x = gaussian(seed, 2 * QUARTIC.dimension(DIM), DIM + 2)
    return repeated(radius * (x / np.linalg.norm(x, axis=1, keepdims=True))[:, :DIM], len(X))


@pytest.mark.key
def test_a_sum_of_quartics_from_2d_samples():
    teacher = random_power_sum(0, DIM, QUARTIC.degrees)
    x = in_ball(0, 1).astype(by_precision("float64", "float32"))
    assert_exact(QUARTIC, lambda x: teacher(x).astype(x.dtype), x, by_precision(1e-9, 1e-4))


@pytest.mark.slow
@pytest.mark.optimized
@given(seed=st.integers(0, 999), scale=st.sampled_from([1e-9, 1, 1e9]))
def test_mixed_degrees_from_2d_samples(seed, scale):
    teacher = random_power_sum(seed, DIM, DEGREES, constant=seed % 3)
    assert_exact(MIXED, lambda x: scale * teacher(x), gaussian(seed, *X.shape))


@pytest.mark.parametrize("radius", [1e-6, 1, 1e3])
@pytest.mark.parametrize("weights", [(1, -0.5, 0.2), (-1, 1e-2, -1e-5)])
def test_quartics_from_a_ball(radius, weights):
    directions = orthonormal(np.random.default_rng(0), 3, DIM)
    fit = assert_exact(
        QUARTIC, power_sum(weights, directions, (4, 4, 4)), in_ball(0, radius), 1e-10
    )
    np.testing.assert_allclose(fit.model.weights, weights, rtol=1e-8)
    np.testing.assert_allclose(abs(fit.model.directions @ directions.T), np.eye(3), atol=1e-8)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("degrees", [(3,), (2, 4), (1, 3, 3), (2, 2), ()])
def test_surplus_terms_are_zero(degrees):
    model = assert_exact(MIXED, random_power_sum(1, DIM, degrees, 2.0), X).model
    assert sorted(np.array(DEGREES)[np.asarray(model.weights) != 0]) == sorted(degrees)


@pytest.mark.parametrize("seed", range(5))
def test_zero_labels(seed):
    assert not assert_exact(QUARTIC, lambda x: 0 * x[:, 0], in_ball(seed, 1)).model.weights.any()


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("kind", AWKWARD_INPUTS)
def test_awkward_inputs(kind):
    assert_exact(MIXED, TEACHER, AWKWARD_INPUTS[kind](X), 1e-7)


@pytest.mark.slow
@pytest.mark.optimized
def test_columns_in_very_different_units():
    units = np.logspace(-6, 6, DIM)
    assert_exact(MIXED, lambda x: TEACHER(x / units), X * units)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("kind", DEFICIENT_INPUTS)
@pytest.mark.parametrize("teacher", [TEACHER, lambda x: 1 + 0 * x[:, 0]], ids=["full", "constant"])
def test_deficient_inputs_are_underdetermined(kind, teacher):
    fit = assert_honest(MIXED, teacher, DEFICIENT_INPUTS[kind](X))
    assert fit.status == rr.Status.UNDERDETERMINED


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("degrees", [(4, 4), (5,)])
def test_a_teacher_outside_the_family_is_not_ok(degrees):
    assert not assert_honest(MIXED, random_power_sum(2, DIM, degrees), X).ok


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize(("gap", "cancelling"), [(1e-1, True), (1e-3, True), (1e-5, False)])
def test_nearly_parallel_terms(gap, cancelling):
    u, v = orthonormal(np.random.default_rng(0), 2, DIM)
    weights = np.array([1, -1]) / gap if cancelling else np.ones(2)
    assert_honest(MIXED, power_sum(weights, [u, u + gap * v], (3, 3)), X)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("spare", [-3, 0, 1, 3])
def test_few_distinct_samples(spare):
    fit = assert_honest(MIXED, TEACHER, repeated(X[: len(X) // 2 + spare], len(X)))
    assert spare > 0 or not fit.ok


@pytest.mark.slow
def test_float32_under_jit_and_vmap():
    cases = [((3, 3), 1, 1), ((3, 3), 1e9, 1), ((3, 3), 1e-9, 1), ((3, 3), 1, 1e-6), ((3,), 1, 1e3)]
    teachers = [random_power_sum(seed, 8, degrees) for seed, (degrees, _, _) in enumerate(cases)]
    x = np.array([radius * gaussian(0, 32, 8) for _, _, radius in cases], np.float32)
    y = np.array([case[1] * f(it) for case, f, it in zip(cases, teachers, x, strict=True)], x.dtype)
    recover = jax.jit(jax.vmap(lambda x, y: rr.recover(KEY, rr.LowRank((3, 3)), x, y)))
    assert np.all(recover(x, y * np.nan).status == rr.Status.NON_FINITE)
    fits = recover(x, y)
    assert fits.model.weights.dtype == np.float32
    assert fits.ok.all()
    for lane, (_, scale, _) in enumerate(cases):
        model = PowerSum(fits.model.weights[lane] / scale, fits.model.directions[lane], (3, 3))
        assert error_on_fresh_inputs(model, teachers[lane], x[lane]) < 1e-4


@pytest.mark.slow
def test_noise_and_outliers_with_a_surplus_term():
    teacher, x = random_power_sum(3, 5, (3, 3), 1.0), gaussian(3, 600, 5)
    y = teacher(x) + 0.1 * gaussian(4, 600)
    y[:20] = 100
    fit = rr.recover(KEY, rr.LowRank((3, 3, 3), constant=True), x, y, robust=True)
    assert fit.status == rr.Status.NOISY
    fresh = gaussian(5, 2000, 5)
    error = np.linalg.norm(fit.model(fresh) - teacher(fresh))
    assert 0.3 < error / np.linalg.norm(fit.stderr(fresh)) < 2.5
    assert error / 2000**0.5 < 0.05


@pytest.mark.optimized
@pytest.mark.slow
def test_select_and_save(tmp_path):
    families = [MIXED, rr.LowRank([4, 4, 4])]
    assert rr.select(KEY, families, X, TEACHER(X))[0] == MIXED
    family, fit = rr.select(KEY, families, X, 2 * X[:, 0] ** 4)
    assert family == QUARTIC
    rr.save(tmp_path / "fit", fit)
    np.testing.assert_allclose(rr.load(tmp_path / "fit").model(X), 2 * X[:, 0] ** 4, atol=1e-10)


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux can pin a process")
def test_it_compiles_on_one_core():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, jaxrl_recover as rr
x = np.random.default_rng(0).normal(size=(40, 4)).astype("float32")
rr.recover(jax.random.key(0), rr.LowRank((4,)), x, x.sum(axis=1) ** 4).check()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
