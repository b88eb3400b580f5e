import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import jaxrl_recover as rr
from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.maximize import Quadratic, maximize_on_ball, maximize_on_box

on_ball, on_box = compiled()(maximize_on_ball), compiled()(maximize_on_box)
KINDS = ("indefinite", "concave", "singular", "convex", "linear", "hard", "nearly hard", "no slope")
problems = given(st.integers(0, 999), st.sampled_from([1e-8, 1, 1e8]))


def quadratic(seed, dim, kind, scale=1):
    rng = np.random.default_rng(seed)
    axes, curvatures = np.linalg.qr(rng.normal(size=(dim, dim)))[0], np.sort(rng.normal(size=dim))
    slopes = rng.normal(size=dim) / 2
    curvatures = {
        "concave": -np.abs(curvatures),
        "singular": -np.abs(curvatures) * (np.arange(dim) % 2),
        "convex": np.abs(curvatures),
        "linear": 0 * curvatures,
    }.get(kind, curvatures)
    slopes[-1] *= {"hard": 0, "nearly hard": 1e-12}.get(kind, 1)
    hessian = axes * curvatures @ axes.T
    return Quadratic(
        scale * (kind != "no slope") * axes @ slopes, scale * (hessian + hessian.T) / 2
    )


def value(problem, point):
    point = np.asarray(point, float)
    return problem.gradient @ point + point @ problem.hessian @ point / 2


@pytest.mark.parametrize("kind", KINDS)
@problems
def test_ball_maximum_meets_the_global_optimality_conditions(kind, seed, scale):
    problem, radius = quadratic(seed, 4, kind, scale), 0.5 + seed % 3
    point = np.asarray(on_ball(problem, radius))
    slope = (problem.gradient + problem.hessian @ point) / scale
    multiplier = slope @ point / radius**2
    assert np.linalg.norm(point) <= radius * (1 + 1e-14)
    np.testing.assert_allclose(slope, multiplier * point, atol=1e-11)
    assert multiplier >= max(0, np.linalg.eigvalsh(problem.hessian)[-1] / scale) - 1e-11
    assert abs(multiplier * (radius - np.linalg.norm(point))) < 1e-11


def test_a_batch_with_slopes_of_round_off_reaches_the_top_curvature():
    problem, scales = quadratic(0, 5, "convex"), np.geomspace(1e-3, 1e3, 500)
    batch = Quadratic(
        1e-17 * np.outer(scales, problem.gradient), np.multiply.outer(scales, problem.hessian)
    )
    points = jax.jit(jax.vmap(lambda it: maximize_on_ball(it, 1.0)))(batch)
    reached = np.einsum("bi,ij,bj->b", points, problem.hessian, points)
    np.testing.assert_allclose(reached, np.linalg.eigvalsh(problem.hessian)[-1], rtol=1e-13)


def test_ball_maximum_in_the_exact_hard_case():
    point = on_ball(Quadratic(np.array([1.0, 0]), np.diag([-1.0, 1])), 1.0)
    np.testing.assert_allclose(np.abs(point), [0.5, 0.75**0.5], atol=1e-15)


def best_over_faces(problem, low, high):
    def candidate(face):
        free, point = np.equal(face, 0), np.choose(face, [0 * low, low, high])
        slope = (problem.gradient + problem.hessian @ point)[free]
        point[free] = np.linalg.lstsq(-problem.hessian[free][:, free], slope)[0]
        return value(problem, np.clip(point, low, high))

    return max(map(candidate, itertools.product(range(3), repeat=len(low))))


@pytest.mark.parametrize("kind", KINDS)
@problems
def test_box_maximum_equals_brute_force(kind, seed, scale):
    problem, rng = quadratic(seed, 4, kind, scale), np.random.default_rng(seed)
    low = rng.normal(size=4) - 1
    high = low + rng.choice([0, 0.1, 2, 2, 30], 4)
    point, proved = on_box(problem, low, high)
    assert proved
    assert np.all((low <= point) & (point <= high))
    best = best_over_faces(problem, low, high)
    assert value(problem, point) == pytest.approx(best, rel=1e-11, abs=1e-12 * scale)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["concave", "singular", "linear", "indefinite"])
def test_a_large_box_is_proved_only_if_concave(kind):
    bound = np.ones(24)
    for seed in range(10):
        problem = quadratic(seed, 24, kind)
        point, proved = on_box(problem, -bound, bound)
        peer = optimize.minimize(
            lambda a, problem=problem: -value(problem, a),
            0 * bound,
            bounds=[(-1, 1)] * 24,
            tol=1e-14,
        )
        assert proved == (kind != "indefinite")
        assert value(problem, point) >= -peer.fun * (1 - 1e-12 if proved else 0.98)


@compiled()
def best_unbounded(coefficients):
    """For the features (3, a0, a1), with monomials 1 s a0 a1 ss sa0 sa1 a0a0 a0a1 a1a1."""
    model = rr.DensePolynomial(coefficients, 3, 2)
    offset, slope = jax.numpy.array([3.0, 0, 0]), jax.numpy.eye(3)[:, 1:]
    return rr.Polynomial(2).maximize(model, offset, slope, rr.Unbounded(2))


@pytest.mark.parametrize(
    ("coefficients", "best"),
    [
        ([5, 0, 1, 0, 7, 1, 0, -1, 1, -1], [8 / 3, 4 / 3]),
        ([0, 0, 2, 1e-16, -1, 0, 0, -1, 0, 1e-16], [1, 0]),  # a1 matters only through round-off
        ([0, 0, 1e-16, 0, -1, 0, 0, 1e-16, 0, 0], [0, 0]),
        ([0, 0, 0, 0, 0, 0, 0, -1, 0, 1e-6], None),  # a saddle
        ([0, 0, 0, 1, 0, 0, 0, -1, 0, -1e-17], None),  # a ramp
    ],
)
def test_unbounded_maximum(coefficients, best):
    found = best_unbounded(np.array(coefficients, float))
    assert found.bounded == found.exact == (best is not None)
    np.testing.assert_allclose(found.action, best or [0, 0], atol=1e-14)
