import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.numerics.curve import STEPS, blank_curve, extend_curve, join_curves
from tests.support import KEY, Linear, gaussian


def curve_of(residuals):
    def record(step, curve):
        return extend_curve(curve, step, jnp.asarray(residuals)[step])

    return jax.lax.fori_loop(0, len(residuals), record, blank_curve(float))


def test_each_slot_holds_the_last_of_its_steps():
    curve = curve_of(np.arange(1000.0))
    assert np.array_equal(curve[STEPS < 1000], np.minimum(STEPS[1:], 1000)[STEPS[:-1] < 1000] - 1)
    assert np.isnan(curve[STEPS >= 1000]).all()
    joined = join_curves(curve_of([9.0, 8.0]), 1, curve_of([8.0, 7.0, 6.0]))
    np.testing.assert_array_equal(joined, curve_of([9.0, 8.0, 7.0, 6.0]))


def test_a_history_runs_from_the_start_to_the_fit_and_is_drawn_and_saved(tmp_path):
    x = gaussian(0, 40, 4)
    fit = rr.recover(KEY, Linear(), x, x[:, 0])
    steps, residuals = fit.history["refinement"]
    assert list(fit.history) == ["refinement"] and steps.tolist() == list(range(len(steps)))
    assert residuals[0] == pytest.approx(1) and np.all(np.diff(residuals) <= 0)
    assert residuals[-1] == pytest.approx(float(fit.residual), abs=1e-15)
    (line,) = rr.plot.history(fit).lines
    assert line.get_label() == "refinement" and np.array_equal(line.get_ydata(), residuals)
    rr.save(tmp_path / "history", fit.history)
    assert np.array_equal(rr.load(tmp_path / "history")["refinement"][1], residuals)
    with pytest.raises(KeyError, match="must be one of"):
        fit.history["polish"]


@pytest.mark.slow
def test_a_noisy_fit_ends_with_its_reweighting():
    x = gaussian(0, 600, 3)
    fit = rr.recover(KEY, rr.Polynomial(1), x, x[:, 0] + gaussian(1, 600, 1)[:, 0], noisy=True)
    assert list(fit.history) == ["refinement", "reweighting"]
    assert fit.history["reweighting"][1][-1] == pytest.approx(fit.residual)
