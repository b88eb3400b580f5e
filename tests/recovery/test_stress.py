"""A quick slice of scripts/bench/stress.py."""

import itertools

import pytest

import jaxrl_recover as rr
from scripts.bench.stress_fits import INPUTS, FitSetting
from scripts.bench.stress_plans import PlanSetting

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

# No labels tell two kinks with no sample between them from one. The benchmark counts those.
INDISTINGUISHABLE = {"nearly parallel"}


@pytest.mark.parametrize(
    ("setting", "least_ok"),
    [
        (FitSetting(rr.TwoLayer(3), 6, 200, "float64"), 0.3),
        (FitSetting(rr.TwoLayer(3, bias=True), 2, 150, "float32"), 0.3),
        (FitSetting(rr.TwoLayer(3), 10, 4000, "float64", noisy=True), 0.3),
        (FitSetting(rr.Polynomial(3), 3, 60, "float32"), 0.3),
        (PlanSetting(rr.Polynomial(1), "float64"), 0.15),
    ],
    ids=["float64", "float32, k > d", "noisy", "polynomial", "plan"],
)
def test_no_wrong_answer_is_ok(setting, least_ok):
    kinds = [kind for kind in setting.kinds if kind not in INDISTINGUISHABLE]
    outcomes = {it: setting.attempt(*it, seed=0) for it in itertools.product(kinds, INPUTS)}
    assert not [problem for problem, it in outcomes.items() if it.ok and not it.right]
    assert sum(it.ok for it in outcomes.values()) >= least_ok * len(outcomes)
