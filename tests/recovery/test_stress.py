"""A quick slice of scripts/bench/stress.py."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_recover as rr
from scripts.bench.stress import KINDS, Setting, attempt

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


@pytest.mark.parametrize(
    "setting",
    [
        Setting(rr.TwoLayer(3), 6, 200, "float64"),
        Setting(rr.TwoLayer(3, bias=True), 2, 150, "float32"),
        Setting(rr.TwoLayer(3), 10, 4000, "float64", noisy=True),
    ],
    ids=["float64", "float32, k > d", "noisy"],
)
@settings(max_examples=80)
@given(kind=st.sampled_from(KINDS), seed=st.integers(0, 3))
def test_no_wrong_model_is_ok(setting, kind, seed):
    outcome = attempt(setting, kind, seed)
    assert outcome.right or not outcome.ok or not outcome.touched
