"""A quick slice of scripts/bench/stress.py."""

import itertools

import pytest

import jaxrl_recover as rr
from scripts.bench.stress_fits import INPUTS, FitSetting
from scripts.bench.stress_plans import PlanSetting

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

PLAIN = FitSetting(rr.TwoLayer(3), 6, 200, "float64")
# Its two kinks have no sample between them, so its labels are those of a narrower network.
INDISTINGUISHABLE = PLAIN, "nearly parallel", "discrete"


@pytest.mark.parametrize(
    ("setting", "least_ok"),
    [
        (PLAIN, 0.3),
        (FitSetting(rr.TwoLayer(3, bias=True), 2, 150, "float32"), 0.3),
        (FitSetting(rr.TwoLayer(3), 10, 4000, "float64", noisy=True), 0.3),
        (FitSetting(rr.TwoLayer(3, "tanh", bias=True), 6, 200, "float32"), 0.3),
        (FitSetting(rr.Polynomial(3), 3, 60, "float32"), 0.3),
        (PlanSetting(rr.Polynomial(1), "float64"), 0.15),
    ],
    ids=["float64", "float32, k > d", "noisy", "smooth", "polynomial", "plan"],
)
def test_no_wrong_answer_is_ok(setting, least_ok):
    outcomes = {it: setting.attempt(*it, seed=0) for it in itertools.product(setting.kinds, INPUTS)}
    wrong = {(setting, *problem) for problem, it in outcomes.items() if it.ok and not it.right}
    assert wrong <= {INDISTINGUISHABLE}
    assert sum(it.ok for it in outcomes.values()) >= least_ok * len(outcomes)
