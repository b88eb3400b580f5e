"""Whole recoveries as one program, under `jit` and `vmap`, beside the same fits on the host."""

import chex
import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from tests.recovery.shared import CLEAN_Y, COUNT, FAMILY, NOISY_COUNT, NOISY_X, TRUTH, X, Y
from tests.support import KEY, gaussian, predict, teacher

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")]

CUBIC = (X @ gaussian(1, 6)) ** 3 - (X @ gaussian(2, 6)) ** 3
NOISY_Y = CLEAN_Y + 0.05 * np.exp(NOISY_X[:, 0] / 2) * gaussian(3, NOISY_COUNT)
ALL_ROWS = np.full(4, COUNT)


def take(batch, index):
    return jax.tree.map(lambda leaf: leaf[index], batch)


def assert_same_fit(traced, eager, x, y):
    assert traced.status == eager.status
    # Where no model fits, round-off may decide which of the poor ones a search ends at.
    if eager.ok:
        np.testing.assert_allclose(traced.model(x), eager.model(x), atol=1e-8 * np.std(y))
        np.testing.assert_allclose(traced.stderr(x), eager.stderr(x), rtol=1e-2)


@jax.jit
@jax.vmap
@chex.assert_max_traces(n=1)
def recover_networks(y, count):
    """One program serves every test. Labels that the start does not match need the search."""
    return rr.recover(KEY, FAMILY, X, y, start=TRUTH, weights=np.arange(COUNT) < count)


def test_the_host_and_vmap_find_the_same_networks():
    labels = np.stack([Y, -Y, predict(teacher(0, 6, 2), X), Y + 1e-3])
    batch = recover_networks(labels, ALL_ROWS)
    assert batch.ok.tolist() == [True, True, True, False]
    for index, y in enumerate(labels):
        assert_same_fit(take(batch, index), rr.recover(KEY, FAMILY, X, y), X, y)


def test_under_jit_and_vmap_failure_is_data():
    labels = np.stack([Y, Y + 1, np.where(np.arange(COUNT) == 3, np.nan, Y), -Y])
    fits = recover_networks(labels, ALL_ROWS)
    expected = [rr.Status.EXACT, rr.Status.MISFIT, rr.Status.NON_FINITE, rr.Status.EXACT]
    assert fits.status.tolist() == expected
    assert rr.parameter_error(take(fits.model, 0), TRUTH) < 1e-10
    with pytest.raises(rr.RecoveryError, match=r"2 of 4 fits failed, first at \(1,\). MISFIT"):
        fits.check()


def test_a_phase_diagram_is_one_program():
    truth = teacher(1, 6, 3)
    labels = np.stack([predict(truth, X)] * 4)
    fits = recover_networks(labels, np.array([0, 18, 120, COUNT]))
    names = [rr.Status(status).name for status in fits.status.tolist()]
    assert names == ["NON_FINITE", "UNDERDETERMINED", "EXACT", "EXACT"]
    assert fits.queries[1:].tolist() == [18, 120, COUNT]
    assert rr.parameter_error(take(fits.model, 2), truth) < 1e-8
    fits = recover_networks(labels, np.array([5, 12, 17, 150]))
    assert fits.ok.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("family", "x", "labels", "noisy"),
    [
        (rr.Polynomial(2), X, [X[:, 0] * X[:, 1], CUBIC], False),
        (rr.LowRank((3, 3)), X, [CUBIC, 0 * CUBIC], False),
        (FAMILY, NOISY_X, [NOISY_Y, NOISY_Y + NOISY_X[:, 0] ** 2], True),
    ],
    ids=["dense", "low rank", "noisy"],
)
def test_the_host_and_vmap_find_the_same_fits(family, x, labels, noisy):
    def recover(y):
        return rr.recover(KEY, family, x, y, noisy=noisy)

    batch = jax.vmap(recover)(np.stack(labels))
    for index, y in enumerate(labels):
        assert_same_fit(take(batch, index), recover(y), x, y)
