import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scripts.reproduce import scaling
from scripts.reproduce.__main__ import CLAIMS, PAGE, report
from scripts.reproduce.study import RESULTS, Study


@given(needed=st.floats(10, 1e5), guess=st.floats(10, 1e5), exponent=st.floats(0.3, 1))
def test_the_search_finds_where_a_power_law_crosses(needed, guess, exponent):
    found = scaling.search(lambda n: 0.1 * (needed / n) ** exponent, 0.1, guess, 2, 10**6)
    assert found.value == pytest.approx(needed)


@pytest.mark.parametrize("failure", [1.0, math.nan, math.inf])
def test_a_sharp_threshold_is_bracketed_and_a_floor_is_out_of_reach(failure):
    found = scaling.search(lambda n: failure if n < 500 else 0, 1e-4, 100, 1.25, 10**6)
    assert found.low < 500 <= found.high < 1.26 * found.low
    assert found.low < found.value < found.high
    assert math.isinf(scaling.search(lambda n: failure, 1e-4, 100, 2, 10**6).value)


def test_an_exponent_leaves_out_what_was_not_reached():
    estimates = [scaling.Estimate(3 * x**1.5) for x in (2, 4, 16)] + [scaling.Estimate()]
    law = scaling.fit_power_law((2, 4, 16, 64), estimates)
    assert (law.exponent, law.first, law.last) == pytest.approx((1.5, 2, 16))


def test_a_stopped_study_repeats_no_measurement(tmp_path):
    calls = []

    def square(x):
        calls.append(x)
        return [x**2, np.inf]

    Study("squares", tmp_path, quick=True).measure(square, 3)
    resumed = Study("squares", tmp_path, quick=True)
    assert [resumed.measure(square, x)[0] for x in (3, 4)] == [9, 16]
    assert calls == [3, 4]
    resumed.write()
    saved = json.loads((tmp_path / "squares.json").read_text())
    assert saved["measurements"] == {"square(3,)": [9, np.inf], "square(4,)": [16, np.inf]}


def test_the_report_says_which_claims_failed(tmp_path):
    study = Study("threshold", tmp_path, quick=True)
    cubic = scaling.fit_power_law((1, 2, 4), [scaling.Estimate(x**3) for x in (1, 2, 4)])
    for exponent in (1, 3):
        study.judge("In d", str(exponent), f"{cubic.exponent:.1f}", cubic.is_near(exponent))
    study.write()
    lines = report(tmp_path, ["threshold"], tmp_path / "report.md").splitlines()
    assert lines[-2:] == ["| In d | 1 | 3.0 | **No** |", "| In d | 3 | 3.0 | Yes |"]


def test_the_docs_show_the_recorded_results():
    assert PAGE.read_text() == report(RESULTS, CLAIMS, PAGE)
